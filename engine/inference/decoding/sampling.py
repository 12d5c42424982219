"""Draws the next token from its scores."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tfl.engine.inference.decoding.search import largest
from tfl.engine.program.dtypes import Array

_FIRST_LOOK = 256  # Tokens. The likeliest few mostly hold top_p, and sorting a whole vocabulary is slow.


class Sampling(NamedTuple):
    """In the order in which they apply, which is that of transformers."""

    temperature: float = 0  # 0 takes the likeliest token.
    top_k: int = 0  # Only so many of the likeliest, unless it is 0.
    top_p: float = 1  # Of those, the fewest whose probabilities add up to this.
    min_p: float = 0  # Of those, the ones that have at least this share of the likeliest's probability.

    def choose(self, scores: Array, random: np.random.Generator) -> int:
        if not self.temperature:
            return int(scores.argmax())
        tokens, weights = self.candidates(scores)
        totals = np.cumsum(weights)
        return int(tokens[min(np.searchsorted(totals, random.random() * totals[-1], "right"), len(tokens) - 1)])

    def candidates(self, scores: Array) -> tuple[Array, Array]:
        """The tokens that may be drawn, and numbers in proportion to their probabilities."""
        tokens = largest(scores, self.top_k) if self.top_k else np.arange(len(scores))
        with np.errstate(over="ignore"):
            weights = np.exp((scores[tokens].astype(np.float64) - scores.max()) / self.temperature)
        if self.top_p < 1:
            wanted, order = self.top_p * weights.sum(), largest(weights, _FIRST_LOOK)
            order = order if weights[order].sum() >= wanted else largest(weights, len(weights))
            kept = order[: np.searchsorted(np.cumsum(weights[order]), wanted) + 1]
            tokens, weights = tokens[kept], weights[kept]
        is_kept = (weights >= self.min_p) & (weights > 0)
        return tokens[is_kept], weights[is_kept]
