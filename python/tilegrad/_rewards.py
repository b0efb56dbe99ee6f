"""Reward functions with the signature that `trl` calls them by."""

import asyncio
import inspect
import json
from collections.abc import Callable, Iterable
from typing import Any

from ._errors import Error
from ._types import Reward


class Rewards:
    """The `reward` of a call: the names of those that are built in, and functions.

    As a context, it makes the exception of a function the cause of the job's error.
    """

    def __init__(self, given: Reward | Iterable[Reward] | None) -> None:
        if given is None:
            given = []
        rewards = [given] if isinstance(given, str) or callable(given) else list(given)
        self.names = [reward for reward in rewards if not callable(reward)]
        self._functions = [reward for reward in rewards if callable(reward)]
        self._failure: Exception | None = None

    def __enter__(self) -> Callable[[str], list[float]] | None:
        return self._score if self._functions else None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Error) and self._failure is not None:
            error.__cause__ = self._failure

    def _score(self, samples: str) -> list[float]:
        try:
            # Each function gets lists of its own, which it may change.
            by_function = [_call(function, _arguments(json.loads(samples))) for function in self._functions]
            return [_total(scores) for scores in zip(*by_function, strict=True)]
        except Exception as failure:
            self._failure = failure
            raise


def _arguments(samples: list[dict[str, Any]]) -> dict[str, list[Any]]:
    def completion(sample: dict[str, Any]) -> object:
        is_a_chat = isinstance(sample["prompt"], list)
        return [{"role": "assistant", "content": sample["completion"]}] if is_a_chat else sample["completion"]

    columns = {name for sample in samples for name in sample["fields"]} - {"prompt", "completion"}
    return {name: [sample["fields"].get(name) for sample in samples] for name in sorted(columns)} | {
        "prompts": [sample["prompt"] for sample in samples],
        "completions": [completion(sample) for sample in samples],
        "completion_ids": [sample["tokens"] for sample in samples],
    }


def _call(function: Callable[..., Any], arguments: dict[str, list[Any]]) -> list[Any]:
    parameters = inspect.signature(function).parameters
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
        arguments = {name: values for name, values in arguments.items() if name in parameters}
    scores = function(**arguments)
    if inspect.iscoroutine(scores):
        scores = asyncio.run(scores)
    if isinstance(scores, str) or not isinstance(scores, Iterable):
        raise TypeError(f"it must give a list with a number for each completion, and not a {type(scores).__name__}")
    return list(scores)


def _total(scores: tuple[Any, ...]) -> float:
    """A function gives None for a sample that it does not apply to."""
    numbers = [float(score) for score in scores if score is not None]
    if not numbers:
        raise ValueError("a sample's only reward is None")
    return sum(numbers)
