"""TfIdfVectorizer, which counts runs of tokens."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfl.graphio.importers.onnx.rules import Node, chosen, rule
from tfl.graphio.importers.onnx.values import Value, call


@rule("TfIdfVectorizer")
def _tf_idf_vectorizer(
    n: Node, x: Value, *, min_gram_length: int, max_gram_length: int, max_skip_count: int, mode: str,
    ngram_counts: Any, ngram_indexes: Any, pool_int64s: Any = None, pool_strings: Any = None, weights: Any = None,
) -> str:  # fmt: skip
    """It compares each run with every one of the pool, so its cost grows with the vocabulary."""
    pool = np.array(pool_strings, "T") if pool_strings else np.array(pool_int64s, x.dtype)
    rows, counts = n.let("rows", x.text if x.rank == 2 else f"{x}[None]"), []
    for length, grams in enumerate(np.split(pool, ngram_counts[1:]), 1):
        if not len(grams):
            continue
        known = n.writer.constant(f"{n.name}/grams", grams.reshape(-1, length))
        terms = [f"zeros([shape({rows})[0], {len(grams) // length}])"]
        is_counted = min_gram_length <= length <= max_gram_length
        for gap in range(1, 2 if length == 1 else max_skip_count + 2) if is_counted else ():
            starts = f"range(maximum(shape({rows})[1] - {(length - 1) * gap}, 0))"
            runs = f"gather({rows}, {starts}[:, None] + range({length}) * {gap}, axis=1)"
            terms.append(f"reduce_sum(cast(reduce_all({runs}[:, :, None] == {known}, -1), float32), 1)")
        counts.append(n.let("counts", call("add_n", terms)))
    found = chosen("the mode", mode, {"TF": "{}", "TFIDF": "{}", "IDF": "minimum({}, 1)"}).format(
        call("concat", counts, 1)
    )
    places = n.writer.constant(f"{n.name}/places", np.array(ngram_indexes, np.int64))
    result = f"transpose(unsorted_segment_sum(transpose({found}), {places}, {max(ngram_indexes) + 1}))"
    if weights and mode != "TF":
        result = f"({result} * {n.writer.constant(f'{n.name}/weights', np.array(weights, np.float32))})"
    return result if x.rank == 2 else f"{result}[0]"
