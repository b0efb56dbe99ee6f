"""Writes src/format/codebooks.bin: the grids of the IQ formats, as the gguf package has them.

An entry is a word, with the levels of its first four weights in the low halves of its bytes, and those of any others in
the high halves. A level is an index into the format's sorted magnitudes.
"""

from pathlib import Path
from typing import Any

import numpy as np
from gguf import quants

FORMATS: list[Any] = [quants.IQ2_XXS, quants.IQ2_XS, quants.IQ2_S, quants.IQ3_XXS, quants.IQ3_S, quants.IQ1_S]


def entries(kind: Any) -> bytes:
    kind.init_grid()
    levels = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape)).astype(np.uint8)
    if kind is quants.IQ1_S:
        # Each entry comes again with its delta negative, for which the table of levels has its second half.
        levels = np.concatenate([levels, levels | 8])
    return bytes(levels if levels.shape[1] == 4 else levels[:, :4] | levels[:, 4:] << 4)


if __name__ == "__main__":
    Path(__file__).parent.parent.joinpath("src/format/codebooks.bin").write_bytes(b"".join(map(entries, FORMATS)))
