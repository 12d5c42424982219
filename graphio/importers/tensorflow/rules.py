"""How each TensorFlow op is written in tfl. `Op` explains the templates; blocks.yaml has the blocks that they call."""

from __future__ import annotations

import re

from tfl.graphio.importers.tensorflow import control, images, state
from tfl.graphio.importers.tensorflow.nodes import Unsupported, origin
from tfl.graphio.importers.tensorflow.scope import Op, Rule, listing, spelled

# Ops whose tfl name is their own in snake case, by how many inputs they take.
_NAMESAKES = {
    1: """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cholesky Cos Cosh Elu Erf Exp Expm1 Floor Identity Invert IsFinite
        IsInf IsNan Log Log1p LogSoftmax LogicalNot OnesLike Reciprocal Relu Relu6 Round Rsqrt Sigmoid Sign Sin Sinh
        Softmax Softplus Sqrt Square StopGradient Tan Tanh ZerosLike L2Loss""",
    2: "Atan2 LogicalAnd LogicalOr Maximum Minimum SquaredDifference GatherNd LeftShift RightShift",
    3: "ClipByValue",
}
_OPERATORS = {
    "Add": "+",
    "AddV2": "+",
    "Sub": "-",
    "Mul": "*",
    "RealDiv": "/",
    "FloorDiv": "//",
    "FloorMod": "%",
    "Pow": "**",
    "Equal": "==",
    "NotEqual": "!=",
    "Less": "<",
    "LessEqual": "<=",
    "Greater": ">",
    "GreaterEqual": ">=",
}
_REDUCTIONS = ("Sum", "Mean", "Prod", "Max", "Min", "All", "Any")
_BATCH_PRODUCT = "matmul({0}, {1}, {adj_x:false}, {adj_y:false})"

_ARITHMETIC: dict[str, Rule] = {
    "Neg": "-{0}",
    "Inv": "reciprocal({0})",
    "Rint": "round({0})",
    "Erfc": "complementary_erf({0})",
    "Softsign": "{0} / (1 + abs({0}))",
    "Selu": "1.0507009873554805 * where({0} < 0, 1.6732632423543772 * elu({0}), {0})",
    "LeakyRelu": "leaky_relu({0}, {alpha:0.2})",
    "Div": lambda op: op.format("{0} / {1}" if op.attrs["T"].startswith("float") else "truncated_quotient({0}, {1})"),
    "TruncateDiv": "truncated_quotient({0}, {1})",
    "Mod": "sign({0}) * (abs({0}) % abs({1}))",
    "TruncateMod": "sign({0}) * (abs({0}) % abs({1}))",
    "DivNoNan": "where({1} == 0, 0, {0} / where({1} == 0, 1, {1}))",
    "MulNoNan": "where({1} == 0, 0, {0} * {1})",
    "Xdivy": "where({0} == 0, 0, {0} / {1})",
    "Xlogy": "where({0} == 0, 0, {0} * log({1}))",
    "Xlog1py": "where({0} == 0, 0, {0} * log1p({1}))",
    "AddN": lambda op: f"add_n({listing(op.inputs())})",
    "Cast": "cast({0}, {DstT})",
    "Select": "where(with_rank({0}, rank({1})), {1}, {2})",
    "SelectV2": "where({0}, {1}, {2})",
    "ArgMax": "argmax({0}, {1:static}, {output_type:int64})",
    "ArgMin": "argmin({0}, {1:static}, {output_type:int64})",
    "Cumsum": "cumsum({0}, {1:static}, {exclusive:false}, {reverse:false})",
    "Cumprod": "cumprod({0}, {1:static}, {exclusive:false}, {reverse:false})",
    **{f"Bitwise{name}": f"bitwise_{name.lower()}({{0}}, {{1}})" for name in ("And", "Or", "Xor")},
    "TopKV2": "top_k({0}, {1:static})",
    "InTopKV2": "reduce_sum(cast({0} > gather({0}, {1}, batch_dims=1)[:, None], int32), 1) < cast({2}, int32)",
    "MatMul": "matmul({0}, {1}, {transpose_a:false}, {transpose_b:false})",
    "BatchMatMul": _BATCH_PRODUCT,
    "BatchMatMulV2": _BATCH_PRODUCT,
    "BatchMatMulV3": lambda op: op.format(_BATCH_PRODUCT.replace("{0}, {1}", "cast({0}, {Tout}), cast({1}, {Tout})")),
    "Einsum": lambda op: f"einsum({spelled(op.attrs['equation'])}, {', '.join(op.inputs())})",
    "MatrixBandPart": "band_part({0}, {1:static}, {2:static})",
    "MatrixDeterminant": "det({0})",
    "MatrixInverse": "matrix_inverse({0}, {adjoint:false})",
    "MatrixSolve": "solve({0}, {1}, {adjoint:false})",
    "SoftmaxCrossEntropyWithLogits": ["softmax_cross_entropy_with_logits({1}, {0})", "softmax({0}) - {1}"],
    "SparseSoftmaxCrossEntropyWithLogits": [
        "sparse_softmax_cross_entropy_with_logits({1}, {0})",
        "softmax({0}) - cast_like(one_hot({1}, shape({0})[1]), {0})",
    ],
    "RandomUniform": "random_uniform({0:static}, dtype={dtype})",
    "RandomUniformInt": "random_uniform({0:static}, {1}, {2}, {Tout})",
    "RandomStandardNormal": "random_normal({0:static}, dtype={dtype})",
    "TruncatedNormal": "truncated_normal({0:static}, dtype={dtype})",
}


