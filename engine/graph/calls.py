"""Expands a call: of an op, of a block, or of a control op over blocks."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tfl.engine.graph.nodes import Body, CallSite, Ref, Value, refs_in
from tfl.engine.graph.scheduler import Evaluation, Lull
from tfl.engine.graph.scopes import (
    FAILED,
    Frame,
    Naming,
    Owner,
    Place,
    Word,
    has_failed,
    shipped_blocks,
    visible_documents,
)
from tfl.engine.ops.registry import ALIASES, OPS, REQUIRED, Op, find_op, public_ops
from tfl.graphio.definitions import RETURN, Block, Definition
from tfl.graphio.diagnostics import Location, TflError, counted, did_you_mean, listed
from tfl.graphio.document import Document
from tfl.graphio.expressions import Call, Expression, ListOf, Literal, Name
from tfl.graphio.limits import MAX_NESTING

if TYPE_CHECKING:
    from tfl.engine.graph.expansion import Expander

AS_PASSED = "passed"  # A way to read a bare word: not yet, since it is an argument of a block.
_EVERY_CALL = ("device", "after", "collections")
_BLOCK_CALL = ("scope", "reuse")
_CONTROL = ("repeat", "scan", "while_loop", "cond")
_DEVICE = re.compile(r"(worker:\d+/?)?([a-z_]\w*(:\d+)?)?")


class Callee(NamedTuple):
    block: Block
    document: Document


def expand_call(ex: Expander, call: Call, place: Place, name: str | None) -> Evaluation[Value]:
    target = OPS[call.function] if call.operator else _find(call.function, call.location, place)
    keywords, tags = dict(call.keywords), []
    if keywords:
        own = target.block.parameters if isinstance(target, Callee) else ()
        options = {key: keywords.pop(key) for key in _EVERY_CALL if key in keywords and key not in own}
        tags = [tag.lower() for tag in (yield from _words(ex, options.get("collections"), place, "collections"))]
        ex.pending_tags.update(tags)
        place = yield from _carrying(ex, options, place)
    try:
        if isinstance(target, Callee):
            value = yield from _block_call(ex, target, call, keywords, place, name)
        elif target.name in _CONTROL:
            value = yield from _control_call(ex, target, call, keywords, place, name)
        else:
            value = yield from _op_call(ex, target, call, keywords, place, name)
    finally:
        ex.pending_tags.subtract(tags)
    for ref in refs_in(value) if tags else ():
        ref.node.collections += tuple(tags)
        if "updates" in tags and ref.node.body:
            ref.node.body.updates.append(ref.node)
    return value


def _find(function: str, location: Location, place: Place) -> Op | Callee:
    passed = place.frame.parameters.get(function)
    if isinstance(passed, Word) and (target := _lookup(passed.name.text, passed.place.frame.document)):
        return target
    if target := _lookup(function, place.frame.document):
        return target
    if isinstance(passed, Word):
        return _find(passed.name.text, passed.name.location, passed.place)
    documents = [*visible_documents(place.frame.document), shipped_blocks()]
    known = [*(op.name for op in public_ops()), *ALIASES, *(name for document in documents for name in document.blocks)]
    bare = function.rpartition(".")[2]
    help = did_you_mean(f"reduce_{bare}" if find_op(f"reduce_{bare}") else bare, known) or "`tfl ops` lists them all"
    raise TflError(
        f"there is no op or block called {function}", location._replace(width=len(function)), help, "unknown-op"
    )


def _lookup(function: str, document: Document) -> Op | Callee | None:
    for visible in visible_documents(document):
        if function in visible.blocks:
            return Callee(visible.blocks[function], visible)
    if op := find_op(function):
        return op
    return Callee(shipped_blocks().blocks[function], shipped_blocks()) if function in shipped_blocks().blocks else None


def _words(ex: Expander, expression: Expression | None, place: Place, what: str) -> Evaluation[list[str]]:
    value = None if expression is None else (yield from ex.evaluate(expression, place, None, "str"))
    words = [] if value is None or has_failed(value) else value if isinstance(value, list) else [value]
    if expression and not all(isinstance(word, str) for word in words):
        raise TflError(f"{what} takes a word", expression.location, code="argument")
    return words


def _carrying(ex: Expander, options: Mapping[str, Expression], place: Place) -> Evaluation[Place]:
    """`place`, with the call's `after` and `device`, which hold for everything inside it."""
    if "after" in options:
        value = yield from ex.evaluate(options["after"], place)
        items = value if isinstance(value, list) else [value]
        if not has_failed(value) and not all(item is None or item == [] or any(refs_in(item)) for item in items):
            raise TflError("after takes a list of nodes", options["after"].location, code="argument")
        place = place._replace(after=(*place.after, *refs_in(value)))
    for device in (yield from _words(ex, options.get("device"), place, "device")):
        if not _DEVICE.fullmatch(device.lower()):
            raise TflError(
                f"{device} is not a device's name", options["device"].location, "write numpy or 'opencl:0'", "device"
            )
        place = place._replace(device=device.lower())
    return place


