"""Finds the op or block that a call names, and pairs the call's arguments with its parameters."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from tfl.engine.graph.scopes import (
    Place,
    Word,
    shipped_blocks,
)
from tfl.engine.ops.registry import ALIASES, REQUIRED, Op, find_op, public_ops
from tfl.graphio.diagnostics import Location, TflError, counted, did_you_mean, listed
from tfl.graphio.syntax.definitions import RETURN, Block, Definition
from tfl.graphio.syntax.document import Document
from tfl.graphio.syntax.expressions import Call, Expression, ListOf, Name

EVERY_CALL = ("device", "after", "collections")


class Callee(NamedTuple):
    block: Block
    document: Document


def find_callee(function: str, location: Location, place: Place) -> Op | Callee:
    passed = place.frame.parameters.get(function)
    if isinstance(passed, Word) and (target := lookup(passed.name.text, passed.place.frame.document)):
        return target
    if target := lookup(function, place.frame.document):
        return target
    if isinstance(passed, Word):
        return find_callee(passed.name.text, passed.name.location, passed.place)
    documents = [*place.frame.document.with_includes(), shipped_blocks()]
    known = [*(op.name for op in public_ops()), *ALIASES, *(name for document in documents for name in document.blocks)]
    bare = function.rpartition(".")[2]
    help = did_you_mean(f"reduce_{bare}" if find_op(f"reduce_{bare}") else bare, known) or "`tfl ops` lists them all"
    raise TflError(
        f"there is no op or block called {function}", location._replace(width=len(function)), help, "unknown-op"
    )


def lookup(function: str, document: Document) -> Op | Callee | None:
    for visible in document.with_includes():
        if function in visible.blocks:
            return Callee(visible.blocks[function], visible)
    if op := find_op(function):
        return op
    return Callee(shipped_blocks().blocks[function], shipped_blocks()) if function in shipped_blocks().blocks else None


def block_named(word: str, location: Location, place: Place, arity: int) -> Callee:
    """The block that a control op names. An op serves as a block of `arity` parameters."""
    target = find_callee(word, location, place)
    if isinstance(target, Callee):
        return target
    names = [f"x{i}" for i in range(arity)]
    call = Call(target.name, [Name(name, location) for name in names], {}, location)
    return Callee(
        Block(word, dict.fromkeys(names), [Definition((RETURN,), call, location)], location), place.frame.document
    )


def match_arguments(
    call: Call, keywords: Mapping[str, Any], args: Sequence[Any], names: Sequence[str], usage: str
) -> dict[str, Any]:
    """Pairs arguments with the parameters `names`."""
    if len(args) > len(names):
        message = f"{call.function} takes at most {counted(len(names), 'argument')}, not {len(args)}"
        raise TflError(message, call.location, f"it is called as {usage}", "argument")
    matched = dict(zip(names, args, strict=False))
    for twice in matched.keys() & keywords.keys():
        raise TflError(
            f"{call.function} was given {twice} twice", call.location, f"it is called as {usage}", "argument"
        )
    return {**matched, **keywords}


def check_names(call: Call, given: Mapping[str, Any], known: Collection[str], required: list[str], usage: str) -> None:
    for key in given:
        if key not in known:
            help = did_you_mean(key, [*known, *EVERY_CALL]) or f"it is called as {usage}"
            raise TflError(f"{call.function} has no parameter called {key}", call.location, help, "argument")
    if missing := [key for key in required if key not in given]:
        raise TflError(
            f"{call.function} needs {listed(missing)}", call.location, f"it is called as {usage}", "argument"
        )


def op_arguments(
    op: Op, call: Call, keywords: Mapping[str, Expression], open_ended: bool = False
) -> dict[str, Expression]:
    names = [parameter.name for parameter in op.positional]
    if not keywords and len(call.args) == len(names) and not op.rest:
        return dict(zip(names, call.args, strict=True))
    given = match_arguments(call, keywords, call.args[: len(names)] if op.rest else call.args, names, op.usage)
    required = [parameter.name for parameter in op.named.values() if parameter.default is REQUIRED]
    check_names(call, given, given if open_ended or op.settings else op.named, required, op.usage)
    return given | ({op.rest.name: ListOf(call.args[len(names) :], call.location)} if op.rest else {})
