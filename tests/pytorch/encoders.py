"""Encoders against transformers.

Usage: encoders.py small PROGRAM WORK         trains a small random model of each family, which transformers then loads
       encoders.py real PROGRAM WORK NAME...  the hub's models through `predict` or `embed`; records the Rust test's cases
"""

import csv
import json
import os
import shutil
import string
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers as tf
from PIL import Image
from safetensors.torch import save_file
from tokenizers.models import WordPiece

JOB, PROGRAM = sys.argv[1], str(Path(sys.argv[2]).resolve())
LICENSE = Path("LICENSE-APACHE").read_text()
os.chdir(sys.argv[3])
TEXTS = [
    "A café's cat sits on the mat, and it's LOVELY.",
    "Die Märkte fielen. 市场下跌 🙂",
    "",
    " ".join(LICENSE.split()),
]
# The most tokens that each sentence model reads, and whether it normalises.
SENTENCE_MODELS = {"all-MiniLM-L6-v2": (256, True), "paraphrase-multilingual-MiniLM-L12-v2": (128, False)}


def ours(arguments: str) -> Any:
    done = subprocess.run([PROGRAM, *arguments.split()], check=False, capture_output=True, text=True)
    assert done.returncode == 0, f"{arguments}: {done.stderr}"
    return json.loads(done.stdout.splitlines()[-1]) if "--json" in arguments else None


def sees(name: str) -> bool:
    return hasattr(tf.AutoConfig.from_pretrained(name), "patch_size")


def write_pictures() -> None:
    """Soft stripes, across or down and in two tints, on pictures that are not square."""
    for number in range(24):
        down, across = np.mgrid[:250, :330]
        wave = np.sin((down if number % 2 else across)[..., None] / (20 + number) + np.arange(3))
        Path(f"pictures/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray((128 + 90 * wave + np.array([30, 0, -30]) * (-1) ** number).astype("u1")).save(
            f"pictures/{number % 2}/{number}.png"
        )


def inputs_of(name: str, items: list[str], length: int = 512) -> Any:
    if sees(name):
        return tf.AutoImageProcessor.from_pretrained(name)([Image.open(file) for file in items], return_tensors="pt")
    tokenizer: Any = tf.AutoTokenizer.from_pretrained(name)
    return tokenizer(items, padding=True, truncation=True, max_length=length, return_tensors="pt")


def classifier(name: str) -> Any:
    auto: Any = tf.AutoModelForImageClassification if sees(name) else tf.AutoModelForSequenceClassification
    model, faults = auto.from_pretrained(name, output_loading_info=True)
    assert not any(faults.values()), faults
    return model


def assert_predicts_alike(name: str, predicted: Any, texts: list[str]) -> None:
    model = classifier(name)
    logits = model(**inputs_of(name, predicted.get("files", texts))).logits
    if "probabilities" not in predicted:
        torch.testing.assert_close(logits[:, 0], torch.tensor(predicted["predictions"]), atol=1e-3, rtol=1e-4)
        return
    shares, classes = logits.softmax(-1).max(-1)
    assert [model.config.id2label[int(x)] for x in classes] == predicted["predictions"], name
    given = torch.tensor(predicted["probabilities"])
    torch.testing.assert_close(shares, given, atol=1e-3, rtol=0, msg=lambda x: name + x)


def small_tokenizer(like: str, texts: list[str]) -> Any:
    published: Any = tf.AutoTokenizer.from_pretrained(like)
    if not isinstance(published.backend_tokenizer.model, WordPiece):
        return published.train_new_from_iterator(texts, 500)
    # WordPiece's trainer gives another vocabulary at each run, so this keeps the published pieces that the texts need.
    pieces = {piece for text in texts for piece in published.tokenize(text)}
    pieces |= {start + letter for start in ("", "##") for letter in string.ascii_lowercase}
    tokens = sorted([*published.all_special_tokens, *pieces], key=published.convert_tokens_to_ids)
    vocab = {token: at for at, token in enumerate(tokens)}
    return type(published)(vocab=vocab, model_max_length=published.model_max_length)


