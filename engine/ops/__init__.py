"""User ops. Each is one function that checks its arguments and emits primitives; importing it registers it."""
# isort: skip_file

from tfl.engine.ops import (  # noqa: F401  In the order of the reference.
    sources,
    random,
    arithmetic,
    logic,
    reductions,
    shapes,
    indexing,
    linear_algebra,
    networks,
    convolutions,
    images,
    losses,
    strings,
    state,
    calculus,
    control,
    checks,
    transfers,
)
