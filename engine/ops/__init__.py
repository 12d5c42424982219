"""User ops. Each is one function that checks its arguments and emits primitives; importing it registers it."""
# isort: skip_file

from tfl.engine.ops import (  # noqa: F401  In the order of the reference.
    sources,
    random,
    arithmetic,
    bitwise,
    logic,
    reductions,
    shapes,
    indexing,
    scatter,
    selections,
    segment_sums,
    linear_algebra,
    networks,
    convolutions,
    pools,
    images,
    losses,
    strings,
    state,
    calculus,
    control,
    checks,
    transfers,
    unsupported,
)
