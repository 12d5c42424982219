"""Runs one command line on one set of files, and judges how it ended."""

import contextlib
import gc
import io
import os
import random
import signal
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import click

from tfl.cli.main import cli
from tfl.cli.output.terminal import render_diagnostic
from tfl.graphio.diagnostics import TflError

_THRESHOLDS = gc.get_threshold()


class Case(NamedTuple):
    files: dict[str, bytes]
    command: list[str]


class Fault(NamedTuple):
    place: str
    message: str


class Overdue(BaseException):
    pass


def make_case(reader, seed):
    return reader(random.Random(seed))


def write_files(case, folder):
    for name, data in case.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


@contextlib.contextmanager
def _processor_time(seconds):
    def expire(number, frame):
        raise Overdue(f"no answer in {seconds} s")

    previous = signal.signal(signal.SIGPROF, expire)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


def try_case(case, folder, seconds=0):
    """`accepted`, `refused`, `computing` or `fault`, and the fault. With 0 seconds there is no time limit."""
    write_files(case, folder)
    sink = io.TextIOWrapper(io.BytesIO(), "utf-8", "backslashreplace")
    with contextlib.chdir(folder), contextlib.redirect_stdout(sink), contextlib.redirect_stderr(sink):
        try:
            with _processor_time(seconds), warnings.catch_warnings(action="error", category=RuntimeWarning):
                return _verdict(case.command), None
        except (Exception, Overdue) as error:
            frames = traceback.extract_tb(error.__traceback__)
            # A graph may ask for a loop without end, or for hours of arithmetic.
            if isinstance(error, Overdue) and any(f"devices{os.sep}numpy" in frame.filename for frame in frames):
                return "computing", None
            ours = [f for f in frames if "site-packages" not in f.filename and "fuzzing" not in f.filename]
            last = [f for f in ours if f"{os.sep}lib{os.sep}python" not in f.filename][-1:] or frames[-1:]
            return "fault", Fault(f"{Path(last[0].filename).name}:{last[0].lineno}", repr(error))


def _verdict(command):
    try:
        return "refused" if cli.main(command, "tfl", standalone_mode=False) else "accepted"
    except TflError as error:
        assert all(map(render_diagnostic, error.diagnostics))
    except click.ClickException:
        pass
    finally:
        gc.unfreeze()  # Training freezes what is alive, since it expects to have a process to itself.
        gc.set_threshold(*_THRESHOLDS)
    return "refused"