def _strided_slice(op: Op) -> str:
    lengths = []
    for i in (1, 2, 3):
        value, source = op.value(i), op.scope.nodes[origin(op.scope.nodes, op.node.inputs[i]).node]
        lengths += [len(value)] if value is not None else [len(source.inputs)] if source.op == "Pack" else []
    if not lengths:
        raise Unsupported("whose bounds have no fixed length")

    def has(mask: str, axis: int) -> bool:
        return bool(op.attrs.get(f"{mask}_mask", 0) >> axis & 1)

    def bound(i: int, axis: int) -> str:
        return f"{op.input(i)}[{axis}]" if op.value(i) is None else spelled(op.value(i)[axis])

    def key(axis: int) -> str:
        if has("ellipsis", axis) or has("new_axis", axis):
            return "..." if has("ellipsis", axis) else "None"
        if has("shrink_axis", axis):
            return bound(1, axis)
        ends = ["" if has(mask, axis) else bound(i, axis) for i, mask in ((1, "begin"), (2, "end"))]
        return ":".join(ends if bound(3, axis) == "1" else [*ends, bound(3, axis)])

    return op.input(0) + listing(list(map(key, range(lengths[0]))) or ["..."])


def _diagonal(op: Op) -> str:
    if len(op.node.inputs) > 1 and [op.value(i) for i in (1, 2, 3)] != [0, -1, -1]:
        raise Unsupported("other than the main diagonal of a square")
    rest = op.input(4) if len(op.node.inputs) > 1 else 0
    return f"where(eye(shape({op.input(0)})[-1], dtype=bool), {op.input(0)}[..., None], {rest})"


def _stitch(op: Op) -> str:
    half = len(op.node.inputs) // 2
    return f"stitched({listing(op.inputs(0, half))}, {listing(op.inputs(half))})"


def _roll(op: Op) -> str:
    if (axes := op.value(2)) is None:
        raise Unsupported("whose axes are not constants")
    text = op.input(0)
    for i, axis in enumerate(axes if isinstance(axes, list) else [axes]):
        text = f"rolled({text}, reshape({op.input(1)}, [-1])[{i}], {axis})"
    return text if axes != [] else f"identity({text})"


def _ensure_shape(op: Op) -> str:
    if (shape := op.attrs.get("shape")) is None:
        return op.format("identity({0})")
    return f"ensured_shape({op.input(0)}, {[-1 if size is None else size for size in shape]})"


_SHAPES: dict[str, Rule] = {
    **dict.fromkeys(("Snapshot", "Print", "TensorListStack", "TensorListFromTensor"), "identity({0})"),
    "EnsureShape": _ensure_shape,
    "PreventGradient": "stop_gradient({0})",
    "IdentityN": lambda op: [f"identity({x})" for x in op.inputs()] or "group()",
    "Shape": "shape({0}, {out_type:int32})",
    "ShapeN": lambda op: [f"shape({x}, {op.format('{out_type:int32}')})" for x in op.inputs()],
    "Size": "size({0}, {out_type:int32})",
    "Rank": "cast(rank({0}), int32)",
    "Reshape": "reshape({0}, {1:static})",
    "Transpose": "transpose({0}, {1:static})",
    "ExpandDims": "expand_dims({0}, reshape({1}, []))",
    "Squeeze": "squeeze({0}, {squeeze_dims:[]})",
    "BroadcastTo": "broadcast_to({0}, {1:static})",
    "BroadcastArgs": "shape(broadcast_to(0, {0}) + broadcast_to(0, {1}), {T:int32})",
    "Concat": lambda op: f"concat({listing(op.inputs(1))}, {op.static(0)})",
    "ConcatV2": lambda op: f"concat({listing(op.inputs(0, -1))}, {op.static(-1)})",
    "Pack": lambda op: f"stack({listing(op.inputs())}, {op.format('{axis:0}')})",
    "Unpack": "unstack({0}, {num}, {axis:0})",
    "Split": "split({1}, {num_split}, {0:static})",
    "SplitV": "split({0}, {1:static}, {2:static})",
    "Slice": "slice({0}, {1:static}, {2:static})",
    "StridedSlice": _strided_slice,
    "Pad": "pad({0}, {1:static})",
    "PadV2": "pad({0}, {1:static}, CONSTANT, {2})",
    "MirrorPad": "pad({0}, {1:static}, {mode})",
    "Tile": "tile({0}, {1:static})",
    "ReverseV2": "reverse({0}, {1:static})",
    "ReverseSequence": "reversed_sequences({0}, {1}, {seq_dim}, {batch_dim:0})",
    "InvertPermutation": "cast_like(argsort({0}), {0})",
    "Fill": "fill({0:static}, {1})",
    "Range": "range({0}, {1}, {2})",
    "LinSpace": "linspace({0}, {1}, {2:static})",
    "OneHot": "one_hot({0}, {1:static}, {2}, {3}, {axis:-1})",
    "Gather": "gather({0}, {1})",
    "GatherV2": "gather({0}, {1}, axis={2:static}, batch_dims={batch_dims:0})",
    "ScatterNd": "scatter_nd({0}, {1}, {2:static})",
    "TensorScatterAdd": "{0} + scatter_nd({1}, {2}, shape({0}))",
    "TensorScatterSub": "{0} - scatter_nd({1}, {2}, shape({0}))",
    **{
        f"TensorScatter{name}": f"tensor_scatter_nd_{name.lower()}({{0}}, {{1}}, {{2}})"
        for name in ("Update", "Max", "Min")
    },
    "Roll": _roll,
    **dict.fromkeys(("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3"), _diagonal),
    "DynamicStitch": _stitch,
}


