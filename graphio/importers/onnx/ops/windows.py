"""Convolutions and pools. They stay channels-first here; the engine chooses how the images lie in memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tfl.graphio.importers.onnx.rules import Node, chosen, rule
from tfl.graphio.importers.onnx.values import (
    Unsupported,
    Value,
    call,
    per_channel,
    spelled,
)

Amount = int | str
_FORMATS = {1: "NCW", 2: "NCHW", 3: "NCDHW"}


def _either(formula: str, compute: Callable[..., int], *amounts: Amount) -> Amount:
    """A number if all the amounts are, and otherwise an expression."""
    return compute(*amounts) if all(isinstance(x, int) for x in amounts) else f"({formula.format(*amounts)})"


class Window:
    """How a filter moves over `x`."""

    def __init__(self, x: Value, sizes: Sequence[Any], strides: Any, dilations: Any, pads: Any, auto_pad: str) -> None:
        if len(sizes) not in _FORMATS or None in sizes:
            raise Unsupported(f"in {len(sizes)} dimensions" if None not in sizes else "with filters of unknown size")
        self.x, self.sizes, self.rank = x, list(sizes), len(sizes)
        self.strides, self.dilations = (given or [1] * self.rank for given in (strides, dilations))
        self.spans = [(size - 1) * gap + 1 for size, gap in zip(sizes, self.dilations, strict=True)]
        self.lengths = [x.size(axis) for axis in range(2, 2 + self.rank)]
        self.is_same = chosen(
            "auto_pad", auto_pad or "NOTSET", {"NOTSET": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}
        )
        self.extra_after = auto_pad == "SAME_UPPER"
        pads = pads if pads and auto_pad != "VALID" else [0] * 2 * self.rank
        self.pads: list[tuple[Any, Any]] = list(zip(pads[: self.rank], pads[self.rank :], strict=True))
        if self.is_same:
            self.pads = list(map(self._same, self.lengths, self.spans, self.strides))

    def _same(self, length: Amount, span: int, stride: int) -> tuple[Amount, Amount]:
        rest = (
            0
            if 1 in (stride, span)
            else _either("({} - 1) % {}", lambda length, stride: (length - 1) % stride, length, stride)
        )
        return self.halves(_either("maximum({} - 1 - {}, 0)", lambda span, rest: max(span - 1 - rest, 0), span, rest))

    def halves(self, total: Amount) -> tuple[Amount, Amount]:
        less = _either("{} // 2", lambda n: n // 2, total)
        more = _minus(total, less)  # So that the two can be seen to add up to the total, which keeps formulas short.
        return (less, more) if self.extra_after else (more, less)

    def overhangs(self, ceil_mode: int) -> list[int]:
        """The further padding that lets a last window hang over the end, if it starts inside the image."""
        if not ceil_mode or self.is_same:
            return [0] * self.rank
        result = []
        for length, span, stride, (before, after) in zip(
            self.lengths, self.spans, self.strides, self.pads, strict=True
        ):
            most = max(min(stride - 1, span - 1 - after), 0)
            needed = most if isinstance(length, str) else (span - length - before - after) % stride
            result.append(needed if needed <= most else 0)
        return result

    def apply(self, function: str, *operands: Any, pads: Any = None, **keywords: Any) -> str:
        pads = self.pads if pads is None else pads
        padding = _all_axes(pads) if any(pair != (0, 0) for pair in pads) else "VALID"
        dilations = self.dilations if set(self.dilations) != {1} else None
        return call(function, *operands, self.strides, padding, _FORMATS[self.rank], dilations=dilations, **keywords)

    def pool(self, function: str, x: Any, ceil_mode: int, padded: bool = False, **keywords: Any) -> str:
        """With `padded`, the padding counts as zeros."""
        pads = [(0, 0)] * self.rank if padded else self.pads
        x = call("pad", x, _all_axes(self.pads)) if pads != self.pads else x
        pads = [(a, b + more if more else b) for (a, b), more in zip(pads, self.overhangs(ceil_mode), strict=True)]
        return self.apply(function, x, self.sizes, pads=pads, **keywords)

    def filters(self, w: Value | str) -> str:
        return call("transpose", w, [*range(2, 2 + self.rank), 1, 0])

    def biased(self, text: str, bias: Value | None) -> str:
        return f"{text} + {per_channel(bias, self.rank)}" if bias else text


def _all_axes(pads: Sequence[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    return [(0, 0), (0, 0), *pads]


def filter_sizes(w: Value, kernel_shape: Any) -> Sequence[Any]:
    return kernel_shape or [w.fixed_size(axis) for axis in range(2, w.rank)]


def check_groups(x: Value, w: Value, group: int) -> None:
    """tfl's convolutions find the groups from the shapes."""
    channels, depth = x.fixed_size(1), w.fixed_size(1)
    if channels is not None and depth is not None and channels != depth * group:
        raise ValueError(f"{group} groups of filters of depth {depth} do not fit {channels} channels")


@rule("Conv")
def _conv(
    n: Node, x: Value, w: Value, bias: Value | None = None, *, group: int, auto_pad: str,
    kernel_shape: Any = None, strides: Any = None, dilations: Any = None, pads: Any = None,
) -> str:  # fmt: skip
    check_groups(x, w, group)
    window = Window(x, filter_sizes(w, kernel_shape), strides, dilations, pads, auto_pad)
    return window.biased(window.apply(f"conv{window.rank}d", x, window.filters(w)), bias)


def _at_least_0(amount: Amount) -> Amount:
    return _either("maximum({}, 0)", lambda n: max(n, 0), amount)


def _minus(a: Amount, b: Amount) -> Amount:
    return _either("{} - {}", lambda a, b: a - b, a, b)


