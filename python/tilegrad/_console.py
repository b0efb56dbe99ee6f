"""Showing a job's notes and progress on `sys.stderr`, which is what a notebook displays."""

import json
import sys
from collections.abc import Callable

from ._types import Step

_BAR_WIDTH = 24


class Console:
    """What a job tells. By default, progress is shown in a terminal or a notebook, and notes anywhere."""

    def __init__(self, progress: bool | None = None, on_step: Callable[[Step], object] | None = None) -> None:
        if progress is None:
            progress = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._shows_progress = progress
        self._on_step = on_step
        self._bar = ""

    def note(self, text: str) -> None:
        bar = self._bar
        self._draw("")
        _write(f"{text}\n")
        self._draw(bar)

    def print(self, line: str) -> None:
        if self._shows_progress:
            self.note(line)

    def progress(self, bar: str | None) -> None:
        if self._shows_progress:
            self._draw("" if bar is None else _line_of(**json.loads(bar)))

    def stepped(self, news: str) -> None:
        if self._on_step is not None:
            self._on_step(json.loads(news))

    def _draw(self, bar: str) -> None:
        # A carriage return is all that terminals and notebooks have in common.
        if bar != self._bar:
            _write("\r" + bar.ljust(len(self._bar)) + ("" if bar else "\r"))
        self._bar = bar


def _write(text: str) -> None:
    if sys.stderr is not None:
        sys.stderr.write(text)
        sys.stderr.flush()


def _line_of(label: str, done: int, total: int | None, counts_bytes: bool, message: str) -> str:
    def amount(count: int) -> str:
        return f"{count / 2**20:.0f} MiB" if counts_bytes else str(count)

    if not total:
        return f"{label} {amount(done)}"
    filled = "#" * (_BAR_WIDTH * min(done, total) // total)
    return f"{label} [{filled:<{_BAR_WIDTH}}] {amount(done)}/{amount(total)}  {message}".rstrip()
