"""The limits of the graph format. Past one, tfl refuses at once and names it."""

MAX_FILE_BYTES = 256 * 2**20
MAX_NODES = 1_000_000
MAX_RANK = 16
MAX_NESTING = 100
# `a + b + c + ...` nests in the syntax tree though not on the page, so it has a limit of its own.
MAX_OPERATOR_CHAIN = 1000
