"""Devices' names: `worker:N/KIND:I`, of which any part may be left out."""

from __future__ import annotations

import re
from typing import NamedTuple

from tfl.engine.program.calls import HOST
from tfl.graphio.diagnostics import TflError

_NAME = re.compile(r"(?:worker:(\d{1,6})(?:/|$))?(?:(?!worker\b)([a-z_]\w*)(?::(\d{1,4}))?)?")


class DeviceName(NamedTuple):
    worker: int | None = None
    kind: str | None = None
    number: int | None = None

    @property
    def local(self) -> str:
        """Its name on its own worker."""
        return (self.kind or "") + (
            "" if self.number is None or self[1:] in ((HOST, 0), ("cpu", 0)) else f":{self.number}"
        )

    def __str__(self) -> str:
        return f"worker:{self.worker}/{self.local}".rstrip("/") if self.worker or not self.kind else self.local

    def completed(self) -> DeviceName:
        return DeviceName(self.worker or 0, self.kind, self.number or 0)

    def covers(self, full: DeviceName) -> bool:
        return all(part is None or part == other for part, other in zip(self, full.completed(), strict=True))


def parse_device(text: str) -> DeviceName:
    match = _NAME.fullmatch(text.strip().lower())
    if match is None or not any(match.groups()):
        raise TflError(f"{text} is not a device's name", help="write numpy, 'opencl:0' or 'worker:1'", code="device")
    return DeviceName(match[1] and int(match[1]), match[2], match[3] and int(match[3]))  # type: ignore[arg-type]
