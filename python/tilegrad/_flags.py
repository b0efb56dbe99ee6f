"""Turns keywords into the command's flags."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

Path: TypeAlias = str | os.PathLike[str]
Flag: TypeAlias = Path | bool | int | float | Iterable[Path] | None
Examples: TypeAlias = Path | Iterable[Mapping[str, Any]]


def flags_of(**keywords: Flag) -> list[str]:
    """`lora_alpha=8` is `--lora-alpha=8`. True is a bare flag, a list repeats one, and None and False are left out."""
    flags = []
    for keyword, value in keywords.items():
        flag = "--" + keyword.replace("_", "-")
        if value is True:
            flags.append(flag)
        elif value is not None and value is not False:
            values = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
            flags += [f"{flag}={os.fspath(each) if isinstance(each, os.PathLike) else each}" for each in values]
    return flags


@contextmanager
def file_of(examples: Examples | int | None, name: str) -> Iterator[Flag]:
    """Dicts go into a private file of JSON Lines for the time of the job, so that a message's line is a dict's place."""
    if examples is None or isinstance(examples, str | os.PathLike | int):
        yield examples
        return
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, f"{name}.jsonl")
        with open(path, "w", encoding="utf-8") as file:
            file.writelines(json.dumps(example, default=_plain) + "\n" for example in examples)
        yield path


def _plain(value: Any) -> Any:
    """Rows of a data frame hold NumPy's arrays and numbers, and those of a dataset are mappings of their own."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"an example holds a {type(value).__name__}, which JSON cannot")
