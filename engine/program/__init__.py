"""The Program: a pure function over primitives."""
