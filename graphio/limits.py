"""The limits of the graph format. Past one, tfl refuses at once and names it."""

import sys

MAX_FILE_BYTES = 256 * 2**20
MAX_NODES = 1_000_000
MAX_RANK = 16
MAX_NESTING = 100
# `a + b + c + ...` nests in the syntax tree though not on the page, so it has a limit of its own.
MAX_OPERATOR_CHAIN = 1000
# DuckDB takes minutes to plan the reading of a wider table whose quotes hide separators.
MAX_QUOTED_COLUMNS = 30_000

# A compressed file may unpack to this many times its size, or to the sizes below whatever its own.
MAX_COMPRESSION = 200
UNCHECKED_TENSOR_BYTES = 512 * 2**20
UNCHECKED_TEXT_BYTES = 2 * 2**20
# An empty tensor such as [n, 0] takes no room in its file, so nothing else bounds its other sizes.
MAX_EMPTY_ROWS = 2**20
# Decoding takes 4 bytes a pixel, and converting as much again. This leaves room for a camera of 108 million.
MAX_PICTURE_PIXELS = 2**27


def allow_deep_expressions() -> None:
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 10 * MAX_OPERATOR_CHAIN))
