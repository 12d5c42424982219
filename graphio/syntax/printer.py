"""Writes graph files: expressions back to text, and data to YAML or JSON."""

from __future__ import annotations

import ast
import json
import keyword
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tfl.graphio.syntax import tree
from tfl.graphio.syntax.data_source import Source, split_key
from tfl.graphio.syntax.expressions import (
    KEYWORD_VALUES,
    OPERATORS,
    Call,
    Expression,
    ListOf,
    Literal,
    Name,
    Slice,
    Text,
)
from tfl.graphio.syntax.train_section import TrainSection
from tfl.graphio.syntax.yaml_reader import is_plain_text

_OPERATOR_OF = {name: operator for operator, name in OPERATORS.items()}
_PLAIN_TEXT = re.compile(r"(?![-?] )[\w(~/.-](?:[^\x00-\x1f\x7f-\xa0:#\u2028\u2029\ufeff]|:(?=\S)|(?<! )#)*(?<! )")
_PLAIN_IN_FLOW = re.compile(r"[\w./*-]+")
_LONGEST_FLOW = 110


def _syntax(expression: Expression) -> ast.expr:
    """Python's syntax tree, whose printer knows where brackets are needed."""
    match expression:
        case Name(text):
            is_plain = all(part.isidentifier() and not keyword.iskeyword(part) for part in text.split("."))
            return ast.Name(text if is_plain and text not in KEYWORD_VALUES else f"node({text!r})")
        case Literal(value):
            return _literal_syntax(value)
        case ListOf(items):
            return ast.List([_syntax(item) for item in items])
        case Slice(bounds):
            return ast.Slice(*(None if isinstance(b, Literal) and b.value is None else _syntax(b) for b in bounds))
        case Call("index", [whole, *keys], keywords) if not keywords:
            picked = [
                ast.Name("None") if isinstance(key, Literal) and key.value is None else _syntax(key) for key in keys
            ]
            return ast.Subscript(_syntax(whole), picked[0] if len(picked) == 1 else ast.Tuple(picked))
        case Call("literal" | "list" as function, [value], keywords) if not keywords or function == "list":
            return _syntax(value)
        case Call("index" | "literal" as function, args, keywords):  # These have no name to hang keywords on.
            plain = Call(function, args, {}, expression.location)
            return _syntax(Call("identity", [plain], keywords, expression.location))
        case Call(function, args, keywords) if function in _OPERATOR_OF and not keywords:
            operator: Any = _OPERATOR_OF[function]()
            operands = [_syntax(arg) for arg in args]
            if isinstance(operator, ast.cmpop):
                return ast.Compare(operands[0], [operator], operands[1:])
            return (
                ast.UnaryOp(operator, *operands)
                if isinstance(operator, ast.unaryop)
                else ast.BinOp(operands[0], operator, operands[1])
            )
        case Call(function, args, keywords):
            return ast.Call(
                ast.Name(function),
                [_syntax(arg) for arg in args],
                [ast.keyword(k, _syntax(v)) for k, v in keywords.items()],
            )
    raise AssertionError(f"a graph holds no {type(expression).__name__}")


def _literal_syntax(value: Any) -> ast.expr:
    if isinstance(value, list):
        return ast.List([_literal_syntax(item) for item in value])
    if isinstance(value, str) or value is ...:
        return ast.Constant(value)
    if value is None or isinstance(value, bool):
        return ast.Name(json.dumps(value))
    magnitude = ast.Name(repr(abs(value)))
    return ast.UnaryOp(ast.USub(), magnitude) if repr(value).startswith("-") else magnitude


def _numbers(expression: Expression) -> Any:
    """The value of an expression that is only finite numbers and booleans, or else None."""
    if isinstance(expression, Call) and expression.function == "literal" and not expression.keywords:
        return _numbers(expression.args[0])
    if isinstance(expression, ListOf):
        items = [_numbers(item) for item in expression.items]
        return None if any(item is None for item in items) else items
    value = expression.value if isinstance(expression, Literal) else None
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def expression_data(expression: Expression, refer_by_name: bool = False) -> Any:
    """A node as a constant or a string. With `refer_by_name`, a list of names is a list of strings."""
    if refer_by_name and isinstance(expression, ListOf):
        return [expression_data(item, True) for item in expression.items]
    numbers = _numbers(expression)
    return ast.unparse(_syntax(expression)) if numbers is None else numbers


def long_form_data(expression: Expression) -> Any:
    if not isinstance(expression, Call):
        return {"op": "identity", "inputs": [_argument(expression)]}
    keywords = {
        key: _argument(value, expression.function == "constant" and key == "value")
        for key, value in expression.keywords.items()
    }
    return {
        "op": expression.function,
        **({"inputs": [_argument(arg) for arg in expression.args]} if expression.args else {}),
        **keywords,
    }


def _argument(expression: Expression, is_data: bool = False) -> Any:
    match expression:
        case Name(text) | Text(text):
            return text
        case ListOf(items):
            return [_argument(item, is_data) for item in items]
        case Slice(bounds):
            return {"slice": [_argument(bound) for bound in bounds]}
        case Literal(str() as value) if not is_data:
            return {"text": value}
        case Literal(value):
            return (
                "..."
                if value is ...
                else str(value)
                if isinstance(value, float) and not math.isfinite(value)
                else value
            )
    raise AssertionError("the long form holds one op")


