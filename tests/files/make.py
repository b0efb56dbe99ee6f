"""Writes the files beside this one with NumPy and safetensors, for the tests of the readers."""

from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

HERE = Path(__file__).parent
COUNT = np.arange(24).reshape(2, 3, 4)
KINDS = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]

typed = {kind: COUNT.astype(kind) for kind in KINDS}
odd = {"bool": COUNT % 3 == 0, "scalar": np.array(2.5), "empty": np.zeros((0, 3))}
layouts = {
    "fortran": np.asfortranarray(COUNT.astype("f8")),
    "big_i8": COUNT.astype(">i8"),
    "big_fortran_f4": np.asfortranarray(COUNT.astype(">f4")),
}
np.savez_compressed(HERE / "types.npz", allow_pickle=False, **typed, **odd, **layouts)
save_file(
    {**typed, **odd, "bf16": COUNT.astype(ml_dtypes.bfloat16)},
    HERE / "types.safetensors",
    metadata={"format": "np"},
)
np.save(HERE / "fortran.npy", layouts["fortran"])
np.save(HERE / "too_large_i8.npy", np.array([1, 2**31]))
np.save(HERE / "too_large_f8.npy", np.array([np.inf, np.nan, 1e39]))
np.save(HERE / "objects.npy", np.array([None, 1]))
np.save(HERE / "complex.npy", np.array([1j]))
np.save(HERE / "structured.npy", np.zeros(2, dtype=[("x", "f4"), ("y", "i4")]))

# Three 2x4 colour images, as Keras holds CIFAR's, beside an array that is not numbers.
images = np.arange(72, dtype="u1").reshape(3, 2, 4, 3)
np.savez(
    HERE / "keras.npz",
    x_train=images,
    y_train=np.array([[2], [0], [1]], dtype="u1"),
    x_test=images[:2].astype("i8"),
    y_test=np.eye(3, dtype="f4")[[1, 2]],
    names=np.array(["cat", "dog", "fox"]),
)