def _unique(template: str) -> Rule:
    def rule(op: Op) -> str:
        axes = op.value(1) if len(op.node.inputs) > 1 else []
        if axes is None:
            raise Unsupported("whose axis is not a constant")
        return op.format(f"{template}({{0}}, {{out_idx:int32}}{''.join(f', axis={axis}' for axis in axes)})")

    return rule


def _padded_suppression(op: Op) -> list[str]:
    kept = op.format(_SUPPRESSION)
    padded = f"pad({kept}, [[0, {op.input(2)} - size({kept})]])"
    return [padded if op.attrs.get("pad_to_max_output_size") else kept, f"size({kept}, int32)"]


_SUPPRESSION = "non_max_suppression({0}, {1}, {2}, {3}, {4})"
_DECIDED_BY_DATA: dict[str, Rule] = {
    "Where": "nonzero({0})",
    **dict.fromkeys(("Unique", "UniqueV2"), _unique("unique")),
    **dict.fromkeys(("UniqueWithCounts", "UniqueWithCountsV2"), _unique("unique_with_counts")),
    "DynamicPartition": "dynamic_partition({0}, {1}, {num_partitions})",
    "NonMaxSuppression": "non_max_suppression({0}, {1}, {2}, {iou_threshold:0.5})",
    "NonMaxSuppressionV2": "non_max_suppression({0}, {1}, {2}, {3})",
    "NonMaxSuppressionV3": _SUPPRESSION,
    "NonMaxSuppressionV4": _padded_suppression,
    **{f"Segment{name}": f"segment_{name.lower()}({{0}}, {{1}})" for name in ("Sum", "Mean", "Prod", "Max", "Min")},
    **{
        f"UnsortedSegment{name}": f"unsorted_segment_{name.lower()}({{0}}, {{1}}, {{2:static}})"
        for name in ("Sum", "Prod", "Max", "Min")
    },
    **{f"SparseSegment{name}": f"segment_{name.lower()}(gather({{0}}, {{1}}), {{2}})" for name in ("Sum", "Mean")},
}
# What `tf.gradients` adds to a graph. Those of convolutions and pools are with their ops.
_GRADIENTS: dict[str, Rule] = {
    "BroadcastGradientArgs": ["repeated_axes({0}, {1})", "repeated_axes({1}, {0})"],
    "ConcatOffset": lambda op: [
        f"one_hot({op.input(0)} % size({x}), size({x}), dtype=int32) * add_n({listing([f'0 * {x}', *op.inputs(1, i)])})"
        for i, x in enumerate(op.inputs(1), 1)
    ],
    "ReluGrad": "where({1} > 0, {0}, 0)",
    "Relu6Grad": "where(({1} > 0) & ({1} < 6), {0}, 0)",
    "LeakyReluGrad": "where({1} > 0, {0}, {0} * {alpha:0.2})",
    "EluGrad": "where({1} < 0, {0} * ({1} + 1), {0})",
    "SoftplusGrad": "{0} * sigmoid({1})",
    "SigmoidGrad": "{1} * {0} * (1 - {0})",
    "TanhGrad": "{1} * (1 - square({0}))",
    "SqrtGrad": "0.5 * {1} / {0}",
    "RsqrtGrad": "-0.5 * {1} * {0} ** 3",
    "ReciprocalGrad": "-{1} * square({0})",
}


def _namesake(name: str, count: int) -> str:
    words = re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()
    return f"{words}({', '.join(f'{{{i}}}' for i in range(count))})"


RULES: dict[str, Rule] = {
    **{name: _namesake(name, count) for count, names in _NAMESAKES.items() for name in names.split()},
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _OPERATORS.items()},
    **{name: f"reduce_{name.lower()}({{0}}, {{1:static}}, {{keep_dims:false}})" for name in _REDUCTIONS},
    **_ARITHMETIC,
    **_SHAPES,
    **_DECIDED_BY_DATA,
    **_GRADIENTS,
    **images.RULES,
    **state.RULES,
    **control.RULES,
}