def small() -> None:
    words = LICENSE.split()
    texts = [" ".join(words[5 * row :][: 2 + row % 7] + ["no" if row % 2 else "yes"] * 3) for row in range(60)]
    with open("texts.csv", "w", newline="") as file:
        rows = [
            (text, "bad" if row % 2 else "good", 900.5 + 50 * (row % 2) + row / 9) for row, text in enumerate(texts)
        ]
        csv.writer(file).writerows([("review", "label", "price"), *rows])
    write_pictures()
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
    bert, roberta = "distilbert/distilbert-base-uncased", "FacebookAI/roberta-base"
    for kind, like, flags in [
        ("bert", bert, "--target label --lora 4"),
        ("distilbert", bert, "--target price"),
        ("roberta", roberta, "--target label --lora 4 --quantize q8_0"),
        ("xlm-roberta", roberta, "--target label --precision mixed"),
        ("vit", "google/vit-base-patch16-224", "--no-augment"),
        ("dinov2", "facebook/dinov2-small", "--freeze"),
    ]:
        if sees(like):
            own, data = {"image_size": 224 if kind == "vit" else 70}, "--data pictures"
            tf.AutoImageProcessor.from_pretrained(like).save_pretrained(kind)
        else:
            tokenizer = small_tokenizer(like, texts)
            own, data = {"vocab_size": len(tokenizer), "hidden_dim": 48}, "--data texts.csv --text review"
            tokenizer.save_pretrained(kind)
        config = tf.AutoConfig.for_model(kind, **sizes, **own, initializer_range=0.1)
        torch.manual_seed(0)
        tf.AutoModel.from_config(config).save_pretrained(kind)
        ours(
            f"train {data} {flags} --model {kind} --out {kind}-run --epochs 15 --lr 5e-3 --device cpu --keep last --json"
        )
        predicted = ours(f"predict {data} --checkpoint {kind}-run --json")
        assert predicted.get("accuracy", 1) > 0.9 and predicted.get("rmse", 0) < 10, (kind, predicted)
        assert_predicts_alike(f"{kind}-run", predicted, texts)
        print(f"{kind} {flags}: it learns, and transformers gives the same answers from the run")
    settings()


def settings() -> None:
    """Each of these changes what transformers makes of a text or a picture."""
    texts = [
        "Éa Licénse WORK 市场",
        '"Work" is, "work"',
        "  a <pad> work ",
        LICENSE[:9000].replace("\n", " "),
        "extraword",
    ]
    with open("odd.csv", "w", newline="") as file:
        csv.writer(file).writerows([["review"], *([text] for text in texts)])
    grain = np.random.default_rng(0).integers(0, 256, (60, 70, 3), dtype="u1")
    Image.fromarray(grain.repeat(19, 0).repeat(23, 1)).save("large.png")
    words, sight = "tokenizer_config.json", "preprocessor_config.json"
    for number, (kind, name, changes) in enumerate(
        [
            ("bert", words, {"do_lower_case": False}),
            ("bert", words, {"strip_accents": False, "tokenize_chinese_chars": False, "truncation_side": "left"}),
            ("roberta", words, {"add_prefix_space": True}),
            ("vit", sight, {"size": 256, "do_center_crop": True, "crop_size": 224}),
            ("dinov2", sight, {"size": 101, "crop_size": 84, "image_mean": "unsaid", "resample": "unsaid"}),
        ]
    ):
        folder = Path(f"changed{number}")
        # A trained head is too sure of itself to show a difference.
        config = tf.AutoConfig.from_pretrained(kind, num_labels=3, initializer_range=0.3)
        config.max_position_embeddings = 514
        auto: Any = tf.AutoModelForImageClassification if sees(kind) else tf.AutoModelForSequenceClassification
        shutil.copytree(kind, folder)
        torch.manual_seed(0)
        auto.from_config(config).save_pretrained(folder)
        entries = json.loads((folder / name).read_text()) | changes
        (folder / name).write_text(json.dumps({key: value for key, value in entries.items() if value != "unsaid"}))
        data = "large.png pictures/0/0.png" if sees(kind) else "odd.csv"
        assert_predicts_alike(str(folder), ours(f"predict --model {folder} --data {data} --json --device cpu"), texts)
    print("the settings of tokenizers and of pictures are followed")


def real(*names: str) -> None:
    Path("lines.txt").write_text("\n".join(TEXTS) + "\n")
    write_pictures()
    files = ["pictures/0/0.png", "pictures/1/1.png"]
    for name in names:
        inputs = inputs_of(name, files if sees(name) else TEXTS[:2])
        model = tf.AutoModel.from_pretrained(name)
        case = {"features": model(**inputs).last_hidden_state}
        case["inputs"] = inputs.pixel_values if sees(name) else inputs.input_ids.where(inputs.attention_mask == 1, -1)
        if model.config.architectures[0].endswith("Classification"):
            case["logits"] = classifier(name)(**inputs).logits
            data = " ".join(files) if sees(name) else "lines.txt"
            assert_predicts_alike(name, ours(f"predict --model {name} --data {data} --json --device cpu"), TEXTS)
        elif not sees(name):
            length, normalises = SENTENCE_MODELS.get(name.split("/")[1], (512, False))
            batch = inputs_of(name, TEXTS, length)
            mask = batch.attention_mask[..., None]
            means = (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
            ours(f"embed --model {name} --data lines.txt --out vectors.npy --device cpu")
            expected = F.normalize(means) if normalises else means
            torch.testing.assert_close(torch.tensor(np.load("vectors.npy")), expected, atol=1e-4, rtol=0)
        Path("cases").mkdir(exist_ok=True)
        save_file({key: value.contiguous() for key, value in case.items()}, f"cases/{name.replace('/', ' ')}")


if __name__ == "__main__":
    jobs: dict[str, Any] = {"small": small, "real": real}
    with torch.no_grad():
        jobs[JOB](*sys.argv[4:])
