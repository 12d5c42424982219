"""Values written as text: on the command line, and in JSON in both directions."""

from __future__ import annotations

import json
import math
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl.graphio.data.tensors.floats import is_float
from tfl.graphio.diagnostics import TflError
from tfl.graphio.limits import MAX_RANK
from tfl.graphio.syntax.expressions import NAMED_NUMBERS, Call, Expression, ListOf, Literal, Name, parse_argument

_NON_FINITE = {"nan": math.nan, "inf": math.inf, "-inf": -math.inf, "infinity": math.inf, "-infinity": -math.inf}


def parse_json(text: str, what: str) -> Any:
    """As json.loads, which would silently keep the last of two equal keys."""

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(entries := dict(pairs)) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise TflError(f"the key {key} is repeated in {what}", help="rename or remove one", code="data")
        return entries

    return json.loads(text, object_pairs_hook=mapping)


def parse_literal(text: str, origin: str) -> Any:
    """A number, boolean, quoted string or nested list, spelled as in JSON or as in an expression."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return _literal(parse_argument(text, origin), origin)


def _literal(expression: Expression, origin: str) -> Any:
    match expression:
        case Literal(value):
            return value
        case ListOf(items):
            return [_literal(item, origin) for item in items]
        case Name(text) if text.lower() in NAMED_NUMBERS | _NON_FINITE:
            return (NAMED_NUMBERS | _NON_FINITE)[text.lower()]
        case Call("negative", [Name() as name]):
            return -_literal(name, origin)
    help = "write a number or a list such as [1, 2], or name a file as @FILE"
    raise TflError(f"{origin} needs a literal value", expression.location, help, "feed")


def array_of(value: Any, what: str, as_text: bool = False) -> NDArray[Any]:
    """Nested lists as an array. Unless `as_text`, the strings "nan", "inf" and "-inf" among numbers are numbers."""
    shape: list[int] = []
    items = [value]
    while items and all(isinstance(item, list) for item in items) and len(shape) < MAX_RANK:
        if len({len(item) for item in items}) > 1:
            raise TflError(f"the rows of {what} are not equally long", code="data")
        shape.append(len(items[0]))
        items = [element for item in items for element in item]
    kinds = set(map(type, items))
    if str in kinds and not as_text and all(item.lower() in _NON_FINITE for item in items if type(item) is str):
        items, kinds = (
            [_NON_FINITE[item.lower()] if type(item) is str else item for item in items],
            kinds - {str} | {float},
        )
    if kinds != {str} and not kinds <= {bool, int, float}:
        at, odd = next((at, item) for at, item in enumerate(items) if type(item) not in (bool, int, float))
        shown = (
            "a list" if type(odd) is list else "a mapping" if type(odd) is dict else json.dumps(odd, default=str)[:40]
        )
        where = f" at {list(map(int, np.unravel_index(at, shape)))}" if shape else ""
        message = f"{what} must hold only numbers or only text, evenly nested, and it holds {shown}{where}"
        raise TflError(message, code="data")
    dtype = "T" if kinds == {str} else "?" if kinds == {bool} else "f8" if float in kinds or not kinds else "i8"
    if dtype == "i8" and not -(2**63) <= min(items) <= max(items) < 2**63:
        dtype = "u8" if min(items) >= 0 and max(items) < 2**64 else "f8"
    try:
        return np.array(items, dtype).reshape(shape)
    except OverflowError:
        raise TflError(f"{what} holds an integer too large for any type", code="data") from None
    except UnicodeError:
        raise TflError(f"{what} holds text that is not valid Unicode", help="write it as UTF-8", code="data") from None


def json_value(value: Any) -> Any:
    """A result as JSON can hold it: floats with the digits that they have, and "nan", "inf" and "-inf" as strings."""
    if isinstance(value, dict):
        return {key: json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_value(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if not isinstance(value, np.ndarray | np.generic):
        return value
    array = np.asarray(value)
    if not is_float(array.dtype):
        return array.tolist()
    if array.dtype.itemsize < 8:
        array = array.astype(np.float32).astype(str).astype(np.float64)
    return array.tolist() if np.isfinite(array).all() else json_value(array.tolist())


def to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(json_value(value), indent=indent)
