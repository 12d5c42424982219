"""The memory for tensors that last only while a step runs. Large steps that take turns share it, as a training step
does with validation, and with the step for a last, shorter batch."""

from __future__ import annotations

import weakref

from tfl.devices.cpu.host_memory import Block, aligned_bytes, return_freed_memory
from tfl.engine.program.dtypes import Array

LEAST_SHARED_BYTES = 2**23  # A smaller step keeps memory of its own, and so saves asking for it in each run.


class Workspaces:
    """Steps on several threads get one each. All are freed with the last step that has used them."""

    def __init__(self) -> None:
        self._spare: list[Array] = []

    def lend(self, nbytes: int) -> Block:
        """Until the block is dropped."""
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = aligned_bytes(0)
        if len(memory) < nbytes:
            del memory
            return_freed_memory()
            memory = aligned_bytes(nbytes + nbytes // 16)  # Open sizes may go on growing.
        return Block(memory, self._spare)


_in_use: weakref.WeakValueDictionary[None, Workspaces] = weakref.WeakValueDictionary()


def shared_workspaces() -> Workspaces:
    return _in_use.setdefault(None, Workspaces())
