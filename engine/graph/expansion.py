"""Evaluates expressions into nodes: names, lists, conditionals, comprehensions and definitions."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from tfl.engine.graph.builder import GraphBuilder
from tfl.engine.graph.calls import AS_PASSED, expand_call
from tfl.engine.graph.definition_order import Evaluation, Fiber, Lull, Scheduler
from tfl.engine.graph.expansion_limits import alike_calls, checked_list
from tfl.engine.graph.nodes import UNKNOWN, Dimension, Ref, Value, refs_in
from tfl.engine.graph.scopes import FAILED, Binding, Frame, Naming, Owner, Place, Word, has_failed
from tfl.engine.ops.arguments import WORDS, find_word
from tfl.engine.ops.registry import find_op
from tfl.engine.program.dims import is_symbolic
from tfl.engine.program.ir import Tensor
from tfl.graphio.diagnostics import Location, TflError, counted, did_you_mean
from tfl.graphio.syntax.definitions import RETURN, Definition
from tfl.graphio.syntax.document import Document
from tfl.graphio.syntax.expressions import (
    NAMED_NUMBERS,
    OPTIMIZER_NAME,
    Call,
    Comprehension,
    Conditional,
    Expression,
    ListOf,
    Literal,
    Name,
    Slice,
)

_ALWAYS_TEXT = ("str", "Dimensions")  # Kinds of parameter for which a bare word is never a node.
_MOST_COMPARED = 50_000  # Names looked through for near misses, over all errors.


class Expander:
    def __init__(self, document: Document) -> None:
        self.builder = GraphBuilder(document)
        self.graph = self.builder.graph
        self.scheduler = Scheduler()
        self.top = Frame(document, Naming("", ""))
        self.bindings: dict[str, Binding] = {}  # Of every frame, by full name.
        self.used: set[str] = set()
        self.pending_tags: Counter[str] = Counter()  # Collections that calls still being expanded will join.
        self.scopes: set[str] = set()
        self.reused_scopes: list[tuple[str, Location, Place]] = []
        self.block_sizes: dict[int, int] = {}
        self._files = {document: self.top}

    def file_frame(self, document: Document) -> Frame:
        """The top level of a file. An included file's nodes are built only if its blocks use them."""
        if document not in self._files:
            scope = document.name if document.name not in self.top.bindings else f"{document.name}_file"
            while any(frame.scope.name == scope for frame in self._files.values()):
                scope += "_"
            self._files[document] = frame = Frame(document, Naming(scope, scope))
            self.define(document.definitions, Place(frame, Owner(frame.scope, (-1,))))
        return self._files[document]

    def define(self, definitions: list[Definition], place: Place, returned_as: str | None = None) -> list[Fiber]:
        """Makes a fiber for each definition of a frame. `place` is that of the call."""
        frame, order, fibers = place.frame, place.owner.next_order(), []
        for position, definition in enumerate(definitions):
            namings = [frame.scope.child(name) for name in definition.names]
            here = place._replace(owner=Owner(namings[0], (*order, position)), locals={})
            name = returned_as if definition.names == (RETURN,) and frame.calls else None
            fibers.append(
                Fiber(name or namings[0].name, definition.location, self._define(definition, here, namings, name))
            )
            for item, (short, naming) in enumerate(zip(definition.names, namings, strict=True)):
                if naming.name in self.bindings:
                    help = f"the other is at {self.bindings[naming.name].fiber.location}; rename one"
                    raise TflError(f"two nodes are called {naming.name}", definition.location, help, "repeated-key")
                binding = Binding(fibers[-1], item if len(namings) > 1 else None)
                frame.bindings[short] = self.bindings[naming.name] = binding
                self.builder.reserved.add(naming.name)
        return fibers

    def _define(
        self, definition: Definition, place: Place, namings: list[Naming], name: str | None
    ) -> Evaluation[Value]:
        expression, own = definition.expression, namings[0].name
        if expression is None:
            return FAILED
        value = yield from self.evaluate(expression, place, (name or own) if len(namings) == 1 else None)
        try:
            if len(namings) == 1:
                value = self._named(value, name or own, expression.location, place)
                if name in self.graph.names:
                    self.graph.names.setdefault(own, self.graph.names[name])
                return value
            items = self.unpack(value, len(namings), expression.location, place)
            return [
                self._named(item, naming.name, expression.location, place)
                for item, naming in zip(items, namings, strict=True)
            ]
        except TflError as error:
            return self.builder.report(error, place)

    def _named(self, value: Value, name: str, location: Location, place: Place) -> Value:
        """Makes sure that `value` can be fetched and fed as `name`."""
        if has_failed(value):
            return FAILED
        if value is None or name in self.graph.names:
            return value
        if isinstance(value, Ref) and value.node.is_variable:  # The variable itself, so that it can be assigned.
            self.graph.names[name] = value
            return value
        if isinstance(value, list) and (any(refs_in(value)) or None in value):
            return self.builder.add("list", {"items": value}, location, place, name)
        if isinstance(value, Ref) and value.checked is None:
            return self.builder.add("group", {"inputs": [value]}, location, place, name)
        op, parameter = ("identity", "input") if isinstance(value, Ref) else ("literal", "value")
        return self.builder.add(op, {parameter: value}, location, place, name)

    def unpack(self, value: Value, count: int, location: Location, place: Place) -> list[Value]:
        if has_failed(value):
            return [FAILED] * count
        if isinstance(value, Ref) and value.checked is UNKNOWN:
            return [self.builder.add("index", {"x": value, "keys": [i]}, location, place) for i in range(count)]
        if not isinstance(value, list) or len(value) != count:
            found = counted(len(value) if isinstance(value, list) else 1, "result")
            help = None if isinstance(value, list) else "cut a tensor into a list with unstack or split"
            raise TflError(f"there are {count} names here, and {found}", location, help, "argument")
        return value

    def evaluate(
        self, expression: Expression, place: Place, name: str | None = None, reading: str = ""
    ) -> Evaluation[Value]:
        """An expression's value. Its outermost node takes `name`, and `reading` says what a bare word is."""
        try:
            match expression:
                case Literal():
                    return expression.value
                case Name():
                    return (yield from self._read(expression, place, reading))
                case Call():
                    return (yield from expand_call(self, expression, place, name))
                case ListOf():
                    reading = "" if reading == AS_PASSED else reading
                    items = yield from self.evaluate_all(expression.items, place, reading)
                    return checked_list(items, expression.location)
                case Slice():
                    return slice(*(yield from self.evaluate_all(expression.bounds, place)))
                case Conditional():
                    holds = yield from self._holds(expression.condition, place)
                    chosen = expression.if_true if holds else expression.if_false
                    inner = place._replace(alike=alike_calls([chosen]))
                    return FAILED if holds is FAILED else (yield from self.evaluate(chosen, inner, name, reading))
                case Comprehension():
                    return (yield from self._comprehension(expression, place))
        except TflError as error:
            return self.builder.report(error.at(expression.location), place)

    def evaluate_all(self, expressions: list[Expression], place: Place, reading: str = "") -> Evaluation[list[Value]]:
        values = []
        for expression in expressions:
            values.append((yield from self.evaluate(expression, place, None, reading)))
        return values

    def _holds(self, condition: Expression, place: Place) -> Evaluation[Value]:
        value = yield from self.evaluate(condition, place)
        if has_failed(value) or value is None:
            return value and FAILED
        known = self.builder.static(value, "Static", "this condition", condition.location)
        if isinstance(known, list) and isinstance(value, Ref):
            raise TflError(
                "this condition must be one value", condition.location, "choose by element with where", "type"
            )
        return bool(known)

    def _comprehension(self, expression: Comprehension, place: Place) -> Evaluation[Value]:
        over, at = (yield from self.evaluate(expression.over, place)), expression.over.location
        if has_failed(over):
            return FAILED
        values, items = [], over if isinstance(over, list) else list(self._rows(over, at, place))
        self.builder.expect(len(items), at, place)
        place = place.repeated(len(items)) if expression.condition is None else place
        for item in items:
            self.builder.take_turn(at)
            parts = [item] if len(expression.names) == 1 else self.unpack(item, len(expression.names), at, place)
            inner = place._replace(locals={**place.locals, **dict(zip(expression.names, parts, strict=True))})
            holds = True if expression.condition is None else (yield from self._holds(expression.condition, inner))
            if holds:
                values.append(FAILED if holds is FAILED else (yield from self.evaluate(expression.element, inner)))
        return checked_list(values, expression.location)

    def _rows(self, value: Value, location: Location, place: Place) -> Iterator[Value]:
        tensor = value.checked if isinstance(value, Ref) else None
        if not isinstance(tensor, Tensor) or tensor.rank == 0 or is_symbolic(tensor.shape[0]):
            message = "a comprehension needs a list whose length is known while the graph is built"
            raise TflError(message, location, "to loop over a fed axis, use scan", "not-static")
        self.builder.expect(tensor.shape[0], location, place)
        if value.node.op.name == "range" and value.node.args.get("dtype") is None:  # Its numbers adapt, as in Python.
            yield from self.builder.static(value, "Static", "this range", location)
        else:
            for row in range(tensor.shape[0]):
                yield self.builder.add("index", {"x": value, "keys": [row]}, location, place)

    def _binding(self, text: str, frame: Frame) -> Binding | None:
        return frame.bindings.get(text) or self.file_frame(frame.document).bindings.get(text)

    def _read(self, name: Name, place: Place, reading: str) -> Evaluation[Value]:
        text, frame = name.text, place.frame
        if text in place.locals or text in frame.parameters:
            value = place.locals[text] if text in place.locals else frame.parameters[text]
            if isinstance(value, Word):
                return (yield from self.evaluate(value.name, value.place, None, reading))
            return value
        if reading == AS_PASSED:
            return Word(name, place)
        if reading in _ALWAYS_TEXT or (reading in WORDS and find_word(reading, text)):
            return text
        if binding := self._binding(text, frame):
            return (yield from self._bound(binding, text if frame is self.top or text not in frame.bindings else None))
        if reading == "Word" or reading in WORDS:
            return text
        if text in self.graph.dimensions:
            return Dimension(text)
        if text in NAMED_NUMBERS:
            return NAMED_NUMBERS[text]
        if OPTIMIZER_NAME.fullmatch(text):
            return self._optimizer_mark(name)
        if match := re.fullmatch(r"(.+):(\d{1,9})", text):
            return (yield from self._result(Name(match[1], name.location), int(match[2]), place))
        return (yield from self._read_late(name, place))

    def _optimizer_mark(self, name: Name) -> Value:
        """An empty group that stands for a training phase's optimizer, which is built only when training starts."""
        train = self.graph.document.train
        if not train or int(name.text.partition("_")[2] or 1) > len(train.phases):
            raise TflError(f"the train section has no optimizer called {name.text}", name.location, code="unknown-name")
        place = Place(self.top, Owner(Naming(name.text, name.text), (-1,)))
        mark = self.graph.names.get(name.text)
        return mark or self.builder.add("group", {"inputs": []}, name.location, place, name.text)

    def _bound(self, binding: Binding, top_level_name: str | None) -> Evaluation[Value]:
        if top_level_name:
            self.used.add(top_level_name)
        value = yield from binding.fiber.result()
        return value if binding.item is None or value is FAILED else value[binding.item]

    def _result(self, name: Name, item: int, place: Place) -> Evaluation[Value]:
        value = yield from self._read(name, place, "")
        if isinstance(value, Ref) and value.checked is UNKNOWN and item > 0:
            return self.builder.add("index", {"x": value, "keys": [item]}, name.location, place)
        results = value if isinstance(value, list) else [value]
        if item >= len(results) and value is not FAILED:
            raise TflError(f"{name.text} has {counted(len(results), 'result')}, counted from 0", code="unknown-name")
        return value if value is FAILED else results[item]

    def _read_late(self, name: Name, place: Place) -> Evaluation[Value]:
        """A dimension, or a node inside a block call, that may not have been built yet."""
        text, frames = name.text, (place.frame, self.file_frame(place.frame.document))
        candidates = [frame.scope.child(text).name for frame in frames]

        def found() -> str | None:
            return next((full for full in candidates if full in self.bindings or full in self.graph.names), None)

        if not found():
            yield Lull(lambda: 0 if found() or text in self.graph.dimensions else 3)
        if full := found():
            self.used.update(full[: dot.start()] for dot in re.finditer(r"\.", full))
            if full in self.bindings:
                return (yield from self._bound(self.bindings[full], None))
            return self.builder.results(self.graph.names[full])
        if text in self.graph.dimensions:
            return Dimension(text)
        # If it lies in a call that could not be expanded, that is the mistake to report.
        binding = self._binding(text.partition(".")[0], place.frame)
        if binding and has_failed((yield from binding.fiber.result())):
            return FAILED
        if self.builder.errors and text in self._undeclared_dimensions():
            return FAILED
        raise TflError(f"there is no node called {text}", name.location, self._advice(text, place), "unknown-name")

    def _undeclared_dimensions(self) -> set[str]:
        """The words on lines whose placeholder could not be read."""
        lines = [error.location.source.line(error.location.line) for error in self.builder.errors if error.location]
        return {word for line in lines if "placeholder" in line for word in re.findall(r"\w+", line.partition("[")[2])}

    def _advice(self, text: str, place: Place) -> str:
        frame, fallback = place.frame, f"define it under nodes, or write constant('{text}') for a string"
        if len(self.builder.errors) * len(self.bindings) > _MOST_COMPARED:
            return fallback
        visible = [*place.locals, *frame.parameters, *frame.bindings, *self.file_frame(frame.document).bindings]
        visible += [*NAMED_NUMBERS, *self.graph.dimensions, *(self.bindings if "." in text else ())]
        if find_op(text):
            return f"{text} is an op: call it, as {text}(...)"
        own = place.owner.path.name.rpartition(".")[2]
        return did_you_mean(text, (name for name in visible if name not in (own, RETURN))) or fallback
