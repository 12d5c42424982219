"""Computes results of a whole data set: what they need is collected batch by batch, and the host does the rest."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import numpy as np

from tfl.engine.graph.nodes import UNKNOWN, Node, Ref, error_at, in_order, needed_by
from tfl.engine.graph.objective import POOLING_OPS
from tfl.engine.inference.batch_roles import BatchRoles, Role
from tfl.engine.inference.dataset import Batch
from tfl.engine.program.dims import is_symbolic
from tfl.engine.program.dtypes import Array
from tfl.engine.program.ir import Tensor
from tfl.engine.runtime.feeds import bind_dimensions
from tfl.engine.runtime.lowering.dynamic_shapes import Opening
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.engine.runtime.session import HostOnly, Session, anywhere
from tfl.engine.runtime.state.narrow_weights import is_on_device
from tfl.engine.runtime.state.state import State
from tfl.graphio.data.tensors.floats import is_float

_MOST_KEPT = 2**27
# How two batches' values of an op make one. The values of all other ops are concatenated.
_JOINS: dict[str, np.ufunc] = {
    **dict.fromkeys(("sum_batches", "reduce_sum", "size", "gradients"), np.add),
    "reduce_max": np.maximum,
    "reduce_min": np.minimum,
    "reduce_any": np.logical_or,
    "reduce_all": np.logical_and,
}


class Pools:
    def __init__(self, results: Sequence[Ref], roles: BatchRoles) -> None:
        self.results, self.roles = list(results), roles
        self.late = in_order(self._unpooled(results), lambda node: self._unpooled(self._needs(node)))
        needed = [*results, *(ref for node in self.late for ref in self._needs(node))]
        self.refs = list(dict.fromkeys(filter(self._is_pooled, needed)))
        for node in (ref.node for ref in self.refs if ref.node.op.name in POOLING_OPS):
            if any(other.op.name in POOLING_OPS for other in needed_by(node.inputs)):
                help = "join the batches once with concat_batches, and compute the rest from that"
                raise error_at(node, f"{node.op.name} cannot use a result of the whole set", help, "format")
        self._parts: dict[Ref, list[Array]] = {ref: [] for ref in self.refs}
        self._dtypes: dict[Ref, np.dtype[np.generic]] = {}
        self._sizes: set[tuple[str, int]] | None = None  # The dimensions that were the same in every batch.
        self._examples = 0

    def _needs(self, node: Node) -> list[Ref]:
        is_hidden = node.op.name in ("shape", "size") and any(map(self.roles.hides_shape, node.inputs))
        return node.inputs if is_hidden else list(node.needs())

    def _is_pooled(self, ref: Ref) -> bool:
        role, name = self.roles.of(ref), ref.node.op.name
        if ref.node.body is not None or role is Role.TOTAL:
            return ref.node.body is None and name in (*_JOINS, *POOLING_OPS)
        if role is Role.MEAN:
            return isinstance(result := self.roles.result(ref), Tensor) or result is UNKNOWN
        return self.roles.axis(ref) is not None if role is Role.ROWS else role is Role.COUNT and name == "size"

    def _unpooled(self, refs: Sequence[Ref]) -> list[Node]:
        return [ref.node for ref in refs if not self._is_pooled(ref)]

    def _join(self, ref: Ref) -> np.ufunc | None:
        role = self.roles.of(ref)
        return None if role is Role.ROWS else np.add if role is Role.MEAN else _JOINS.get(ref.node.op.name)

    @property
    def concatenated(self) -> list[Ref]:
        """Those of which every example's value is kept."""
        return [ref for ref in self.refs if self._join(ref) is None]

    def fits(self, examples: int) -> bool:
        """Whether the values that are kept have the same sizes in each batch, and leave room for the model."""
        shapes = [(self.roles.shape(ref), self._axis(ref)) for ref in self.concatenated]
        sizes = [math.prod((*shape[:axis], *shape[axis + 1 :])) for shape, axis in shapes if shape]
        return len(sizes) == len(shapes) and not is_symbolic(sum(sizes)) and sum(sizes) * examples <= _MOST_KEPT

    def require_joinable(self) -> None:
        for node in (node for node in self.late if node.op.name == "gradients"):
            if any(other.op.name == "placeholder" for other in needed_by(node.inputs)):
                message = f"{self.results[0].name} is of the whole set, and these gradients are of one batch"
                raise error_at(node, message, "measure them in a metric of their own", "format")
        for ref in self.concatenated if self.roles.fixed_size else ():
            message = (
                f"{self.results[0].name} needs all the examples of {ref.name} at once, and its batch has a fixed size"
            )
            raise error_at(ref.node, message, "name the placeholders' first dimension, as in [batch, ...]", "shape")

    def add(self, batch: Batch, values: Sequence[Array]) -> None:
        self._examples += batch.examples
        sizes = set(bind_dimensions({ref: value.shape for ref, value in batch.feeds.items()}, {}).items())
        self._sizes = sizes if self._sizes is None else self._sizes & sizes
        for (ref, parts), value in zip(self._parts.items(), values, strict=True):
            self._dtypes[ref], join = value.dtype, self._join(ref)
            value = np.array(value, np.float64 if join and is_float(value.dtype) else None)
            if batch.examples < 0 and not join:  # The rows that filled up the batch before this one go again.
                axis = self._axis(ref)
                kept = parts[-1].shape[axis] + value.shape[axis] * batch.examples // len(batch.rows)
                parts[-1] = parts[-1].take(range(kept), axis)
                continue
            with np.errstate(all="ignore"):
                if self.roles.of(ref) is Role.MEAN:
                    value = value * batch.examples
                elif batch.examples < 0 and join is np.add:
                    size = len(batch.rows)
                    value = (value / size if is_float(value.dtype) else value // size) * batch.examples
                parts.append(join(parts.pop(), value) if join and parts and parts[0].shape == value.shape else value)

    def _axis(self, ref: Ref) -> int:
        return (self.roles.of(ref) is Role.ROWS and self.roles.axis(ref)) or 0

    def _whole(self, ref: Ref) -> Array:
        parts, axis = self._parts[ref], self._axis(ref)
        if (
            len({part.shape if self._join(ref) else (*part.shape[:axis], *part.shape[axis + 1 :]) for part in parts})
            > 1
        ):
            message = f"{self.results[0].name} is of the whole set, and {ref.name} has other sizes in each batch"
            raise error_at(
                ref.node, message, "flatten it with reshape, or give the placeholder a fixed length", "shape"
            )
        whole = np.concatenate(parts, axis) if len(parts) > 1 else parts[0]
        with np.errstate(all="ignore"):
            return np.asarray(whole / self._examples if self.roles.of(ref) is Role.MEAN else whole).astype(
                self._dtypes[ref]
            )

    def finish(self, session: Session) -> list[Array]:
        host = on_host(session, {node.name for node in self.late if node.is_variable})
        sizes = dict(sorted(self._sizes or ())) | dict.fromkeys(self.roles.dimensions, self._examples)
        fed = {ref: self._whole(ref) for ref in self.refs}
        mode = Mode(sizes=tuple(sizes.items()), checks_shapes=not self.roles.traced)
        with host.expecting(None, Opening.STATIC):
            return host.evaluate(self.results, fed, mode, commit=False)


def on_host(session: Session, variables: Collection[str]) -> Session:
    """A session that runs on numpy, with these variables of `session`."""
    known = {name: value for name, value in session.state.variables.items() if name in variables}
    if any(map(is_on_device, known.values())):
        values = session.values(without=session.state.variables.keys() - known.keys())
        known = {name: values[name] for name in known}
    state = State(known, session.state.step)
    return Session(session.graph, HostOnly(session.devices.host), state, seed=session.seed, device_of=anywhere)
