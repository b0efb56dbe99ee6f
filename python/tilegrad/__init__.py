"""Train and fine-tune neural networks on any GPU.

Each function is a subcommand of `tilegrad`. Its keywords are that command's flags, with `_` for `-`, and it gives
what the command prints with `--json`. A failure is a `tilegrad.Error`, with the command's message.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.metadata import version
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._flags import Examples, Flag, Path, file_of, flags_of
from ._native import Error

__version__ = version(__name__)
__all__ = [
    "Error", "Evaluation", "LanguageModel", "Run", "Step",
    "devices", "embed", "evaluate", "export", "finetune", "predict", "train",
]  # fmt: skip


class Step(TypedDict):
    """The latest step, and the mean loss since the last report. Quick steps are reported up to four times a second."""

    step: int
    loss: float
    examples_per_second: float


class Run(TypedDict):
    """The run's folder, its last step, and the losses and scores of each epoch that this call ended."""

    out: str | None
    step: int
    epochs: list[dict[str, Any]]


class Evaluation(TypedDict):
    loss: float
    perplexity: float
    tokens: int


def _call(command: str, flags: list[str], on_step: Callable[[Step], object] | None = None) -> Any:
    report = None if on_step is None else lambda news: on_step(json.loads(news))
    return json.loads(_native.call([command, *flags], report))


def finetune(
    model: Path,
    data: Examples | None = None,
    *,
    validation: Examples | int | None = None,
    on_step: Callable[[Step], object] | None = None,
    **flags: Flag,
) -> Run:
    """Trains a language model, or with `lora` its adapters, on a file or on any iterable of dicts.

    On Ctrl-C, or an exception from `on_step`, the run is saved before that is raised; `resume=True` goes on.
    """
    with file_of(data, "data") as examples, file_of(validation, "validation") as held_out:
        run: Run = _call("finetune", flags_of(model=model, data=examples, validation=held_out, **flags), on_step)
    return run


def train(data: Path | None = None, *, on_step: Callable[[Step], object] | None = None, **flags: Flag) -> Run:
    """Trains a model on pictures, a table, texts or arrays. It stops as `finetune` does."""
    run: Run = _call("train", flags_of(data=data, **flags), on_step)
    return run


def predict(checkpoint: Path | None = None, data: Path | list[Path] | None = None, **flags: Flag) -> dict[str, Any]:
    """Applies a run, or a published `model`, to files."""
    predictions: dict[str, Any] = _call("predict", flags_of(checkpoint=checkpoint, data=data, **flags))
    return predictions


def evaluate(model: Path, data: Examples, **flags: Flag) -> Evaluation:
    """Measures a language model on a file or on any iterable of dicts."""
    with file_of(data, "data") as examples:
        measured: Evaluation = _call("evaluate", flags_of(model=model, data=examples, **flags))
    return measured


def export(model: Path, out: Path, **flags: Flag) -> None:
    """Writes a language model, or its adapters, for transformers or llama.cpp."""
    _call("export", flags_of(model=model, out=out, **flags))


def devices() -> list[dict[str, Any]]:
    """The adapters, best first."""
    adapters: list[dict[str, Any]] = _call("devices", [])
    return adapters


def embed(model: Path, texts: Iterable[str], **flags: Flag) -> NDArray[np.float32]:
    """A row for each text, with the model's own pooling, normalising and length."""
    if isinstance(texts, str):
        raise TypeError("embed takes a list of texts; put a single one in brackets")
    values, width = _native.embed(flags_of(model=model, **flags), list(texts))
    return np.frombuffer(values, np.float32).reshape(-1, width)


class LanguageModel:
    """A model that stays loaded. It takes the flags of `tilegrad chat` that choose a model and a device.

    Its methods take those for sampling, `tokens` and `system`, and give the new text a piece at a time.
    """

    def __init__(self, model: Path, **flags: Flag) -> None:
        self._talker = _native.Talker(flags_of(model=model, **flags))

    def chat(self, messages: Iterable[Mapping[str, Any]], **flags: Flag) -> Iterator[str]:
        """Answers the last of the messages, each of which has a `role` and a `content`."""
        return self._talker.write(json.dumps([dict(message) for message in messages]), flags_of(**flags))

    def generate(self, prompt: str, **flags: Flag) -> Iterator[str]:
        """Goes on from a text."""
        return self._talker.write(json.dumps(prompt), flags_of(**flags))
