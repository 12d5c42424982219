"""The Program: a pure function over primitives. Importing a family of primitives declares them."""

from tfl.engine.program import calls, control, convolution, decompositions, primitives, storage_formats  # noqa: F401
