"""Runs rows of the op table in tfl, many in one graph, since each OpenCL program has a fixed cost."""

import functools
import re

import numpy as np

from support import graph_of, placeholders, session_of
from support.op_table import ROWS

TOLERANCES = {"float16": 1e-2, "float32": 3e-5, "float64": 1e-9}
_BATCH = 12


def weights(shape, dtype):
    """Unequal weights, so that a gradient cannot be right by symmetry."""
    return np.cos(1.0 + np.arange(np.prod(shape, dtype=int))).reshape(shape).astype(dtype)


def tolerance(row, result):
    arrays = [*row.inputs.values(), result]
    return max([TOLERANCES[a.dtype.name] for a in arrays if a.dtype.kind == "f"], default=0)


def differentiable(row):
    return [] if row.values_only else [name for name, array in row.inputs.items() if array.dtype.kind == "f"]


def nodes_and_feeds(row, prefix=""):
    """Defines `out`, and where gradients apply, `total` (a weighted sum of the results) and `slopes`."""
    feeds = {prefix + name: array for name, array in row.inputs.items()}
    expression = re.sub(
        r"'[^']*'|\b([xyzuv])\b", lambda match: prefix + match[1] if match[1] else match[0], row.expression
    )
    nodes = placeholders(feeds) | {f"{prefix}out": expression}
    graph, given = graph_of(nodes), dict(feeds)
    several = isinstance(graph.names[f"{prefix}out"].checked, list)
    terms = []
    for i in range(len(graph.names[f"{prefix}out"].checked) if several else 1):
        result = graph.find(f"{prefix}out:{i}").checked
        if result.dtype.kind == "f" and differentiable(row):
            name = f"{prefix}out:{i}"
            shape = session_of(graph).run([name], given)[name].shape if row.is_sized_by_data else result.shape
            feeds[f"{prefix}w{i}"] = weights(shape, result.dtype)
            terms.append(f"reduce_sum({prefix}out{f'[{i}]' * several} * {prefix}w{i})")
    if terms:
        wide = "float64" if any(array.dtype == np.float64 for array in feeds.values()) else "float32"
        nodes[f"{prefix}total"] = " + ".join(f"cast({term}, {wide})" for term in terms)
        nodes[f"{prefix}slopes"] = (
            f"gradients({prefix}total, [{', '.join(prefix + name for name in differentiable(row))}])"
        )
    return placeholders(feeds) | nodes, feeds


@functools.cache
def _batch(numbers, device):
    nodes, feeds = {}, {}
    for number in numbers:
        more_nodes, more_feeds = nodes_and_feeds(ROWS[number], f"r{number}_")
        nodes, feeds = nodes | more_nodes, feeds | more_feeds
    session, plans = session_of(nodes, device), []
    session.on_compile = plans.append
    results = session.run([name for name in nodes if name.endswith(("_out", "_slopes"))], feeds)
    return results, {instr.origin.owner: instr.origin.op.name for plan in plans for instr in plan.fallbacks}


def results_of(number, device, among=None):
    """A row's results, its gradients, and the ops in it that fell back to numpy."""
    among = list(range(len(ROWS)) if among is None else among)
    start = among.index(number) // _BATCH * _BATCH
    results, fallbacks = _batch((number,) if device == "numpy" else tuple(among[start : start + _BATCH]), device)
    out, slopes = results[f"r{number}_out"], results.get(f"r{number}_slopes", [])
    return (
        out if isinstance(out, list) else [out],
        slopes,
        {op for owner, op in fallbacks.items() if owner.startswith(f"r{number}_")},
    )