def moved_path(name: str, old: Path, new: Path) -> str:
    """A path as seen from another folder. One that leads nowhere is left for `--data-dir` to find."""
    if os.path.isabs(name) or not os.path.exists(old / name):
        return name
    return Path(os.path.relpath(os.path.realpath(old / name), os.path.realpath(new))).as_posix()


def with_paths_moved(source: Mapping[str, Any], moved: Callable[[str], str]) -> dict[str, Any]:
    return {
        key: moved(str(value)) if key in ("file", "folder", "tokenizer", "preprocessor") else value
        for key, value in source.items()
    }


def inputs_data(inputs: Mapping[str, Source], old: Path, new: Path) -> dict[str, Any]:
    return {
        name: with_paths_moved(source.settings(), lambda path: moved_path(path, old, new))
        for name, source in inputs.items()
    }


def _source_data(source: Source, old: Path, new: Path) -> Any:
    given = with_paths_moved(source.given(), lambda name: moved_path(name, old, new))
    return (
        ":".join(given.values())
        if given and given.keys() <= {"file", "key"} and split_key(":".join(given.values()))[1] == source.key
        else given
    )


def train_data(
    train: TrainSection, settings: Sequence[Mapping[str, Expression]], old: Path, new: Path
) -> dict[str, Any]:
    phases = [
        {
            "loss": phase.loss.name,
            **({"variables": [pattern.name for pattern in phase.variables]} if phase.variables else {}),
            "optimizer": {"name": phase.optimizer.name, **{key: expression_data(v) for key, v in values.items()}}
            if values
            else phase.optimizer.name,
        }
        for phase, values in zip(train.phases, settings, strict=True)
    ]
    data = {
        **(phases[0] if len(phases) == 1 else {"phases": phases}),
        **{key: [reference.name for reference in getattr(train, key)] for key in ("metrics", "freeze", "summaries")},
        "data": {name: _source_data(source, old, new) for name, source in train.data.items()},
        "validation": {name: _source_data(source, old, new) for name, source in train.validation.items()}
        or train.held_out_share,
        **{key: getattr(train, key) for key in ("batch_size", "epochs", "steps", "precision")},
        **{key: getattr(train, key) for key in ("group_by_length", "drop_remainder")},
        "early_stopping": train.early_stopping
        and {key: value for key, value in vars(train.early_stopping).items() if value and key != "location"},
    }
    return {key: value for key, value in data.items() if value} | ({} if train.shuffle else {"shuffle": False})


def plain_data(node: tree.Tree) -> Any:
    """What a tree says, with anchors and merges expanded."""
    if isinstance(node, tree.Mapping):
        return {key: plain_data(value) for key, value in node.entries.items()}
    if isinstance(node, tree.Sequence):
        return [plain_data(item) for item in node.items]
    return str(node.value) if isinstance(node.value, float) and not math.isfinite(node.value) else node.value


def json_text(data: Mapping[str, Any]) -> str:
    """One node a line, so that a change to a graph is a small diff."""

    def spread(value: Any, levels: int, indent: str = "") -> str:
        if not isinstance(value, dict) or not value or levels == 0:
            return json.dumps(value, ensure_ascii=False)
        depth = {"blocks": 2, "nodes": 1, "train": 1} if not indent else {}
        lines = [
            f"{indent}  {json.dumps(key, ensure_ascii=False)}: "
            f"{spread(item, depth.get(key, levels - 1), indent + '  ')}"
            for key, item in value.items()
        ]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"

    return spread(data, 1) + "\n"


def _scalar(value: Any, in_flow: bool) -> str:
    if isinstance(value, str):
        is_plain = (_PLAIN_IN_FLOW if in_flow else _PLAIN_TEXT).fullmatch(value) and value[0] != "*"
        looks_typed = value.lower() in _YAML_1_1_WORDS or not is_plain_text(value)
        return value if is_plain and not looks_typed else json.dumps(value, ensure_ascii=not value.isprintable())
    # With a dot, so that a YAML 1.1 reader sees a number too.
    return re.sub(r"^(-?\d+)e", r"\1.0e", repr(value)) if isinstance(value, float) else json.dumps(value)


_YAML_1_1_WORDS = ("on", "off", "yes", "no", "<<")


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_scalar(key, True)}: {_flow(item)}" for key, item in value.items()) + "}"
    return "[" + ", ".join(map(_flow, value)) + "]" if isinstance(value, list) else _scalar(value, True)


def yaml_text(data: Mapping[str, Any], indent: str = "", in_blocks: bool = False) -> str:
    """By hand, since PyYAML's emitter follows YAML 1.1 and would leave `1e-3` as text."""
    lines = []
    for key, value in data.items():
        start = f"{indent}{_scalar(key, False)}:"
        if (
            isinstance(value, dict)
            and value
            and (not indent or in_blocks or (len(_flow(value)) > _LONGEST_FLOW and "op" not in value))
        ):
            lines.append(f"{start}\n{yaml_text(value, indent + '  ', not indent and key == 'blocks')}")
        elif key == "phases" and isinstance(value, list) and value:
            lines.append(f"{start}\n" + "".join(f"{indent}  - {_flow(item)}\n" for item in value))
        else:
            lines.append(f"{start} {_flow(value) if isinstance(value, dict | list) else _scalar(value, False)}\n")
    return "".join(lines)


def graph_text(data: Mapping[str, Any], as_json: bool) -> str:
    return json_text(data) if as_json else yaml_text(data)
