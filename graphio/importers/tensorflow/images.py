"""Rules for the ops on images."""

from __future__ import annotations

from collections.abc import Callable

from tfl.graphio.importers.tensorflow.nodes import Unsupported
from tfl.graphio.importers.tensorflow.scope import Op, Rule, spelled


def _channels_first(op: Op) -> bool:
    layout = op.attrs.get("data_format", "NHWC")
    if layout not in ("NHWC", "NDHWC", "NCHW", "NCDHW"):
        raise Unsupported(f"with data_format {layout}")
    return bool(layout.startswith("NC"))


def _sliding(template: str) -> Callable[[Op], str]:
    """A rule in which `MOVES` stands for the strides, the padding, and the layout and dilations if they are unusual."""

    def rule(op: Op) -> str:
        amounts = op.attrs.get("explicit_paddings", [])
        pairs = spelled([amounts[i : i + 2] for i in range(0, len(amounts), 2)])
        moves = ["{strides}", pairs if op.attrs["padding"] == "EXPLICIT" else "{padding}"]
        moves += ["data_format={data_format}"] * _channels_first(op)
        moves += ["dilations={dilations}"] * any(step != 1 for step in op.attrs.get("dilations", ()))
        window = op.attrs.get("ksize", [1, 1])
        if window[0] != 1 or window[1 if _channels_first(op) else -1] != 1:
            raise Unsupported("across the batch or the channels")
        return op.format(template.replace("MOVES", ", ".join(moves)))

    return rule


def _per_channel(op: Op, vector: str) -> str:
    return f"with_rank({vector}, rank({op.input(0)}) - 1)" if _channels_first(op) else vector


def _other_axes(op: Op) -> str:
    """All but the channels'."""
    return op.format("concat([[0], range(2, rank({0}))], 0)" if _channels_first(op) else "range(rank({0}) - 1)")


def _batch_norm(op: Op) -> list[str]:
    x, scale, offset, mean, variance = op.inputs()
    is_half = op.attrs.get("T") == "float16"  # Its statistics are float32.
    wide = f"cast({x}, float32)" if is_half else x
    statistics = [mean, variance]
    if op.attrs.get("is_training", True):
        axes, share = _other_axes(op), op.attrs.get("exponential_avg_factor", 1)
        mean, variance = f"reduce_mean({wide}, {axes})", f"reduce_variance({wide}, {axes})"
        count = f"(size({x}) // size({scale}))"
        fresh = [mean, f"{variance} * ({count} / maximum({count} - 1, 1))"]
        mixed = [f"{old} * {1 - share} + {new} * {share}" for old, new in zip(statistics, fresh, strict=True)]
        statistics = fresh if share == 1 else mixed
    vectors = ", ".join(_per_channel(op, vector) for vector in (mean, variance, offset, scale))
    result = f"batch_normalization({wide}, {vectors}, {op.format('{epsilon:1e-4}')})"
    return [f"cast({result}, float16)" if is_half else result, *statistics]


def _resize(block: str) -> str:
    settings = "{align_corners:false}, {half_pixel_centers:false}"
    return f"{block}({block}({{0}}, 1, {{1}}[0], {settings}), 2, {{1}}[1], {settings})"


def _rearranged(block: str) -> Callable[[Op], str]:
    def rule(op: Op) -> str:
        if _channels_first(op):
            return op.format(f"transpose({block}(transpose({{0}}, [0, 2, 3, 1]), {{block_size}}), [0, 3, 1, 2])")
        return op.format(f"{block}({{0}}, {{block_size}})")

    return rule


def _blockwise(block: str) -> Callable[[Op], str]:
    """These two surround a convolution to dilate it."""

    def rule(op: Op) -> str:
        sizes = op.value(1)
        if sizes is None:
            raise Unsupported("whose block_shape is not a constant")
        return op.format(f"{block}({{0}}, {spelled(sizes)}, {len(sizes)}, {{2}})")

    return rule


RULES: dict[str, Rule] = {
    "Conv2D": _sliding("conv2d({0}, {1}, MOVES)"),
    "Conv3D": _sliding("conv3d({0}, {1}, MOVES)"),
    "DepthwiseConv2dNative": _sliding("depthwise_conv2d({0}, {1}, MOVES)"),
    "Conv2DBackpropInput": _sliding("conv2d_transpose({2}, {1}, {0:static}, MOVES)"),
    "Conv2DBackpropFilter": _sliding("filter_gradient({0}, {1:static}, {2}, MOVES)"),
    **dict.fromkeys(("MaxPool", "MaxPool3D"), _sliding("max_pool({0}, {ksize}, MOVES)")),
    **dict.fromkeys(("AvgPool", "AvgPool3D"), _sliding("avg_pool({0}, {ksize}, MOVES)")),
    "MaxPoolGrad": _sliding("pool_gradient(max_pool, {0}, {2}, {ksize}, MOVES)"),
    "AvgPoolGrad": _sliding("pool_gradient(avg_pool, zeros({0:static}, {T}), {1}, {ksize}, MOVES)"),
    "BiasAdd": lambda op: f"{op.input(0)} + {_per_channel(op, op.input(1))}",
    "BiasAddGrad": lambda op: f"reduce_sum({op.input(0)}, {_other_axes(op)})",
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), _batch_norm),
    "LRN": "local_response_normalization({0}, {depth_radius:5}, {bias:1}, {alpha:1}, {beta:0.5})",
    "ResizeBilinear": _resize("interpolated"),
    "ResizeNearestNeighbor": _resize("nearest"),
    "DepthToSpace": _rearranged("depth_to_space"),
    "SpaceToDepth": _rearranged("space_to_depth"),
    "SpaceToBatchND": _blockwise("space_to_batch"),
    "BatchToSpaceND": _blockwise("batch_to_space"),
}
