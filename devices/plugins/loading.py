"""Loads the plugins that are installed, and those that `--plugin` names."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from tfl.graphio.diagnostics import TflError

_GROUP = "tfl.plugins"


@functools.cache
def load_installed() -> None:
    if not _any_installed():
        return
    from importlib.metadata import entry_points

    for entry in entry_points(group=_GROUP):
        with _loading(entry.module, f"mend it, or uninstall {entry.dist.name if entry.dist else entry.name}"):
            entry.load()


def _any_installed() -> bool:
    """A quick look, since importlib.metadata takes as long as a small graph does."""
    for folder in sys.path:
        with contextlib.suppress(OSError):
            for name in (name for name in os.listdir(folder or ".") if name.endswith((".dist-info", ".egg-info"))):
                with contextlib.suppress(OSError), open(os.path.join(folder, name, "entry_points.txt"), "rb") as file:
                    if _GROUP.encode() in file.read():
                        return True
    return False


def load_plugin(name: str) -> None:
    """`name` is an installed module, one in the working directory, or the path of a .py file."""
    is_path = name.endswith(".py")
    folder, module = (Path(name).parent, Path(name).stem) if is_path else (Path(), name)
    sys.path.insert(0 if is_path else len(sys.path), place := str(folder.absolute()))
    try:
        importlib.invalidate_caches()
        with _loading(name, "name a module that is installed or in this folder, or a .py file"):
            importlib.import_module(module)
    finally:
        sys.path.remove(place)


@contextlib.contextmanager
def _loading(name: str, help: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, TflError) else f"{type(error).__name__}: {error}"
        help = help if not isinstance(error, TflError) else error.first.help or help
        raise TflError(f"the plugin {name} cannot be loaded: {cause}", help=help, code="plugin") from error
