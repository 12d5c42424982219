"""Checkpoints are written and read a piece at a time."""

import tracemalloc

import numpy as np
import safetensors.numpy

from tfl.graphio.data.checkpoints import Checkpoint, read_checkpoint, write_checkpoint
from tfl.graphio.data.outputs.results import write_safetensors
from tfl.graphio.data.tensors.floats import bfloat16


def test_a_file_has_the_bytes_that_the_library_writes(folder):
    values = np.random.default_rng(0).integers(0, 100, (3, 5))
    kinds = [*"?bBhHiIqQefd", bfloat16()]
    arrays = {f'é"{-i}': values.astype(kind) for i, kind in enumerate(kinds)}
    arrays |= {"turned": values.T, "one": np.array(1.5), "none": np.zeros((0, 2)), "big": values.astype(">f4")}
    arrays["long"] = np.broadcast_to(np.arange(3, dtype=np.int8), (2**19 + 1, 3))
    for metadata in (None, {"tfl": 'a "b"\n'}):
        write_safetensors("a.safetensors", arrays, metadata)
        expected = safetensors.numpy.save({name: np.asarray(x, order="C") for name, x in arrays.items()}, metadata)
        assert (folder / "a.safetensors").read_bytes() == expected


def test_saving_copies_nothing_and_restoring_holds_one_copy(folder):
    weights = np.arange(2**22 + 3, dtype=np.float32)
    tracemalloc.start()
    try:
        write_checkpoint("a.safetensors", Checkpoint({"w": weights}, {"step": 1}))
        assert tracemalloc.get_traced_memory()[1] < weights.nbytes / 4
        restored = read_checkpoint("a.safetensors").tensors["w"]
        assert tracemalloc.get_traced_memory()[1] < weights.nbytes * 1.25
    finally:
        tracemalloc.stop()
    (folder / "a.safetensors").write_bytes(b"")
    np.testing.assert_array_equal(restored, weights)
