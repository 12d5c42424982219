"""Expands a call: of an op, of a block, or of a control op over blocks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tfl.engine.graph.callees import (
    EVERY_CALL,
    Callee,
    block_named,
    check_names,
    find_callee,
    match_arguments,
    op_arguments,
)
from tfl.engine.graph.definition_order import Evaluation, Lull
from tfl.engine.graph.device_names import parse_device
from tfl.engine.graph.evaluator import Evaluator
from tfl.engine.graph.expansion_limits import alike_calls, least_size
from tfl.engine.graph.nodes import Body, CallSite, Ref, Value, refs_in
from tfl.engine.graph.scopes import (
    FAILED,
    Frame,
    Naming,
    Owner,
    Place,
    has_failed,
)
from tfl.engine.ops.registry import OPS, Op
from tfl.engine.program.ir import Tensor
from tfl.engine.program.static_values import constant_value
from tfl.graphio.diagnostics import Location, TflError
from tfl.graphio.limits import MAX_NESTING
from tfl.graphio.syntax.definitions import RETURN
from tfl.graphio.syntax.expressions import NAMED_NUMBERS, Call, Expression, Literal, Name

AS_PASSED = "passed"  # A way to read a bare word: not yet, since it is an argument of a block.
_BLOCK_CALL = ("scope", "reuse")
_CONTROL = ("repeat", "scan", "while_loop", "cond")


def expand_call(ex: Evaluator, call: Call, place: Place, name: str | None) -> Evaluation[Value]:
    target = OPS[call.function] if call.operator else find_callee(call.function, call.location, place)
    keywords, tags = dict(call.keywords), []
    if keywords:
        own = target.block.parameters if isinstance(target, Callee) else ()
        options = {key: keywords.pop(key) for key in EVERY_CALL if key in keywords and key not in own}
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
        if tags:
            ex.pending_tags.subtract(tags)
    for ref in refs_in(value) if tags else ():
        ref.node.collections += tuple(tags)
        if "updates" in tags and ref.node.body:
            ref.node.body.updates.append(ref.node)
    return value


def _words(ex: Evaluator, expression: Expression | None, place: Place, what: str) -> Evaluation[list[str]]:
    value = None if expression is None else (yield from ex.evaluate(expression, place, None, "str"))
    words = [] if value is None or has_failed(value) else value if isinstance(value, list) else [value]
    if expression and not all(isinstance(word, str) for word in words):
        raise TflError(f"{what} takes a word", expression.location, code="argument")
    return words


def _carrying(ex: Evaluator, options: Mapping[str, Expression], place: Place) -> Evaluation[Place]:
    """`place`, with the call's `after` and `device`, which hold for everything inside it."""
    if "after" in options:
        value = yield from ex.evaluate(options["after"], place)
        items = value if isinstance(value, list) else [value]
        if not has_failed(value) and not all(item is None or item == [] or any(refs_in(item)) for item in items):
            raise TflError("after takes a list of nodes", options["after"].location, code="argument")
        place = place._replace(after=(*place.after, *refs_in(value)))
    for device in (yield from _words(ex, options.get("device"), place, "device")):
        try:
            parse_device(device or "numpy")
        except TflError as error:
            raise error.at(options["device"].location) from None
        place = place._replace(device=device.lower())
    return place


def _op_call(
    ex: Evaluator, op: Op, call: Call, keywords: Mapping[str, Expression], place: Place, name: str | None
) -> Evaluation[Value]:
    builder, inner, naming = ex.builder, place, None
    if op.name == "variable":  # Its initial value is named under it, so that calls which share it draw alike.
        naming = place.owner.path if name else builder.automatic_name(place, "variable")
        inner = place._replace(owner=Owner(Naming(naming.shared, naming.shared), place.owner.next_order()), after=())
    args = {}
    for key, expression in op_arguments(op, call, keywords).items():
        comparing = op.name in ("equal", "not_equal") and any(_is_text(arg) for arg in call.args)
        args[key] = yield from ex.evaluate(expression, inner, None, "Word" if comparing else op.parameter(key).kind)
    if naming:
        return builder.add_variable(args, call.location, place, naming)
    match op.name, list(args.values()):
        case "equal" | "not_equal", [a, b] if (a is None or b is None) and not has_failed([a, b]):
            return (a is b) == (op.name == "equal")
        case "negative", [float() as number] if call.operator and getattr(call.args[0], "text", "") in NAMED_NUMBERS:
            return -number  # `-inf` is a literal as `-1` is, so that a list with it is one tensor.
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
            for size in shape if isinstance(shape, list) else [shape]:
                if isinstance(size, str) and value is not FAILED:
                    ex.graph.dimensions.setdefault(size, value.node)
            return value
    return builder.add(op.name, args, call.location, place, name)


def _is_text(expression: Expression) -> bool:
    return isinstance(expression, Literal) and isinstance(expression.value, str)


def _is_fixed(key: Value) -> bool:
    return (
        isinstance(key, slice) or type(key) is int or (isinstance(key, Ref) and getattr(key.checked, "known", 2) == 0)
    )


