"""Examples that are made a batch at a time, and what a placeholder asks of its source."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfl.graphio.data.tensors.readers import Array
from tfl.graphio.diagnostics import Diagnostic, TflError
from tfl.graphio.syntax.classes import Classes


class Examples(ABC):
    """Pictures, sounds or tokens, which are too many to hold or unequal in size."""

    shape: tuple[int, ...]  # If they are ragged, that of some.
    dtype: np.dtype[Any]
    is_ragged = False  # Whether the shape of an example depends on the batch.

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @abstractmethod
    def __getitem__(self, rows: Array) -> Array:
        """A batch."""

    def kinds(self) -> Array | None:
        """A number for each example, if only those with the same one can share a batch and keep their own results."""
        return np.arange(len(self)) if self.is_ragged else None

    def faults(self) -> list[Diagnostic]:
        """What is wrong with any of the examples. It reads them all."""
        found = []
        for row in range(len(self)) if hasattr(self, "files") else ():
            try:
                self[np.array([row])]
            except TflError as error:
                found.append(error.first)
        return found

    @abstractmethod
    def checksum(self) -> int:
        """It changes when the data does, and is quick."""


Values = Array | Examples


def in_memory(values: Values) -> Array:
    return values[np.arange(len(values))] if isinstance(values, Examples) else values


def all_rows(count: int) -> Array | slice:
    return slice(None)


@dataclass
class Need:
    """What a placeholder asks of its source."""

    as_text: bool = False
    classes: Classes = field(default_factory=dict)  # A list that is missing is added.
    shape: tuple[int | None, ...] | None = None  # The placeholder's, with None for an open size.
    learns: bool = True  # False for new data, whose answers must not depend on which other examples come with it.
    gaps_are_nan: bool = False  # The model fills its own gaps.
    # Of so many rows, those that are trained on. Nothing may be learnt from the others.
    training_rows: Callable[[int], Array | slice] = all_rows

    def require_learning(self, what: str) -> None:
        if not self.learns:
            help = "use the folder that training wrote, or state it in the graph under classes: or inputs:"
            raise TflError(f"the model has no {what}", help=help, code="classes")
