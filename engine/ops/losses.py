"""Losses."""

from __future__ import annotations

import math

from tfl.engine.ops.indexing import as_indices
from tfl.engine.ops.networks import log_probabilities, probabilities
from tfl.engine.ops.registry import op
from tfl.engine.program import primitives as p
from tfl.engine.program.checks import check_range
from tfl.engine.program.dims import shapes_differ
from tfl.engine.program.dtypes import FLOATS
from tfl.engine.program.elementwise import cast, elementwise, equal, exp, log, same_type, select, typed
from tfl.engine.program.errors import normalize_axis, require
from tfl.engine.program.ir import Tensor

FAMILY = "Losses"


def _pair(labels: Tensor, logits: Tensor) -> list[Tensor]:
    require(not shapes_differ(labels.shape, logits.shape), "needs two tensors of one shape", labels, logits)
    return same_type(logits, labels, family=FLOATS)[::-1]


@op
def softmax_cross_entropy_with_logits(labels: Tensor, logits: Tensor, axis: int = -1) -> Tensor:
    """The cross-entropy of each example, where `labels` are probabilities along `axis`."""
    labels, logits = _pair(labels, logits)
    return _cross_entropy(labels, logits, normalize_axis(axis, logits))


@p.in_float32
def _cross_entropy(labels: Tensor, logits: Tensor, axis: int) -> Tensor:
    def gradient(g: Tensor, out: Tensor, labels: Tensor, logits: Tensor) -> list[Tensor]:
        g = p.reshape(g, p.kept_shape(logits.shape, [axis]))
        return [-g * log_probabilities(logits, axis), g * (probabilities(logits, axis) - labels)]

    result = -p.total(labels * log_probabilities(logits, axis), [axis])
    return p.composite("softmax_cross_entropy", result, [labels, logits], gradient)


@op
def sparse_softmax_cross_entropy_with_logits(labels: Tensor, logits: Tensor) -> Tensor:
    """The cross-entropy of each example, where `labels` are class numbers."""
    fits = logits.rank > 0 and not shapes_differ(labels.shape, logits.shape[:-1])
    require(fits, "needs one label for each row of logits", labels, logits)
    labels, logits, axis = as_indices(labels), typed(logits, FLOATS), logits.rank - 1
    check_range(labels, logits.shape[axis], "label")
    labels = p.counting_to(labels, logits.shape[axis])
    chosen = equal(p.reshape(labels, (*labels.shape, 1)), p.positions(logits.shape, axis, labels.dtype))

    def gradient(g: Tensor, out: Tensor, logits: Tensor, chosen: Tensor) -> list[Tensor]:
        return [p.reshape(g, (*g.shape, 1)) * (probabilities(logits, axis) - cast(chosen, logits.dtype))]

    result = p.total(select(chosen, -log_probabilities(logits, axis), 0), [axis])
    return p.composite("sparse_softmax_cross_entropy", result, [logits, chosen], gradient)


@op
def sigmoid_cross_entropy_with_logits(labels: Tensor, logits: Tensor) -> Tensor:
    """The cross-entropy of each element, where `labels` are probabilities."""
    labels, logits = _pair(labels, logits)
    positive = logits >= 0
    return select(positive, logits, 0) - logits * labels + elementwise("log1p", exp(select(positive, -logits, logits)))


@op
def log_poisson_loss(targets: Tensor, log_input: Tensor, compute_full_loss: bool = False) -> Tensor:
    """The negative log-likelihood of counts. The full loss adds Stirling's approximation of the constant term."""
    targets, log_input = _pair(targets, log_input)
    loss = exp(log_input) - log_input * targets
    if not compute_full_loss:
        return loss
    small = (targets >= 0) & (targets <= 1)
    counts = select(small, 1, targets)
    return loss + select(small, 0, counts * log(counts) - counts + 0.5 * log(2 * math.pi * counts))


@op
@p.in_float32
def l2_loss(t: Tensor) -> Tensor:
    """Half the sum of the squares."""
    x = typed(t, FLOATS)
    return p.total(x * x) * 0.5
