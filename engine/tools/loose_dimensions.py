"""Tells apart the axes that an imported model gives one name, although they need not be equally long.

tfl runs such a model on any lengths. But an optimizer relies on a name, and so does a graph file that it writes.
"""

from __future__ import annotations

import copy
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from tfl.engine.graph.build import expand
from tfl.engine.graph.nodes import Graph
from tfl.engine.program.dims import Sym
from tfl.engine.program.ir import Tensor
from tfl.engine.program.sizes import Formula
from tfl.graphio.syntax.document import Document
from tfl.graphio.syntax.expressions import Call, ListOf, Name

_Axis = tuple[str, int]  # Of a placeholder.
_JOINING_OPS = ("concat", "stack", "matmul")  # A size that they drop equals one that they keep.


def _shapes(document: Document) -> Iterator[tuple[str, ListOf]]:
    for definition in document.definitions:
        match definition.expression:
            case Call("placeholder", [_, ListOf() as shape]):
                yield definition.names[0], shape


def _renamed(document: Document, names: Mapping[_Axis, str]) -> Document:
    other, shapes = copy.copy(document), dict(_shapes(document))
    other.definitions = list(map(copy.copy, document.definitions))
    for definition in other.definitions:
        if (shape := shapes.get(owner := definition.names[0])) and isinstance(call := definition.expression, Call):
            sizes = [Name(names[owner, i], x.location) if (owner, i) in names else x for i, x in enumerate(shape.items)]
            definition.expression = replace(call, args=[call.args[0], ListOf(sizes, shape.location)])
    return other


def _bare(size: object) -> set[str]:
    """The dimension that a size is, or those that it is broadcast from."""
    name = size.name if isinstance(size, Sym) else None
    if isinstance(name, Formula):
        return set().union(*map(_bare, name.operands)) if name.function == "broadcast" else set()
    return {name} if name else set()


def _meetings(graph: Graph) -> tuple[set[frozenset[str]], set[frozenset[str]]]:
    """The pairs of dimensions that some node needs to be equal, and those that some result has side by side."""
    joined, apart = set[frozenset[str]](), set[frozenset[str]]()
    for node in graph.nodes:
        if not isinstance(node.result, Tensor):
            continue
        mentioned = set(re.findall(r"\w+", str(node.result.shape)))
        apart.update(map(frozenset, itertools.combinations(mentioned & graph.dimensions.keys(), 2)))
        for size in node.result.shape:
            joined.update(map(frozenset, itertools.combinations(_bare(size), 2)))
        if node.op.name in _JOINING_OPS:
            shapes = [ref.checked.shape for ref in node.inputs if isinstance(ref.checked, Tensor)]
            for a, b in itertools.combinations([set().union(*map(_bare, shape)) for shape in shapes], 2):
                joined.update(frozenset(pair) for pair in itertools.product(a - b, b - a) if not mentioned >= {*pair})
    return joined, apart


def untied(document: Document, only_on_evidence: bool = False) -> Document:
    """The document with a name of its own for each axis that the graph does not tie to the first of that name.

    With `only_on_evidence`, axes that never meet keep their one name too.
    """
    axes = {
        (owner, i): size.text
        for owner, shape in (_shapes(document) if document.source.imported else ())
        for i, size in enumerate(shape.items)
        if isinstance(size, Name)
    }
    if len(set(axes.values())) == len(axes):
        return document
    own: dict[_Axis, str] = {}
    for axis, name in axes.items():
        later = (f"{name}_{n}" for n in itertools.count(2) if f"{name}_{n}" not in axes.values())
        own[axis] = next(word for word in itertools.chain([name], later) if word not in own.values())
    joined, apart = _meetings(expand(_renamed(document, own))[0])
    names = dict(own)
    for a, b in itertools.combinations(axes, 2):
        pair = frozenset((own[a], own[b]))
        if axes[a] == axes[b] and (pair in joined or (only_on_evidence and pair not in apart)):
            kept, gone = sorted((names[a], names[b]))
            names = {axis: kept if name == gone else name for axis, name in names.items()}
    return _renamed(document, names)