def _stretched(length: Amount, stride: int, more: Amount) -> Amount:
    return _either(
        "({} - 1) * {} + {}", lambda length, stride, more: (length - 1) * stride + more, length, stride, more
    )


def _spread(window: Window, w: str, channels: Amount, cuts: Sequence[tuple[Amount, Amount]]) -> str:
    """A transposed convolution, less `cuts` at the ends. A negative cut at the far end adds zeros."""
    pads = [(before, _at_least_0(after)) for before, after in cuts]
    zeros = [(0, _at_least_0(_minus(0, after))) for _, after in cuts]
    axes = zip(window.lengths, window.strides, window.spans, pads, strict=True)
    sizes = [_stretched(length, stride, _minus(_minus(span, a), b)) for length, stride, span, (a, b) in axes]
    text = window.apply(f"conv{window.rank}d_transpose", window.x, w, [window.x.size(0), channels, *sizes], pads=pads)
    return call("pad", text, _all_axes(zeros)) if any(pair != (0, 0) for pair in zeros) else text


@rule("ConvTranspose")
def _conv_transpose(
    n: Node, x: Value, w: Value, bias: Value | None = None, *, group: int, auto_pad: str,
    kernel_shape: Any = None, strides: Any = None, dilations: Any = None, pads: Any = None,
    output_padding: Any = None, output_shape: Any = None,
) -> str:  # fmt: skip
    window = Window(x, filter_sizes(w, kernel_shape), strides, dilations, pads, auto_pad)
    cuts = []
    for i, (length, stride, span) in enumerate(zip(window.lengths, window.strides, window.spans, strict=True)):
        extra, (before, after) = output_padding[i] if output_padding else 0, window.pads[i]
        if output_shape or window.is_same:
            surplus: Amount = span + extra - stride
            if output_shape:
                surplus = _stretched(length, stride, span + extra - output_shape[i - window.rank])
            before = window.halves(_at_least_0(surplus))[0]
            after = _minus(surplus, before)
        cuts.append((before, _minus(after, extra)))
    return window.biased(_spread(window, window.filters(w), f"{w.size(1)} * {group}", cuts), bias)


@rule("MaxPool")
def _max_pool(
    n: Node, x: Value, *, kernel_shape: list[int], auto_pad: str,
    strides: Any = None, dilations: Any = None, pads: Any = None, ceil_mode: int = 0, storage_order: int = 0,
) -> list[str]:  # fmt: skip
    window = Window(x, kernel_shape, strides, dilations, pads, auto_pad)
    if not n.wants(1):
        return [window.pool("max_pool", x, ceil_mode)]
    both = n.let("pooled", window.pool("max_pool_with_argmax", x, ceil_mode, include_batch_in_index=True))
    if not storage_order:
        return [f"{both}[0]", f"{both}[1]"]
    order = [0, 1, *range(window.rank + 1, 1, -1)]
    by_columns = call("reshape", f"range(size({x}), dtype=int64)", [x.size(axis) for axis in order])
    return [f"{both}[0]", f"gather(reshape({call('transpose', by_columns, order)}, [-1]), {both}[1])"]


@rule("AveragePool")
def _average_pool(
    n: Node, x: Value, *, kernel_shape: list[int], auto_pad: str, count_include_pad: int,
    strides: Any = None, dilations: Any = None, pads: Any = None, ceil_mode: int = 0,
) -> str:  # fmt: skip
    window = Window(x, kernel_shape, strides, dilations, pads, auto_pad)
    if count_include_pad and any(window.overhangs(ceil_mode)) and set(window.dilations) != {1}:
        raise Unsupported("with dilations, ceil_mode and count_include_pad together")  # Runtimes disagree on these.
    return window.pool("avg_pool", x, ceil_mode, bool(count_include_pad))


@rule("LpPool")
def _lp_pool(
    n: Node, x: Value, *, kernel_shape: list[int], auto_pad: str, p: int,
    strides: Any = None, dilations: Any = None, pads: Any = None, ceil_mode: int = 0,
) -> str:  # fmt: skip
    window = Window(x, kernel_shape, strides, dilations, pads, auto_pad)
    window.pads = [
        (a, b + more if more else b) for (a, b), more in zip(window.pads, window.overhangs(ceil_mode), strict=True)
    ]
    return f"({window.pool('avg_pool', f'abs({x}) ** {p}', 0, True)} * {math.prod(kernel_shape)}) ** (1 / {p})"


def _over_image(function: str, x: Value, term: str | None = None) -> str:
    return call(function, term or x, f"range(2, rank({x}))" if x.shape is None else range(2, x.rank), keepdims=True)


rule("GlobalAveragePool")(lambda n, x: _over_image("reduce_mean", x))
rule("GlobalMaxPool")(lambda n, x: _over_image("reduce_max", x))
rule("GlobalLpPool")(lambda n, x, *, p: f"{_over_image('reduce_sum', x, f'abs({x}) ** {p}')} ** (1 / {p})")


@rule("MaxUnpool", sizing=[2])
def _max_unpool(
    n: Node, x: Value, indices: Value, shape: Value | None = None, *,
    kernel_shape: list[int], strides: Any = None, pads: Any = None,
) -> str:  # fmt: skip
    sizes = shape.static if shape else None
    if sizes is None:
        window = Window(x, kernel_shape, strides, None, pads, "NOTSET")
        axes = zip(window.lengths, window.strides, window.spans, window.pads, strict=True)
        sizes = spelled([x.size(0), x.size(1), *(_stretched(at, by, span - sum(pair)) for at, by, span, pair in axes)])
    empty = call("zeros", [f"reduce_prod({sizes})"], x.dtype)
    return call("reshape", f"scatter_elements({empty}, reshape({indices}, [-1]), reshape({x}, [-1]))", sizes)
