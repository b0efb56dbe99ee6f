"""Python's values as the JSON that the library reads."""

import datetime
import decimal
import json
import math
import os
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

_TAKE_EXAMPLES = ("data", "validation")
_WRITTEN_AS_TEXT = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, np.datetime64, uuid.UUID)


def keywords_as_json(keywords: Mapping[str, object]) -> str:
    return json.dumps({name: _setting(name, value) for name, value in keywords.items()})


def chat_as_json(chat: Mapping[str, object]) -> str:
    return json.dumps(_example(chat, "chat"))


def prompts_as_json(prompts: Iterable[str | Mapping[str, Any]]) -> str:
    if isinstance(prompts, bytes | Mapping):
        raise TypeError("prompt must be a text or a list; put a single example in brackets")
    items = _rows("prompt", prompts) if _is_table(prompts) else _items(prompts)
    objects = ({"prompt": item} if isinstance(item, str) else item for item in items)
    examples = [_example(item, f"prompt {number}") for number, item in enumerate(objects, 1)]
    return json.dumps(list(map(_without_padding, examples)) if _is_table(prompts) else examples)


def dicts_of(name: str, dicts: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    if isinstance(dicts, str | Mapping):
        raise TypeError(f"{name} must be a list of dicts; put a single one in brackets")
    items = list(dicts)
    for item in items:
        if not isinstance(item, Mapping):
            raise TypeError(f"{name} must be a list of dicts, and holds a {type(item).__name__}")
    return items


def texts_of(texts: Iterable[str]) -> list[str]:
    if isinstance(texts, str):
        raise TypeError("embed takes a list of texts; put a single one in brackets")
    if _is_table(texts) or isinstance(texts, Mapping):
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
        if name in ("chat_template_kwargs", "columns"):
            return _plain(value, name)
        raise TypeError(f'{name} cannot be a mapping; give a list of dicts, or one split, as in dataset["train"]')
    if isinstance(value, bytes) or not (_is_table(value) or isinstance(value, Iterable)):
        raise TypeError(f"{name} cannot be of type {type(value).__name__}")
    if name not in _TAKE_EXAMPLES:
        return [_setting(name, item) for item in _items(value)]
    items = _rows(name, value) if _is_table(value) else _items(value)
    if items and all(isinstance(item, str | os.PathLike) or _is_table(item) for item in items):
        return [_setting(name, item) for item in items]
    examples = [_example(item, f"{name}: example {number}") for number, item in enumerate(items, 1)]
    return {"name": f"<{name}>", "records": list(map(_without_padding, examples)) if _is_table(value) else examples}


def _is_table(value: object) -> bool:
    return hasattr(value, "columns") or hasattr(value, "column_names")


def _items(value: Any) -> list[Any]:
    return list(value.to_pylist() if hasattr(value, "to_pylist") else value)


def _rows(name: str, table: Any) -> list[Any]:
    """A frame would iterate over its columns, and a `Dataset` in whichever format it has been set to."""
    if hasattr(table, "iloc"):
        if not table.columns.is_unique:
            raise TypeError(f"{name} has two columns of one name")
        return list(table.astype(object).where(table.notna(), None).to_dict("records"))
    if hasattr(table, "to_dicts"):
        return list(table.to_dicts())
    if not hasattr(table, "features"):
        return _items(table)
    # The format "custom" is a transform, which the rows need.
    if getattr(table, "format", {}).get("type") not in (None, "custom"):
        table = table.with_format(None)
    rows = list(table)
    for column, feature in (table.features or {}).items():
        if hasattr(feature, "int2str"):
            names = dict(enumerate(feature.names))
            for row in rows:
                if isinstance(row.get(column), int):
                    row[column] = names.get(row[column])
    return rows


def _example(example: object, place: str) -> object:
    if not isinstance(example, Mapping):
        return _plain(example, place)
    return {str(key): _plain(cell, f"{place}: {key!r}") for key, cell in example.items()}


def _without_padding(row: object) -> object:
    """Arrow gives every dict in a column the keys of all the others, with None, which a chat template would print."""

    def unpadded(value: object) -> object:
        if isinstance(value, dict):
            return {key: unpadded(item) for key, item in value.items() if item is not None}
        return [unpadded(item) for item in value] if isinstance(value, list) else value

    return {column: unpadded(cell) for column, cell in row.items()} if isinstance(row, dict) else row


def _plain(value: Any, place: str) -> object:
    """An example, or a part of one. NaN is how a frame marks what is missing."""
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item, place) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, place) for item in value]
    if isinstance(value, _WRITTEN_AS_TEXT):
        return str(value)
    if hasattr(value, "tolist"):
        return _plain(value.tolist(), place)
    # Such as an Interval or a Period.
    if type(value).__module__.startswith("pandas") and not _is_table(value):
        return str(value)
    raise TypeError(f"{place} holds a value of type {type(value).__name__}; convert it, or leave it out")
