"""The counts of benchmarks/varying_lengths.py, on small models."""

import numpy as np
import pytest
from benchmarks.varying_lengths import by_calling, by_carrying, by_looping, train_on_lengths

DEVICES = ["numpy", pytest.param("cpu", marks=pytest.mark.slow), pytest.param("opencl", marks=pytest.mark.slow)]


@pytest.mark.parametrize("device", DEVICES)
def test_training_on_many_lengths_compiles_once(device):
    lengths = np.random.default_rng(0).permutation(np.arange(1, 21)).tolist()
    assert train_on_lengths(device, lengths, depth=1)[1] == 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_growing_cache_compiles_at_most_four_times(device):
    texts, counts = zip(
        *(way(device, 40, depth=2, width=16) for way in (by_carrying, by_calling, by_looping)), strict=True
    )
    assert len(texts[0]) == 40 and len(set(texts[0])) > 1
    assert texts[0] == texts[1] == texts[2]
    assert min(counts) >= 1 and max(counts) <= 4
