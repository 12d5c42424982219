"""The tree ensembles of ai.onnx.ml. Every row walks down every tree at once, one level an iteration."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tfl.graphio.data.tensors.readers import Array
from tfl.graphio.importers.onnx.ops.ml_features import as_rows, table
from tfl.graphio.importers.onnx.ops.ml_models import labelled, transformed
from tfl.graphio.importers.onnx.rules import Node, chosen, rule
from tfl.graphio.importers.onnx.values import Unsupported, Value, as_type, call

# In the order of TreeEnsemble's numbers for them.
_TESTS = {
    "BRANCH_LEQ": "<=",
    "BRANCH_LT": "<",
    "BRANCH_GTE": ">=",
    "BRANCH_GT": ">",
    "BRANCH_EQ": "==",
    "BRANCH_NEQ": "!=",
}
_MEMBER = len(_TESTS)
_AGGREGATES = {"AVERAGE": "reduce_mean", "SUM": "reduce_sum"}
_TRANSFORM_NUMBERS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


class _Forest(NamedTuple):
    """Each array has a row for every node of every tree. A leaf leads to itself."""

    roots: Array
    features: Array
    tests: Array  # -1 for a leaf.
    limits: Array
    if_true: Array
    if_false: Array
    missing_is_true: Array
    votes: Array  # For each target.
    members: Array | None = None  # The values that pass a test of membership, padded with NaN.


def _depth(forest: _Forest) -> int:
    level = forest.roots
    for depth in range(len(forest.tests) + 1):
        if not len(level := level[forest.tests[level] >= 0]):
            return depth
        level = np.unique(np.concatenate([forest.if_true[level], forest.if_false[level]]))
    raise ValueError("a tree has a cycle")


def _scores(n: Node, x: Value, forest: _Forest, aggregate: str) -> str:
    """[row, target]."""
    wide = "float64" if x.dtype == "float64" else "float32"
    rows = n.let("rows", as_type(as_rows(x), wide))
    with n.writer.block("descend", "at", "level") as block:
        at = block.parameters[0]

        def here(hint: str, values: Any, dtype: str = "int32") -> str:
            return n.let(hint, call("gather", table(n, hint, values, dtype), at))

        value = n.let("value", call("gather_elements", rows, here("features", forest.features), 1))
        limit, used = here("limits", forest.limits, wide), np.unique(forest.tests[forest.tests >= 0]).tolist()
        forms = [f"({value} {symbol} {limit})" for symbol in _TESTS.values()]
        if _MEMBER in used:
            forms.append(f"reduce_any({value}[..., None] == {here('members', forest.members, wide)}, -1)")
        kind = here("tests", forest.tests)
        passes = [forms[test] if len(used) == 1 else f"({forms[test]} & ({kind} == {test}))" for test in used]
        if forest.missing_is_true.any():
            passes.append(f"(is_nan({value}) & {here('missing', forest.missing_is_true, 'bool')})")
        ways = here("if_true", forest.if_true), here("if_false", forest.if_false)
        block.returns(call("where", " | ".join(passes) or "true", *ways))
    start = f"broadcast_to({table(n, 'roots', forest.roots, 'int32')}, [shape({rows})[0], {len(forest.roots)}])"
    leaves = call("scan", block.name, f"range({max(_depth(forest), 1)})", start, **block.passed) + "[-1]"
    return call(
        chosen("the aggregate", aggregate, _AGGREGATES),
        call("gather", table(n, "votes", forest.votes, wide), leaves),
        1,
    )


def _by_numbers(attributes: dict[str, Any], prefix: str, targets: int) -> _Forest:
    """From the attributes of the older ops, which name a node by its tree and its number there."""

    def column(name: str, default: Any = None) -> Any:
        return attributes.get(f"{name}_as_tensor", attributes.get(name, default))

    trees, count = column("nodes_treeids"), len(column("nodes_treeids"))
    places = {key: i for i, key in enumerate(zip(trees, column("nodes_nodeids"), strict=True))}
    numbers = {"LEAF": -1} | {word: i for i, word in enumerate(_TESTS)}
    tests = np.array([chosen("the mode", mode, numbers) for mode in column("nodes_modes")])
    if_true, if_false = (
        np.array([i if tests[i] < 0 else places[key] for i, key in enumerate(zip(trees, column(name), strict=True))])
        for name in ("nodes_truenodeids", "nodes_falsenodeids")
    )
    votes = np.zeros((count, targets))
    leaves = [places[key] for key in zip(column(f"{prefix}_treeids"), column(f"{prefix}_nodeids"), strict=True)]
    np.add.at(votes, (leaves, column(f"{prefix}_ids")), column(f"{prefix}_weights"))
    limits = attributes.get("nodes_values_as_tensor", np.float32(attributes.get("nodes_values", 0)))
    missing = np.array(column("nodes_missing_value_tracks_true") or [0] * count, bool)
    roots, features = np.unique(trees, return_index=True)[1], np.where(tests < 0, 0, column("nodes_featureids"))
    return _Forest(roots, features, tests, limits, if_true, if_false, missing, votes)


def _with_base(n: Node, x: Value, scores: str, attributes: dict[str, Any]) -> str:
    base = attributes.get("base_values_as_tensor", attributes.get("base_values", ()))
    dtype = "float64" if x.dtype == "float64" else "float32"
    return n.let("scores", f"{scores} + {table(n, 'base', base, dtype)}" if len(base) else scores)


def _older_attributes(prefix: str, *others: str) -> list[str]:
    nodes = "treeids nodeids modes truenodeids falsenodeids featureids missing_value_tracks_true hitrates values"
    names = [f"nodes_{name}" for name in nodes.split()] + ["base_values", "post_transform", *others]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    return names + [
        f"{name}_as_tensor" for name in ("nodes_hitrates", "nodes_values", "base_values", f"{prefix}_weights")
    ]


@rule(
    "ai.onnx.ml.TreeEnsembleRegressor",
    typed=True,
    attributes=_older_attributes("target", "n_targets", "aggregate_function"),
)
def _regressor(n: Node, x: Value, **attributes: Any) -> Value:
    forest = _by_numbers(attributes, "target", targets := attributes["n_targets"])
    scores = _with_base(n, x, _scores(n, x, forest, attributes["aggregate_function"]), attributes)
    result = call("cast", transformed(scores, attributes["post_transform"]), "float32")
    return Value(result, "float32", (as_rows(x).fixed_size(0), targets))


@rule(
    "ai.onnx.ml.TreeEnsembleClassifier",
    typed=True,
    attributes=_older_attributes("class", "classlabels_int64s", "classlabels_strings"),
)
def _classifier(n: Node, x: Value, **attributes: Any) -> list[Value]:
    numbers, texts = attributes.get("classlabels_int64s"), attributes.get("classlabels_strings")
    forest, transform = (
        _by_numbers(attributes, "class", count := len(texts or numbers or ())),
        attributes["post_transform"],
    )
    if count == 2 and len(set(attributes["class_ids"])) == 1:  # The trees vote only for the second class.
        bases = len(attributes.get("base_values_as_tensor", attributes.get("base_values", ())))
        # A forest's score is a share of its trees. A booster's is a margin around 0, even if no leaf is negative.
        is_share = transform == "NONE" and not bases and bool(forest.votes.min() >= 0)
        if bases > 1 or transform not in ("NONE", "LOGISTIC"):
            raise Unsupported("with one score for two classes, in a form on which runtimes differ")
        scores = _scores(n, x, forest._replace(votes=forest.votes.sum(1, keepdims=True)), "SUM")
        second = _with_base(n, x, scores, attributes)
        choices = f"cast({second}[:, 0] > {0.5 * is_share}, int32)"
        scores = n.let("both", f"concat([{int(is_share)} - {second}, {second}], 1)")
    else:
        scores = _with_base(n, x, _scores(n, x, forest, "SUM"), attributes)
        choices = f"argmax({scores})"
    result = Value(
        call("cast", transformed(scores, transform), "float32"), "float32", (as_rows(x).fixed_size(0), count)
    )
    return [labelled(n, x, choices, numbers, texts), result]


@rule("ai.onnx.ml.TreeEnsemble", typed=True)
def _ensemble(
    n: Node, x: Value, *, tree_roots: Any, nodes_featureids: Any, nodes_modes: Array, nodes_splits: Array,
    nodes_truenodeids: Any, nodes_trueleafs: Any, nodes_falsenodeids: Any, nodes_falseleafs: Any, leaf_targetids: Any,
    leaf_weights: Array, n_targets: int, aggregate_function: int, post_transform: int, nodes_hitrates: Any = None,
    nodes_missing_value_tracks_true: Any = None, membership_values: Array | None = None,
) -> Value:  # fmt: skip
    """Its leaves are numbered apart. Here they follow the other nodes."""
    inner, leaves = len(nodes_modes), len(leaf_weights)

    def padded(values: Any, fill: int = 0) -> Array:
        return np.concatenate([values, np.full(leaves, fill)])

    if_true, if_false = (
        np.concatenate([np.add(ids, np.multiply(are_leaves, inner)), inner + np.arange(leaves)])
        for ids, are_leaves in ((nodes_truenodeids, nodes_trueleafs), (nodes_falsenodeids, nodes_falseleafs))
    )
    votes = np.zeros((inner + leaves, n_targets))
    votes[inner + np.arange(leaves), leaf_targetids] = leaf_weights
    listed = np.zeros(0) if membership_values is None else membership_values  # A NaN ends each node's set.
    sets = np.split(listed, np.flatnonzero(np.isnan(listed)) + 1)
    members = np.full((inner + leaves, max(map(len, sets))), np.nan)
    for place, values in zip(np.flatnonzero(nodes_modes == _MEMBER), sets, strict=False):
        members[place, : len(values)] = values
    tests, missing = padded(nodes_modes, -1), padded(nodes_missing_value_tracks_true or [0] * inner).astype(bool)
    forest = _Forest(
        np.array(tree_roots),
        padded(nodes_featureids),
        tests,
        padded(nodes_splits),
        if_true,
        if_false,
        missing,
        votes,
        members,
    )
    scores = n.let("scores", _scores(n, x, forest, ("AVERAGE", "SUM", "MIN", "MAX")[aggregate_function]))
    result = call("cast", transformed(scores, _TRANSFORM_NUMBERS[post_transform]), x.dtype)
    return Value(result, x.dtype, (x.fixed_size(0), n_targets))
