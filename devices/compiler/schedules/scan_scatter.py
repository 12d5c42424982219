"""Running sums and scatters in which each work-item owns whole columns, so the order of additions is fixed."""

from __future__ import annotations

from tfl.devices.compiler.emit import operations as f
from tfl.devices.compiler.emit.writer import Writer, moved
from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.index import Index, Var, extent, spread
from tfl.devices.compiler.loops.nests import Nest, Store
from tfl.devices.compiler.schedules.cpu_maps import share
from tfl.devices.compiler.schedules.reduction_loops import most_lanes
from tfl.devices.compiler.target import Kernel, Target
from tfl.engine.program.dtypes import reduction_identity
from tfl.engine.program.open_sizes import divides, typical


def columns_of(nest: Nest) -> list[Var]:
    assert nest.sweep
    return [axis for axis in nest.axes if axis not in (nest.sweep.along, nest.sweep.target)]


def schedule_cpu_sweep(nest: Nest, target: Target) -> Kernel:
    assert nest.sweep
    w, columns, lanes = Writer(target), columns_of(nest), 1
    if columns and nest.stores[0].index.is_contiguous(columns[-1]):
        lanes = 16 if target.splits_vectors else most_lanes(nest.exprs, columns[-1], target)
        while not divides(lanes, columns[-1].size):  # Columns must not overlap here.
            lanes //= 2
    count = extent(columns) // lanes
    groups = min(typical(count), 2 * target.units)
    with share(w, count, w.work_item(groups), groups) as column, w.vectors(lanes) as lane:
        write_sweep(w, nest, column * lanes + lane)
    return w.finish("scatter" if nest.sweep.target else "cumsum", groups, 1)


def write_sweep(w: Writer, nest: Nest, column: Index) -> None:
    """Of one column, or of a vector of them."""
    assert nest.sweep
    (along, rows, row, kind, is_sparse), lanes = nest.sweep, w.lanes_of(column)
    (store,) = moved(nest.stores, spread(column, columns_of(nest)))
    total = x.scalar(reduction_identity(kind, store.value.dtype), store.value.dtype)
    if rows is None:
        plus = x.make("add", total.dtype, [store.value] * 2)
        running = w.declare(f.register_type(total.dtype, lanes), w.value(total, lanes), "total")
        with w.loop(along):
            w.line(f"{running} = {f.apply('add', plus, [running, w.value(store.value, lanes)], lanes)};")
            w.store(store.region, store.index, running)
        return
    with w.loop(along if is_sparse else Var(rows.size)) as each:
        w.store_all([Store(store.region, store.index.substitute({rows: row if is_sparse else each}), total)])
    with w.loop(along):
        index = store.index.substitute({rows: row})
        w.store_all([Store(store.region, index, x.make(kind, total.dtype, (x.load(store.region, index), store.value)))])
