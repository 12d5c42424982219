"""The node that an importer leaves where a model uses what tfl lacks."""

from __future__ import annotations

from tfl.engine.ops.arguments import Dimensions, Raw
from tfl.engine.ops.registry import op
from tfl.engine.ops.step import current_step
from tfl.engine.program import dims
from tfl.engine.program.dtypes import DType
from tfl.engine.program.ir import Tensor

FAMILY = "Checks"


@op
def unsupported(
    what: str,
    inputs: Raw = (),
    dtype: DType | None = None,
    shape: Dimensions | None = None,
    attributes: str = "",
    fed_as: str | None = None,
) -> Tensor:
    """Stands for an op of an imported model that tfl lacks. A step that needs it fails, unless it is fed.
    If the nodes after it were written for one type, `fed_as` names that."""
    if dtype is None or shape is None:
        raise dims.NotKnownYet
    name = current_step().node.name
    return Tensor(dtype, tuple(dims.anonymous(name, axis) if n is None else n for axis, n in enumerate(shape)))
