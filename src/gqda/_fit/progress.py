"""A one-line progress bar on standard error, which any loop of a fit can refresh."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_BAR_WIDTH = 30
_REFRESH_SECONDS = 0.5
_STEP_FRACTION = 0.04  # of the remaining bar; a search has about twelve paths of candidates


class _ProgressBar:
    def __init__(self) -> None:
        self.fraction = 0.0
        self.start_time = time.monotonic()
        self.draw_time = self.start_time

    def draw(self) -> None:
        self.draw_time = time.monotonic()
        hash_marks = "#" * int(self.fraction * _BAR_WIDTH)
        status = f"{self.draw_time - self.start_time:4.0f} s {int(100 * self.fraction):3}%"
        line = f"gqda.fit [{hash_marks:{_BAR_WIDTH}}] {status}"
        print(f"\r{line}", end="", file=sys.stderr, flush=True)


_active_bar: ContextVar[_ProgressBar | None] = ContextVar("gqda progress bar", default=None)


@contextmanager
def show_progress(enabled: bool) -> Iterator[None]:
    """If `enabled`, draw the progress of the enclosed fit. A nested call shares the outer bar."""
    if not enabled or _active_bar.get():
        yield
        return
    bar = _ProgressBar()
    with _active_bar.set(bar):
        bar.draw()
        try:
            yield
            set_progress(1)
        finally:
            print(file=sys.stderr)


def set_progress(fraction: float) -> None:
    """Move the bar forward to `fraction` of the fit."""
    if bar := _active_bar.get():
        bar.fraction = max(bar.fraction, fraction)
        bar.draw()


def advance_progress() -> None:
    """Count one step of a stage of unknown length."""
    if bar := _active_bar.get():
        set_progress(bar.fraction + _STEP_FRACTION * (1 - bar.fraction))


def refresh_progress() -> None:
    """Redraw the elapsed time if it is stale. Cheap enough for any loop over blocks."""
    bar = _active_bar.get()
    if bar and time.monotonic() - bar.draw_time > _REFRESH_SECONDS:
        bar.draw()
