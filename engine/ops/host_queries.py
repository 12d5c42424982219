"""What a trace has asked the host, and what it has been told.

A size that the data decides cannot be known while a step is traced. So such a step runs in stages. The op asks a
question and is put off, with all that follows from it. What remains is a stage, whose results the host turns into
answers. The step is then traced again with those, in which each size is an open dimension, so that one compilation of
each stage serves all data. `questions.py` is how ops ask, and `runtime/stages.py` answers.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tfl.engine.program.dims import Shape
from tfl.engine.program.dtypes import Array
from tfl.engine.program.ir import Known, Origin, Tensor

Key = tuple[str | int, ...]  # The loops around the node that asks, its name, and which of its questions this is.
TRIAL = -1  # In a key, stands for any iteration of a loop that is traced on stand-ins for its state.


class Answer(NamedTuple):
    sizes: Sequence[int] = ()
    arrays: Sequence[Array] = ()
    facts: Hashable = None  # The next stage is compiled for each value of these.


Solver = Callable[..., Answer]  # Takes the values of the question's tensors.


class Question(NamedTuple):
    solve: Solver
    tensors: Sequence[Tensor]


@dataclass
class Reply:
    """An answer as a trace sees it."""

    facts: Any
    sizes: list[int] = field(default_factory=list)
    arrays: list[Tensor] = field(default_factory=list)
    taken: set[Tensor] = field(default_factory=set)

    def take(self, index: int, shape: Shape) -> Tensor:
        """An array, whose shape only the op that asked can spell in open sizes."""
        tensor = self.arrays[index]
        tensor.shape = shape
        self.taken.add(tensor)
        return tensor


@dataclass(eq=False)
class Inquiry:
    asks_from: Known | None = None  # What is known earlier is worked out while tracing. None if there are no stages.
    replies: Mapping[Key, Reply] = field(default_factory=dict)
    inputs: Container[Tensor] = ()  # The feeds and the replies' arrays.
    differentiated: Container[Origin] = ()  # The nodes that a gradient may have to go through.

    pending: dict[Key, Question] = field(default_factory=dict)
    undecided: list[Origin] = field(default_factory=list)  # Nodes that could not ask, and gave symbolic sizes.
    unknowns: dict[Tensor, Array] = field(default_factory=dict)  # A symbol for each element of these integers.
    sizes: dict[Any, int] = field(default_factory=dict)  # What formulas in those symbols came to.

    path: Key = ()
    counts: Counter[str] = field(default_factory=Counter)  # Of each node's questions, since its trace began.
    is_muted: bool = False  # A body's node is traced only for its shape, so no stage should compute it.

    def new_key(self, node: Origin) -> Key:
        self.counts[node.name] += 1
        return (*self.path, node.name, self.counts[node.name])

    @contextlib.contextmanager
    def within(self, path: Key) -> Iterator[None]:
        outer, self.path = self.path, path
        try:
            yield
        finally:
            self.path = outer
