"""classifier.py PROGRAM POLARITY: DistilBERT fine-tuned on the CPU, here and in transformers, with the same settings.

POLARITY is the folder of Pang and Lee's sentence polarity set, with rt-polarity.pos and .neg. The output is a Markdown table.
"""

import csv
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

Rows = list[tuple[str, int]]

PROGRAM, POLARITY = Path(sys.argv[1]).resolve(), Path(sys.argv[2])
NAME, BATCH, RATE = "distilbert/distilbert-base-uncased", 16, 3e-5
# `train` holds a fifth of its rows out.
GIVEN, TRAINED, TESTED = 4000, 3200, 4000


def ours(train: Rows, test: Rows) -> tuple[float, float]:
    """The accuracy, and the examples trained on in a second."""
    with tempfile.TemporaryDirectory() as folder:
        for name, rows in [("train.csv", train), ("test.csv", test)]:
            with Path(folder, name).open("w", newline="") as file:
                csv.writer(file).writerows([("text", "label"), *rows])

        def run(arguments: str) -> Any:
            return json.loads(
                subprocess.check_output([PROGRAM, *arguments.split(), "--device=cpu", "--json"], cwd=folder)
            )

        settings = f"--epochs 1 --batch {BATCH} --lr {RATE} --schedule constant --warmup 0"
        trained = run(f"train --data train.csv --target label --model {NAME} --out run {settings}")
        return run("predict --checkpoint run --data test.csv")["accuracy"], trained["examples_per_second"]


def theirs(train: Rows, test: Rows) -> tuple[float, float]:
    torch.manual_seed(0)
    tokenizer: Any = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForSequenceClassification.from_pretrained(NAME).train()

    def batches(rows: Rows) -> Any:
        for start in range(0, len(rows), BATCH):
            texts, labels = zip(*rows[start : start + BATCH])
            yield dict(tokenizer(list(texts), padding=True, return_tensors="pt"), labels=torch.tensor(labels))

    optimizer, started = torch.optim.AdamW(model.parameters(), RATE, fused=True), time.perf_counter()
    for batch in batches(train[:TRAINED]):
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    rate = TRAINED / (time.perf_counter() - started)
    with torch.no_grad():
        right = sum(int((model.eval()(**x).logits.argmax(-1) == x["labels"]).sum()) for x in batches(test))
    return right / len(test), rate


def main() -> None:
    files = [(POLARITY / f"rt-polarity.{ending}").read_text() for ending in ("neg", "pos")]
    rows = [(line.strip(), label) for label, text in enumerate(files) for line in text.strip().split("\n")]
    random.Random(0).shuffle(rows)
    print("| | Accuracy | Examples a second |\n|---|--:|--:|")
    for name, job in [("tilegrad", ours), ("transformers", theirs)]:
        print("| {} | {:.4f} | {:.1f} |".format(name, *job(rows[:GIVEN], rows[-TESTED:])), flush=True)


if __name__ == "__main__":
    main()