def _match(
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


def _check_names(call: Call, given: Mapping[str, Any], known: Collection[str], required: list[str], usage: str) -> None:
    for key in given:
        if key not in known:
            help = did_you_mean(key, [*known, *_EVERY_CALL]) or f"it is called as {usage}"
            raise TflError(f"{call.function} has no parameter called {key}", call.location, help, "argument")
    if missing := [key for key in required if key not in given]:
        raise TflError(
            f"{call.function} needs {listed(missing)}", call.location, f"it is called as {usage}", "argument"
        )


def _op_arguments(
    op: Op, call: Call, keywords: Mapping[str, Expression], open_ended: bool = False
) -> dict[str, Expression]:
    names = [parameter.name for parameter in op.positional]
    if not keywords and len(call.args) == len(names) and not op.rest:
        return dict(zip(names, call.args, strict=True))
    given = _match(call, keywords, call.args[: len(names)] if op.rest else call.args, names, op.usage)
    required = [parameter.name for parameter in op.named.values() if parameter.default is REQUIRED]
    _check_names(call, given, given if open_ended or op.settings else op.named, required, op.usage)
    return given | ({op.rest.name: ListOf(call.args[len(names) :], call.location)} if op.rest else {})


def _op_call(
    ex: Expander, op: Op, call: Call, keywords: Mapping[str, Expression], place: Place, name: str | None
) -> Evaluation[Value]:
    builder, inner, naming = ex.builder, place, None
    if op.name == "variable":  # Its initial value is named under it, so that calls which share it draw alike.
        naming = place.owner.path if name else builder.automatic_name(place, "variable")
        inner = place._replace(owner=Owner(Naming(naming.shared, naming.shared), place.owner.next_order()), after=())
    args = {}
    for key, expression in _op_arguments(op, call, keywords).items():
        comparing = op.name in ("equal", "not_equal") and any(_is_text(arg) for arg in call.args)
        args[key] = yield from ex.evaluate(expression, inner, None, "Word" if comparing else op.parameter(key).kind)
    if naming:
        return builder.add_variable(args, call.location, place, naming)
    match op.name, list(args.values()):
        case "equal" | "not_equal", [a, b] if (a is None or b is None) and not has_failed([a, b]):
            return (a is b) == (op.name == "equal")
        case "index", [list() as items, [key]] if any(refs_in(items)) and _is_fixed(key):
            return _item(ex, items, key, call.location)
        case "collection", [str() as tag]:
            yield Lull(lambda: 2 if ex.pending_tags[tag.lower()] else 1)
            members = ex.graph.collection(tag.lower())
            ex.used.update(node.name for node in members)
            return [Ref(node) for node in members if node.body is None]
        case "collection", [other] if other is not FAILED:
            raise TflError("collection takes a word", call.location, code="argument")
        case "placeholder", _:
            value = builder.add(op.name, args, call.location, place, name)
            shape = args.get("shape")
            for size in shape if isinstance(shape, list) and value is not FAILED else ():
                if isinstance(size, str):
                    ex.graph.dimensions.setdefault(size, value.node)
            return value
    return builder.add(op.name, args, call.location, place, name)


def _is_text(expression: Expression) -> bool:
    return isinstance(expression, Literal) and isinstance(expression.value, str)


def _is_fixed(key: Value) -> bool:
    return (
        isinstance(key, slice) or type(key) is int or (isinstance(key, Ref) and getattr(key.checked, "known", 2) == 0)
    )


def _item(ex: Expander, items: list[Value], key: Value, location: Location) -> Value:
    def number(value: Value) -> Any:
        return None if value is None else ex.builder.static(value, "int", "an index into a list", location)

    if has_failed(key):
        return FAILED
    try:
        return items[slice(*map(number, (key.start, key.stop, key.step))) if isinstance(key, slice) else number(key)]
    except (IndexError, ValueError):
        raise TflError(f"this index does not fit a list of {len(items)}", location, code="argument") from None


def _claim_scope(place: Place) -> bool:
    """The first block call that an expression enters takes the node's name as its scope."""
    claimed, place.owner.scope_taken = not place.owner.scope_taken, True
    return claimed


def _scope(
    ex: Expander, call: Call, options: Mapping[str, Expression], place: Place, outermost: bool
) -> Evaluation[Naming]:
    scope = place.owner.path if outermost else place.owner.path.child(place.owner.next(call.function))
    for word in (yield from _words(ex, options.get("scope"), place, "scope")):
        scope = scope._replace(shared=word[1:] if word.startswith("/") else place.frame.scope.child(word).shared)
    reuse = (yield from ex.evaluate(options["reuse"], place)) if "reuse" in options else False
    if reuse is not FAILED and ex.builder.static(reuse, "bool", "reuse", call.location):
        ex.reused_scopes.append((scope.shared, call.location, place))
    else:
        ex.scopes.add(scope.shared)
    return scope


def _block_call(
    ex: Expander, callee: Callee, call: Call, keywords: dict[str, Expression], place: Place, name: str | None
) -> Evaluation[Value]:
    outermost = _claim_scope(place)
    options = {key: keywords.pop(key) for key in _BLOCK_CALL if key in keywords and key not in callee.block.parameters}
    args = yield from ex.evaluate_all(call.args, place, AS_PASSED)
    named = yield from ex.evaluate_all(list(keywords.values()), place, AS_PASSED)
    scope = yield from _scope(ex, call, options, place, outermost)
    return (yield from _enter(ex, callee, call, args, dict(zip(keywords, named, strict=True)), scope, place, name))


def _enter(
    ex: Expander,
    callee: Callee,
    call: Call,
    args: list[Value],
    keywords: dict[str, Value],
    scope: Naming,
    place: Place,
    name: str | None,
) -> Evaluation[Value]:
    """Expands one call of a block."""
    block, outer = callee.block, place.frame
    if any(block is active for active in outer.blocks):
        chain = " -> ".join(active.name for active in (*outer.blocks, block))
        raise TflError(
            f"the block {block.name} calls itself: {chain}", call.location, "use repeat or while_loop", "cycle"
        )
    if len(outer.blocks) >= MAX_NESTING:
        raise TflError(f"blocks are nested deeper than the limit of {MAX_NESTING}", call.location, code="limit")
    ex.builder.expect(_least_size(ex, callee), call.location)
    usage, as_call = f"{block.name}({', '.join(block.parameters)})", Call(block.name, [], {}, call.location)
    parameters = _match(as_call, keywords, args, list(block.parameters), usage)
    required = [key for key, default in block.parameters.items() if default is None]
    _check_names(as_call, parameters, block.parameters, required, usage)
    frame = Frame(
        callee.document, scope, parameters, CallSite(block.name, call.location, outer.calls), (*outer.blocks, block)
    )
    inside = place._replace(frame=frame, locals={})
    defaults_place = inside._replace(frame=Frame(callee.document, scope, dict(parameters), frame.calls, frame.blocks))
    for key, default in block.parameters.items():
        if key not in parameters and default is not None:
            parameters[key] = yield from ex.evaluate(default, defaults_place, None, AS_PASSED)
    ex.scheduler.start(ex.define(block.definitions, inside, name))
    value = yield from frame.bindings[RETURN].task.result()
    if (returned := ex.graph.names.get(scope.child(RETURN).name)) and scope.name not in ex.builder.reserved:
        ex.graph.names.setdefault(scope.name, returned)
    return value


def _least_size(ex: Expander, callee: Callee) -> int:
    """How many nodes a call makes at the least, found without making them."""
    key = id(callee.block)
    if key not in ex.block_sizes:
        ex.block_sizes[key] = 0
        size = 0
        for call in _certain_calls([definition.expression for definition in callee.block.definitions]):
            match call:
                case Call("repeat", [Name(function), Literal(int() as times), *_]):
                    target = _lookup(function, callee.document)
                case _:
                    target, times = None if call.operator else _lookup(call.function, callee.document), 1
            size += times * _least_size(ex, target) if isinstance(target, Callee) else 1
        ex.block_sizes[key] = max(size, 1)
    return ex.block_sizes[key]


def _certain_calls(expressions: Sequence[Expression | None]) -> Iterator[Call]:
    pending = list(expressions)
    while pending:
        match pending.pop():
            case Call() as call:
                pending += [*call.args, *call.keywords.values()]
                yield call
            case ListOf(items):
                pending += items


def _callee(word: str, location: Location, place: Place, arity: int) -> Callee:
    """The block that a control op names. An op serves as a block of `arity` parameters."""
    target = _find(word, location, place)
    if isinstance(target, Callee):
        return target
    names = [f"x{i}" for i in range(arity)]
    call = Call(target.name, [Name(name, location) for name in names], {}, location)
    return Callee(
        Block(word, dict.fromkeys(names), [Definition((RETURN,), call, location)], location), place.frame.document
    )


def _control_call(
    ex: Expander, op: Op, call: Call, keywords: dict[str, Expression], place: Place, name: str | None
) -> Evaluation[Value]:
    outermost = _claim_scope(place)
    options = {key: keywords.pop(key) for key in _BLOCK_CALL if key in keywords}
    given = _op_arguments(op, call, keywords, open_ended=True)
    arity = 2 if op.name == "scan" else int(op.name != "cond" or "x" in given)
    args: dict[str, Value] = {}
    extra: dict[str, Value] = {}
    callees: dict[str, Callee] = {}
    for key, expression in given.items():
        if key not in op.named:
            extra[key] = yield from ex.evaluate(expression, place, None, AS_PASSED)
        elif op.named[key].kind != "Body":
            args[key] = yield from ex.evaluate(expression, place)
        elif isinstance(expression, Name | Literal) and (
            word := expression.text if isinstance(expression, Name) else expression.value
        ):
            callees[key] = _callee(str(word), expression.location, place, arity)
        else:
            raise TflError(
                f"{op.name} needs the name of a block for {key}",
                expression.location,
                "leave out the brackets",
                "argument",
            )
    scope = yield from _scope(ex, call, options, place, outermost)
    if has_failed(list(args.values())):
        return FAILED
    accepted = [key for callee in callees.values() for key in callee.block.parameters]
    _check_names(call, extra, accepted, [], op.usage)

    def enter(key: str, values: list[Value], scope: Naming, place: Place, name: str | None = None) -> Evaluation[Value]:
        own = {word: value for word, value in extra.items() if word in callees[key].block.parameters}
        ex.scopes.add(scope.shared)
        return _enter(ex, callees[key], call, values, own, scope, place, name)

    if op.name == "repeat":
        count, value = ex.builder.static(args["n"], "Size", "the count of repeat", given["n"].location), args["x"]
        ex.builder.expect(count * _least_size(ex, callees["block"]), call.location)
        for i in range(count):
            value = yield from enter("block", [value], scope.child(str(i)), place, name if i == count - 1 else None)
            if has_failed(value):
                break
        return value
    for key in callees:
        body = args[key] = Body(op.name != "cond", place.body)
        inside = place._replace(body=body)
        if body.is_loop:
            body.parameters = [_stand_in(ex, args["initial"], False, call.location, inside)]
            body.parameters += [_stand_in(ex, args["xs"], True, call.location, inside)] if op.name == "scan" else []
        values = body.parameters if body.is_loop else [args["x"]] * arity if arity else []
        body.result = yield from enter(key, values, scope if key in ("block", "body") else scope.child(key), inside)
    return ex.builder.add(op.name, args, call.location, place, name)


def _stand_in(ex: Expander, value: Value, sliced: bool, location: Location, place: Place) -> Value:
    def one(like: Value) -> Value:
        return ex.builder.add("body_input", {"like": like, "sliced": sliced}, location, place._replace(after=()))

    if not isinstance(value, list) or (sliced and not any(refs_in(value))):
        return one(value)
    return [one(item) for item in value]
