"""Imports that only an extra of the package installs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tfl.graphio.diagnostics import TflError


@contextlib.contextmanager
def needing_extra(purpose: str, extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        help = f'install the extra, in the folder of tfl\'s source: pip install ".[{extra}]"'
        raise TflError(f"{purpose} needs the package {error.name}", help=help, code="extra") from None
