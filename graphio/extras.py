"""Imports that only an extra of the package installs, and the command that installs one."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shlex
import sys
from collections.abc import Iterator

from tfl.graphio.diagnostics import TflError

DISTRIBUTION = "tfl-graph"


@contextlib.contextmanager
def needing_extra(purpose: str, extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"{purpose} needs the package {error.name}"
        raise TflError(message, help=how_to_install(extra), code="extra") from None


def how_to_install(extra: str) -> str:
    """Names the extra's own packages, since the folder, wheel or URL that tfl came from may be out of reach by now."""
    from importlib.metadata import requires

    from packaging.requirements import Requirement

    listed = map(Requirement, requires(DISTRIBUTION) or ())
    of_extra = [r for r in listed if r.marker and r.marker.evaluate({"extra": extra}) and not r.marker.evaluate()]
    return f"install the extra {extra}: {install_command(*(f'{r.name}{r.specifier}' for r in of_extra))}"


def install_command(*requirements: str) -> str:
    """It reaches the environment that tfl runs in, whether or not that is activated."""
    from importlib.metadata import distribution

    python = shlex.quote(sys.executable) if os.name == "posix" else f'"{sys.executable}"'
    if importlib.util.find_spec("pip"):
        installer = f"{python} -m pip install"
    elif (distribution(DISTRIBUTION).read_text("INSTALLER") or "").strip() == "uv":
        installer = f"uv pip install --python {python}"
    else:
        installer = f"pip --python {python} install"
    return " ".join([installer, *(f'"{requirement}"' for requirement in requirements)])
