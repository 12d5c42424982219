"""Running sums and scatters. Each work-item owns whole columns, so the order of additions is fixed."""

from __future__ import annotations

import contextlib

from tfl.devices.compiler.emit import operations as f
from tfl.devices.compiler.emit.writer import Writer, moved
from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.index import Var, extent, spread
from tfl.devices.compiler.loops.nests import Nest
from tfl.devices.compiler.schedules.cpu_maps import share
from tfl.devices.compiler.schedules.reduction_loops import most_lanes
from tfl.devices.compiler.target import Kernel, Target
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.dtypes import reduction_identity
from tfl.engine.program.open_sizes import (
    divides,
    typical,
)


def schedule_sweep(nest: Nest, target: Target) -> Kernel:
    assert nest.sweep
    (along, rows, row, kind, is_sparse), w = nest.sweep, Writer(target)
    (store,) = nest.stores
    columns = [axis for axis in nest.axes if axis not in (along, rows)]
    lanes = 1
    if columns and not target.is_gpu and store.index.is_contiguous(columns[-1]):
        lanes = 16 if target.splits_vectors else most_lanes(nest.exprs, columns[-1], target)
        while not divides(lanes, columns[-1].size):  # Columns must not overlap here.
            lanes //= 2
    count = extent(columns) // lanes
    group = target.group_size if target.is_gpu else 1
    groups = ceil_div(count, group) if target.is_gpu else min(typical(count), 2 * target.units)
    with contextlib.ExitStack() as scopes:
        if target.is_gpu:
            w.line(f"if (get_global_id(0) >= {w.size(count)}) return;")
            column = w.let(count, "get_global_id(0)")
        else:
            column = scopes.enter_context(share(w, count, w.work_item(groups), groups))
        lane = scopes.enter_context(w.vectors(lanes))
        (store,) = moved([store], spread(column * lanes + lane, columns))
        total = x.scalar(reduction_identity(kind, store.value.dtype), store.value.dtype)
        plus = x.make("add", store.value.dtype, [store.value] * 2)
        if rows is None:
            running = w.declare(f.register_type(total.dtype, lanes), w.value(total, lanes), "total")
            with w.loop(along):
                w.line(f"{running} = {f.apply('add', plus, [running, w.value(store.value, lanes)], lanes)};")
                w.store(store.region, store.index, running)
        else:
            with w.loop(along if is_sparse else Var(rows.size)) as each:
                w.store(store.region, store.index.substitute({rows: row if is_sparse else each}), w.value(total, lanes))
            with w.loop(along):
                index = store.index.substitute({rows: row})
                w.store(
                    store.region,
                    index,
                    w.value(x.make(kind, total.dtype, (x.load(store.region, index), store.value)), lanes),
                )
    return w.finish("cumsum" if rows is None else "scatter", groups, group, nest.nodes)
