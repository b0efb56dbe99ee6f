"""Python's values as the JSON that the library reads."""

import datetime
import decimal
import json
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

_TAKE_EXAMPLES = ("data", "validation")


def keywords_as_json(keywords: Mapping[str, object]) -> str:
    return json.dumps({name: _setting(name, value) for name, value in keywords.items()})


def as_json(value: object) -> str:
    return json.dumps(_plain(value))


def texts_of(texts: Iterable[str]) -> list[str]:
    if isinstance(texts, str):
        raise TypeError("embed takes a list of texts; put a single one in brackets")
    if hasattr(texts, "columns") or hasattr(texts, "column_names") or isinstance(texts, Mapping):
        raise TypeError('embed takes a list of texts; give one column, as in table["text"]')
    return list(texts)


def _setting(name: str, value: object) -> object:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        raise TypeError(f'{name} cannot be a mapping; give a list of dicts, or one split, as in dataset["train"]')
    items = _items(name, value)
    are_paths = bool(items) and all(isinstance(item, str | os.PathLike) for item in items)
    if name in _TAKE_EXAMPLES and not are_paths:
        return {"name": f"<{name}>", "records": _plain(items)}
    return [_setting(name, item) for item in items]


def _items(name: str, value: Any) -> list[Any]:
    """The rows of a frame, which would iterate over its columns, or else what `value` iterates over."""
    if hasattr(value, "iloc") and hasattr(value, "columns"):
        if not value.columns.is_unique:
            raise TypeError(f"{name} has two columns of one name")
        return list(value.astype(object).where(value.notna(), None).to_dict("records"))
    if hasattr(value, "to_dicts"):
        return list(value.to_dicts())
    if hasattr(value, "to_pylist"):
        return list(value.to_pylist())
    if isinstance(value, bytes) or not isinstance(value, Iterable):
        raise TypeError(f"{name} cannot be of type {type(value).__name__}")
    return list(value)


def _plain(value: Any) -> object:
    """An example, or a part of one. NaN is how a frame marks what is missing."""
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal | np.datetime64):
        return str(value)
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    raise TypeError(f"an example holds a {type(value).__name__}, which JSON cannot")
