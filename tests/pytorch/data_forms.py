"""Files that pyarrow, pandas and datasets write give the loss of their JSON Lines twin, and hostile ones a quick error.

Usage: data_forms.py PROGRAM
"""

import gzip
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import datasets
import pandas as pd
import pyarrow as pa
from pyarrow import feather, parquet

PROGRAM = os.path.abspath(sys.argv[1])
FINETUNE = "finetune --model tiny --chat-template chatml --steps 1 --validation 2"
MEMORY_CAP = 2 << 30


def run(arguments: str) -> subprocess.CompletedProcess[str]:
    def cap() -> None:
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))

    command = [PROGRAM, *arguments.split(), *"--device cpu --out run --overwrite --json".split()]
    return subprocess.run(command, capture_output=True, text=True, check=False, preexec_fn=cap, timeout=60)


def loss(arguments: str) -> float:
    done = run(arguments)
    assert done.returncode == 0, done.stderr
    return float(json.loads(done.stdout)["loss"])


def chat(number: int) -> dict[str, Any]:
    call = {"function": {"name": "f", "arguments": {"x": number} if number % 2 else {"y": "é"}}}
    answer = {"role": "assistant", "tool_calls": [call]} if number % 3 else {"role": "assistant", "content": "1.50"}
    return {"messages": [{"role": "user", "content": f"q{number}"}, answer], "id": number}


def check_twins() -> None:
    rows = [chat(number) for number in range(6)]
    Path("twin.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    table = pa.Table.from_pylist(rows)
    names = ["one.feather", "saved", "splits", "hub.parquet"]
    for codec in ["none", "snappy", "gzip", "zstd", "lz4", "brotli"]:
        parquet.write_table(table, f"{codec}.parquet", compression=codec, row_group_size=4)
        names.append(f"{codec}.parquet")
    feather.write_feather(table, "one.feather", compression="zstd")
    dataset = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    dataset.save_to_disk("saved", num_shards=2)
    dataset.to_parquet("hub.parquet")
    datasets.DatasetDict(train=dataset, test=dataset.select([0])).save_to_disk("splits")
    right = loss(f"{FINETUNE} --data twin.jsonl")
    for name in names:
        assert loss(f"{FINETUNE} --data {name}") == right, name

    draw = random.Random(0)
    frame = pd.DataFrame({"size": [None] + [draw.randrange(900) / 8 for _ in range(59)]})
    frame["kind"] = pd.Categorical(draw.choices(["a", "b"], k=60))
    frame["day"] = pd.to_datetime([f"2024-03-{draw.randint(1, 28):02}" for _ in range(60)], utc=True)
    frame["sold"] = draw.choices(["yes", "no"], k=60)
    frame.to_parquet("table.parquet")
    frame.to_json("table.jsonl", orient="records", lines=True, date_format="iso")
    assert (
        len({loss(f"train --target sold --epochs 1 --data {name}") for name in ["table.parquet", "table.jsonl"]}) == 1
    )
    print(f"{len(names) + 1} forms give the loss of their twins")


def check_refused(name: str, may_be_sound: bool = False) -> None:
    done = run(f"finetune --model ./absent --data {name}")
    is_about_it = name in done.stderr or (may_be_sound and "absent" in done.stderr)
    assert done.returncode == 1 and is_about_it and "panicked" not in done.stderr, (name, done.returncode, done.stderr)


def check_hostile() -> None:
    huge = pa.table({"text": ["a" * (600 << 20)]})
    nulls = pa.ListArray.from_arrays([0, 1 << 30], pa.nulls(1 << 30))
    feather.write_feather(pa.table({"text": nulls}), "list.feather")
    parquet.write_table(huge, "page.parquet", compression="zstd")
    feather.write_feather(huge, "cell.feather", compression="zstd")
    with parquet.ParquetWriter("rows.parquet", pa.schema({"text": pa.null()})) as writer:
        for _ in range(3):
            writer.write_table(pa.table({"text": pa.nulls(1 << 26)}))
    Path("spaces.jsonl.gz").write_bytes(gzip.compress(b" " * (1 << 24)) * 512)
    Path("deep.json").write_text('{"text": ' + "[" * 100_000 + "]" * 100_000 + "}")
    for name in ["page.parquet", "cell.feather", "list.feather", "rows.parquet", "spaces.jsonl.gz", "deep.json"]:
        check_refused(name)
    draw = random.Random(0)
    for whole in ["snappy.parquet", "none.parquet", "one.feather", "saved/data-00000-of-00002.arrow"]:
        for _ in range(150):
            damaged = bytearray(Path(whole).read_bytes())
            place = draw.randrange(len(damaged))
            damaged[place : place + 4] = draw.choice([b"\xff\xff\xff\x7f", b"\xfe\xff\xff\x0f", draw.randbytes(4)])
            name = f"damaged{Path(whole).suffix}"
            Path(name).write_bytes(damaged)
            check_refused(name, may_be_sound=True)
    print("hostile and damaged files are refused by name, within the memory cap")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        datasets.disable_progress_bars()
        check_twins()
        check_hostile()
