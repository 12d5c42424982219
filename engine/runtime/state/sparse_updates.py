"""Steps that change a few rows of a large variable give only those rows, and the session writes them in place.

That happens after the step has succeeded. So the Program stays a pure function, and a failed step changes nothing.
"""

from __future__ import annotations

import math
import sys

import numpy as np

from tfl.engine.program import primitives as p
from tfl.engine.program.dtypes import INT64, Array
from tfl.engine.program.elementwise import cast, maximum, minimum
from tfl.engine.program.ir import Tensor
from tfl.engine.program.open_sizes import is_open
from tfl.engine.program.row_updates import Rows, updates_behind
from tfl.engine.runtime.device import Resident, Stored

_LEAST_BYTES = 2**16  # A smaller variable is copied in less time than Python needs to patch it.
_MOST_SHARE = 0.5  # Of a variable. A patch is written twice, once as a result and once in place.


def patch_between(start: Tensor, final: Tensor) -> Rows | None:
    """The rows, as a matrix, that turn a variable's value into its final one, if they are worth writing in place."""
    base, chain = updates_behind(final)
    if base is not start or not chain or start.dtype.kind == "T" or start.nbytes < _LEAST_BYTES:
        return None
    widths = {math.prod(rows.values.shape[1:]) for rows in chain}
    if len(widths) > 1:
        return None
    indices = p.concat([cast(rows.indices, INT64) for rows in chain], 0)
    indices = minimum(maximum(indices, 0), start.size // max(1, *widths) - 1)  # As `take` and `scatter` clamp them.
    values = p.concat([p.reshape(rows.values, [rows.indices.size, *widths]) for rows in chain], 0)
    return Rows(indices, values) if is_open(values.size) or values.size <= _MOST_SHARE * start.size else None


def apply_patch(variables: dict[str, Stored], name: str, indices: Array, rows: Array) -> None:
    """The variable's memory is used again only if nothing else holds it, such as a result or a checkpoint."""
    is_shared = sys.getrefcount(variables[name]) > 2  # The mapping's own reference, and this call's.
    value = variables[name]
    if isinstance(value, Resident):
        variables[name] = value.patched(indices, rows, in_place=not is_shared)
        return
    is_own = not is_shared and value.flags.owndata and value.flags.writeable and value.flags.c_contiguous
    variables[name] = value = value if is_own else np.array(value, order="C")
    value.reshape(-1, rows.shape[1])[indices] = rows
