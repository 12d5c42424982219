"""Restored variables that stay as their file stores them, in fewer bits than the graph declares."""

from __future__ import annotations

from collections.abc import Mapping

from tfl.engine.program.dtypes import FLOAT32, Array
from tfl.engine.runtime.device import Resident, Stored
from tfl.graphio.data.tensors.stored import Storage, StoredTensor


class Narrow(Resident):
    """A float32 tensor. A step that only multiplies by it, or looks up its rows, never has it widened."""

    def __init__(self, stored: StoredTensor) -> None:
        self.stored, self.dtype, self.shape = stored, FLOAT32, stored.shape

    def to_host(self) -> Array:
        wide = self.stored.widened()
        wide.flags.writeable = False  # So that a device need not copy it.
        return wide


def narrow_formats(variables: Mapping[str, Stored]) -> dict[str, Storage]:
    return {name: value.stored.storage for name, value in variables.items() if isinstance(value, Narrow)}


def is_on_device(value: Stored) -> bool:
    return isinstance(value, Resident) and not isinstance(value, Narrow)
