"""timm's side of .ci/pictures: its models with their logits, pictures to train on, and a trained model's results."""

import gzip
import json
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from timm.models._hub import save_for_hf

CLASSES = ["top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]


def record(folder: str, *names: str) -> None:
    """A name with a tag is pretrained. The others have random weights, with every residual branch switched on."""
    torch.manual_seed(0)
    for name in names:
        if "." in name:
            model, pictures = timm.create_model(name, pretrained=True), torch.randn(2, 3, 224, 224)
        else:
            model, pictures = timm.create_model(name, zero_init_last=False), torch.randn(2, 3, 65, 48)
            # Until the norms know their inputs, the signal fades and the logits are only the head's bias.
            with torch.no_grad():
                for _ in range(30):
                    model(torch.randn_like(pictures))
        save_for_hf(model, Path(folder, name), safe_serialization=True)
        with torch.no_grad():
            save_file({"pictures": pictures, "logits": model.eval()(pictures)}, Path(folder, name, "case"))


def write(source: str, folder: str) -> None:
    """Fashion-MNIST's first 1,000 training images and first 500 test images, as PNG files."""
    for split, prefix, count in [("train", "train", 1000), ("test", "t10k", 500)]:
        images = gzip.decompress(Path(source, f"{prefix}-images-idx3-ubyte.gz").read_bytes())
        labels = gzip.decompress(Path(source, f"{prefix}-labels-idx1-ubyte.gz").read_bytes())[8:]
        for index, image in enumerate(np.frombuffer(images, "u1", offset=16).reshape(-1, 28, 28)[:count]):
            path = Path(folder, split, CLASSES[labels[index]], f"{index}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path)


def verify(run: str, predictions: str) -> None:
    """timm loads the run's model, prepares the pictures as its configuration says, and agrees with `predict`."""
    model = timm.create_model(f"local-dir:{run}", pretrained=True).eval()
    ours = json.loads(Path(predictions).read_text())
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        shares = model(torch.stack([transform(Image.open(file).convert("RGB")) for file in ours["files"]])).softmax(-1)
    classes = [model.pretrained_cfg["label_names"].index(name) for name in ours["predictions"]]
    error = (shares[range(len(classes)), classes] - torch.tensor(ours["probabilities"])).abs().mean().item()
    print(f"timm's probabilities differ by {error:.4f} on average")
    # The two resample a picture with different rounding.
    assert error < 0.05


if __name__ == "__main__":
    {"record": record, "write": write, "verify": verify}[sys.argv[1]](*sys.argv[2:])
