"""How a step's results are printed."""

from __future__ import annotations

import itertools
import json
import math
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from tfl.cli.output.terminal import printable
from tfl.engine.inference.generation import Results
from tfl.engine.program.dims import format_shape
from tfl.engine.program.dtypes import dtype_name
from tfl.graphio.data.tensors.literals import json_value

_RAW_BLOCK = 2**14  # How many values --raw turns into text at a time.


def print_results(results: Results) -> None:
    for name, value in results.items():
        if isinstance(value, list):
            print_results({f"{name}:{i}": item for i, item in enumerate(value)})
        elif value is None or value.ndim == 0:
            print(
                printable(
                    f"{name} = {_spelled(json_value(value), quoted=value is not None and value.dtype.kind == 'T')}"
                )
            )
        else:
            text = np.array2string(
                value, separator=", ", max_line_width=110, formatter={"bool": lambda b: str(b).lower()}
            )
            gap = "\n" if "\n" in text else " "
            print(printable(f"{name}: {dtype_name(value.dtype)} {format_shape(value.shape)} ={gap}{text}"))
    sys.stdout.flush()


def _spelled(value: Any, quoted: bool = False) -> str:
    return value if isinstance(value, str) and not quoted else json.dumps(value, ensure_ascii=False)


def print_raw(results: Results) -> None:
    """One line for a scalar or a vector, and one for each row of anything larger."""
    for value in results.values():
        if isinstance(value, list):
            print_raw(dict(zip(map(str, itertools.count()), value, strict=False)))
        elif value is not None:
            rows = value.reshape(math.prod(value.shape[:-1]), value.shape[-1] if value.ndim else 1)
            spell = _spelled if value.dtype.kind == "b" else str
            block = max(1, _RAW_BLOCK // max(rows.shape[1], 1))
            for start in range(0, len(rows), block):
                print("\n".join(" ".join(map(spell, row)) for row in json_value(rows[start : start + block])))
    sys.stdout.flush()


def print_text(steps: Iterable[Results], name: str) -> None:
    """One text is printed as it grows. Several are printed at the end, each on its line."""
    lines: dict[int, str] = {}
    for results in steps:
        for row, piece in enumerate(results[name]):
            if row == 0:
                sys.stdout.write(printable(piece))
                sys.stdout.flush()
            else:
                lines[row] = lines.get(row, "") + piece
    print(*("", *map(printable, lines.values())), sep="\n")
