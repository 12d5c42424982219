"""The primitive `map`: a body for each chunk of some images, which one thread computes from start to end.

What the body makes on its way then stays in that thread's cache. Neighbouring chunks go to the same thread, as they do
in the kernels before and after, so little passes between cores.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tfl.engine.program import primitives as p
from tfl.engine.program.ir import Program, Tensor, emit
from tfl.engine.program.open_sizes import is_open
from tfl.engine.program.registry import Kind, Primitive, any_types

# The first `sliced` operands and the result have two more leading axes than in the body, which count the chunks.
Primitive("map", Kind.CONTROL, None, types_fit=any_types, compiles=True, gives_list=True)


class Chunk(NamedTuple):
    """Several whole examples, or some rows of squares of one."""

    examples: int
    rows: int

    def count(self, batch: int, rows: int) -> int:  # type: ignore[override]
        """An open batch may be one example."""
        return (1 if is_open(batch) else batch // self.examples) * (rows // self.rows)

    def of(self, images: Tensor, step: int, side: int) -> Tensor:
        """A view of images whose squares have this `side`, and begin every `step` rows."""
        batch, height, *rest = images.shape
        grouped = p.reshape(images, (batch // self.examples, self.examples, height, *rest))
        stride = self.rows * step
        return p.move_axis(p.windows(grouped, 2, (height - side + step) // stride, stride + side - step, stride), 2, 1)


def largest_chunk(batch: int, rows: int, most_rows: int) -> Chunk:
    """Of those that divide the images evenly. `rows` are one example's."""
    if rows > most_rows or is_open(batch):
        return Chunk(1, max(count for count in range(1, max(1, most_rows) + 1) if rows % count == 0))
    return Chunk(max(count for count in range(1, most_rows // rows + 1) if batch % count == 0), rows)


def map_chunks(body: Callable[..., Tensor], chunked: Sequence[Tensor], whole: Sequence[Tensor] = ()) -> Tensor:
    parameters = [*(Tensor(x.dtype, x.shape[2:]) for x in chunked), *(x.like() for x in whole)]
    result = body(*parameters)
    shape = (*chunked[0].shape[:2], *result.shape)
    return emit(
        "map", [*chunked, *whole], result.dtype, shape, bodies=[Program(parameters, [result])], sliced=len(chunked)
    )