def _item(ex: Evaluator, items: list[Value], key: Value, location: Location) -> Value:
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
    ex: Evaluator, call: Call, options: Mapping[str, Expression], place: Place, outermost: bool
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
    ex: Evaluator, callee: Callee, call: Call, keywords: dict[str, Expression], place: Place, name: str | None
) -> Evaluation[Value]:
    outermost = _claim_scope(place)
    options = {key: keywords.pop(key) for key in _BLOCK_CALL if key in keywords and key not in callee.block.parameters}
    args = yield from ex.evaluate_all(call.args, place, AS_PASSED)
    named = yield from ex.evaluate_all(list(keywords.values()), place, AS_PASSED)
    scope = yield from _scope(ex, call, options, place, outermost)
    place = place.repeated(place.alike.get(call.function, 1))
    return (yield from _enter(ex, callee, call, args, dict(zip(keywords, named, strict=True)), scope, place, name))


def _enter(
    ex: Evaluator,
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
    ex.builder.expect(least_size(callee, ex.block_sizes), call.location, place)
    ex.builder.take_turn(call.location)
    usage, as_call = f"{block.name}({', '.join(block.parameters)})", Call(block.name, [], {}, call.location)
    parameters = match_arguments(as_call, keywords, args, list(block.parameters), usage)
    required = [key for key, default in block.parameters.items() if default is None]
    check_names(as_call, parameters, block.parameters, required, usage)
    frame = Frame(
        callee.document, scope, parameters, CallSite(block.name, call.location, outer.calls), (*outer.blocks, block)
    )
    alike = alike_calls(definition.expression for definition in block.definitions)
    inside = place._replace(frame=frame, locals={}, alike=alike)
    defaults_place = inside._replace(frame=Frame(callee.document, scope, dict(parameters), frame.calls, frame.blocks))
    for key, default in block.parameters.items():
        if key not in parameters and default is not None:
            parameters[key] = yield from ex.evaluate(default, defaults_place, None, AS_PASSED)
    ex.scheduler.start(ex.define(block.definitions, inside, name))
    value = yield from frame.bindings[RETURN].fiber.result()
    if (returned := ex.graph.names.get(scope.child(RETURN).name)) and scope.name not in ex.builder.reserved:
        ex.graph.names.setdefault(scope.name, returned)
    return value


def _control_call(
    ex: Evaluator, op: Op, call: Call, keywords: dict[str, Expression], place: Place, name: str | None
) -> Evaluation[Value]:
    outermost = _claim_scope(place)
    options = {key: keywords.pop(key) for key in _BLOCK_CALL if key in keywords}
    given = op_arguments(op, call, keywords, open_ended=True)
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
            callees[key] = block_named(str(word), expression.location, place, arity)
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
    check_names(call, extra, accepted, [], op.usage)

    def enter(key: str, values: list[Value], scope: Naming, place: Place, name: str | None = None) -> Evaluation[Value]:
        own = {word: value for word, value in extra.items() if word in callees[key].block.parameters}
        ex.scopes.add(scope.shared)
        return _enter(ex, callees[key], call, values, own, scope, place, name)

    if op.name == "repeat":
        count, value = ex.builder.static(args["n"], "Size", "the count of repeat", given["n"].location), args["x"]
        ex.builder.expect(count * least_size(callees["block"], ex.block_sizes), call.location, place)
        place = place.repeated(count)
        for i in range(count):
            value = yield from enter("block", [value], scope.child(str(i)), place, name if i == count - 1 else None)
            if has_failed(value):
                break
        return value
    for key in callees:
        body = args[key] = Body(op.name != "cond", place.body)
        body.is_dead = bool(place.body and place.body.is_dead) or key == _ruled_out(args.get("predicate"))
        uses = sum(other.block is callees[key].block for other in callees.values())
        inside = place._replace(body=body).repeated(uses)
        if body.is_loop:
            body.parameters = [_stand_in(ex, args["initial"], False, call.location, inside)]
            body.parameters += [_stand_in(ex, args["xs"], True, call.location, inside)] if op.name == "scan" else []
        values = body.parameters if body.is_loop else [args["x"]] * arity if arity else []
        body.result = yield from enter(key, values, scope if key in ("block", "body") else scope.child(key), inside)
    return ex.builder.add(op.name, args, call.location, place, name)


def _ruled_out(predicate: Value) -> str | None:
    """The block of a `cond` that its predicate never chooses."""
    known = predicate.checked if isinstance(predicate, Ref) else predicate
    known = constant_value(known) if isinstance(known, Tensor) else known
    if not isinstance(known, bool | np.ndarray) or np.size(known) != 1:
        return None
    return "if_false" if known else "if_true"


def _stand_in(ex: Evaluator, value: Value, sliced: bool, location: Location, place: Place) -> Value:
    def one(like: Value) -> Value:
        return ex.builder.add("body_input", {"like": like, "sliced": sliced}, location, place._replace(after=()))

    if not isinstance(value, list) or (sliced and not any(refs_in(value))):
        return one(value)
    return [one(item) for item in value]
