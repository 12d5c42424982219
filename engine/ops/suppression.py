"""Greedy non-maximum suppression, on the host."""

from __future__ import annotations

import numpy as np

from tfl.engine.program.dtypes import Array


def kept_boxes(boxes: Array, scores: Array, most: int, overlap: Array, least: Array) -> list[int]:
    """Best first. Of equal scores, the earlier box wins."""
    candidates = np.flatnonzero(scores > least)
    candidates = candidates[np.argsort(-scores[candidates], kind="stable")]
    corners = boxes[candidates].astype(np.promote_types(boxes.dtype, np.float32)).reshape(-1, 2, 2)
    low, high = corners.min(1), corners.max(1)
    kept: list[int] = []
    left = np.arange(len(candidates))
    with np.errstate(all="ignore"):
        areas = (high - low).prod(1)
        while len(left) and len(kept) < most:
            best, left = left[0], left[1:]
            kept.append(int(candidates[best]))
            shared = np.maximum(np.minimum(high[best], high[left]) - np.maximum(low[best], low[left]), 0).prod(1)
            # Boxes with no area give NaN, and so overlap nothing.
            left = left[~(shared / (areas[best] + areas[left] - shared) > overlap)]
    return kept
