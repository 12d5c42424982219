"""Shows training's progress: a live bar on a terminal, and a few plain lines in a log."""

from __future__ import annotations

import contextlib
import datetime
import gc
import sys
import time
from collections.abc import Callable, Iterator

from tfl.cli.output.terminal import format_measures, note, use_colour
from tfl.engine.training.loop import Progress

_LOG_LINES = 10
_LOG_SECONDS = 600  # So that a long run still shows signs of life.


def speed(examples_per_s: float, tokens_per_s: float | None) -> str:
    return f"{examples_per_s:,.0f} examples/s" if tokens_per_s is None else f"{tokens_per_s:,.0f} tokens/s"


@contextlib.contextmanager
def showing_progress() -> Iterator[Callable[[Progress], None]]:
    if not sys.stderr.isatty():
        yield _Log(note)
        return
    from rich import progress as rich
    from rich.console import Console
    from rich.table import Column

    columns = (
        rich.BarColumn(bar_width=16),
        rich.MofNCompleteColumn(table_column=Column(no_wrap=True)),
        rich.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
        rich.TimeRemainingColumn(table_column=Column(no_wrap=True)),
    )
    console = Console(stderr=True, no_color=not use_colour(sys.stderr), highlight=False, markup=False, soft_wrap=True)
    with rich.Progress(*columns, console=console, transient=True, expand=True, refresh_per_second=4) as bar:
        task, log = bar.add_task("compiling", total=None), _Log(console.print)

        def show(progress: Progress) -> None:
            text = f"{format_measures(progress.values)}  {speed(progress.examples_per_s, progress.tokens_per_s)}"
            bar.update(task, completed=progress.step, total=progress.steps, description=text)
            log(progress)

        yield show


class _Log:
    def __init__(self, write: Callable[[str], None]) -> None:
        self.write = write
        self.validation: dict[str, float] | None = None
        self.start: tuple[int, float] | None = None
        self.written = time.monotonic()

    def __call__(self, progress: Progress) -> None:
        step, steps, now = progress.step, progress.steps, time.monotonic()
        if self.start is None:
            gc.freeze()  # The graph and its plans stay for good. What steps leave behind should go promptly.
            gc.set_threshold(2000)
        self.validation, self.start = progress.validation or self.validation, self.start or (step, now)
        if step * _LOG_LINES // steps == (step - 1) * _LOG_LINES // steps and now - self.written < _LOG_SECONDS:
            return
        parts = [f"step {step}/{steps}", f"epoch {progress.epoch}", format_measures(progress.values)]
        parts += [f"validation: {format_measures(self.validation)}"] if self.validation else []
        if self.start[0] < step < steps:
            left = datetime.timedelta(seconds=round((now - self.start[1]) / (step - self.start[0]) * (steps - step)))
            parts += [speed(progress.examples_per_s, progress.tokens_per_s), f"{left} left"]
        self.write("  ".join(parts))
        self.validation, self.written = None, now
