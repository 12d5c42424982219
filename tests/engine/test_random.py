import math
import tracemalloc

import numpy as np
import pytest

from support import assert_close, run, session_of
from tfl.engine.program import blockwise
from tfl.engine.program.ir import Instr, Tensor, kernel_for

COUNT = 40_000


def test_a_long_draw_that_numpy_makes_in_blocks_is_the_same_as_a_kernels():
    nodes = {"y": "random_uniform([3, 100001])"}
    assert np.array_equal(run(nodes)["y"], run(nodes, device="cpu")["y"])


def normal_cdf(x):
    return (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def truncated_cdf(x):
    return (normal_cdf(x) - normal_cdf(-2)) / (normal_cdf(2) - normal_cdf(-2))


DISTRIBUTIONS = {
    f"random_uniform([{COUNT}], -1, 3)": lambda x: (x + 1) / 4,
    f"random_uniform([{COUNT}], dtype=float64)": lambda x: x,
    f"random_uniform([{COUNT}], dtype=float16)": lambda x: x,
    f"random_normal([{COUNT}], 1, 2)": lambda x: normal_cdf((x - 1) / 2),
    f"random_normal([{COUNT}], dtype=float64)": normal_cdf,
    f"truncated_normal([{COUNT}], 1, 2)": lambda x: truncated_cdf((x - 1) / 2),
    "glorot_uniform([5, 4, 40, 50])": lambda x: x / (2 * math.sqrt(6 / 1800)) + 0.5,
    "he_normal([200, 200])": lambda x: truncated_cdf(x / math.sqrt(2 / 200) * 0.8796256610),
}


@pytest.mark.parametrize("expression", DISTRIBUTIONS)
def test_distributions_by_kolmogorov_smirnov(expression):
    draws = run({"x": expression})["x"].ravel().astype(np.float64)
    ranks = DISTRIBUTIONS[expression](np.sort(draws))
    assert np.abs(ranks - np.arange(COUNT) / COUNT).max() < 1.95 / math.sqrt(COUNT)  # p = 0.001
    assert ranks[0] >= 0 and ranks[-1] <= 1
    assert abs(np.corrcoef(draws[1:], draws[:-1])[0, 1]) < 0.02


def test_integers_and_categories():
    nodes = {
        "whole": f"random_uniform([{COUNT}], -2, 3, int32)",
        "drawn": f"categorical(broadcast_to(log([1.0, 0.0, 3.0]), [{COUNT}, 3]))",
    }
    results = run(nodes)
    np.testing.assert_allclose(np.bincount(results["whole"] + 2) / COUNT, [0.2] * 5, atol=0.01)
    np.testing.assert_allclose(np.bincount(results["drawn"]) / COUNT, [0.25, 0, 0.75], atol=0.01)


def test_dropout_acts_only_in_training_and_its_gradient_uses_the_same_mask():
    nodes = {"x": f"ones([{COUNT}])", "kept": "dropout(x, 0.2)", "slope": "gradients(kept, x)"}
    assert (run(nodes, fetch=["kept"])["kept"] == 1).all()
    results = run(nodes, fetch=["kept", "slope"], training=True)
    assert set(results["kept"].tolist()) == {0, 1.25}
    assert (results["kept"] == 0).mean() == pytest.approx(0.2, abs=0.01)
    np.testing.assert_array_equal(results["slope"], results["kept"])


def test_devices_agree():
    nodes = {f"x{i}": text.replace(str(COUNT), "37") for i, text in enumerate(DISTRIBUTIONS)}
    nodes |= {
        "whole": "random_uniform([3, 7], -9, 9, int64)",
        "kept": "dropout(ones([19]), 0.5)",
        "drawn": "categorical(zeros([9, 5]))",
    }
    expected = run(nodes, training=True)
    assert_close(list(run(nodes, device="opencl", training=True).values()), list(expected.values()), 2e-5)


def test_a_draw_depends_on_the_seed_the_name_and_the_step_and_on_nothing_else():
    def draw(nodes, **options):
        return run(nodes, fetch=["a"], **options)["a"].tolist()

    plain = draw({"a": "random_normal([4])"})
    assert draw({"z": "random_normal([9])", "a": "random_normal([2, 2])"}, optimize=False) == [plain[:2], plain[2:]]
    assert draw({"a": "random_normal([4])"}, seed=1) != plain
    assert draw({"b": "random_normal([4])", "a": "b"}) != plain
    assert draw({"b": "random_normal([4], seed=3)", "a": "b"}) == draw({"a": "random_normal([4], seed=3)"})
    assert all(draw({"a": "random_normal([4]) - random_normal([4])"}))
    session = session_of({"a": "random_normal([4])"})
    assert session.run(["a"])["a"].tolist() == plain != session.run(["a"])["a"].tolist()


def test_threefry_gives_the_published_answers():
    """The known-answer vectors of Random123 for Threefry-2x32 with 20 rounds."""
    kernel = kernel_for(Instr("threefry", [], [Tensor(np.dtype("uint32"), (3,))], {}))
    words = np.array(
        [
            [0, 2**32 - 1, 0x13198A2E],
            [0, 2**32 - 1, 0x03707344],
            [0, 2**32 - 1, 0x243F6A88],
            [0, 2**32 - 1, 0x85A308D3],
        ],
        np.uint32,
    )
    assert kernel(*words).tolist() == [0x6B200159, 0x1CB996FC, 0xC4923A9C]


@pytest.mark.parametrize("draw", ["he_normal", "random_normal", "glorot_uniform"])
def test_large_initial_values_are_drawn_in_blocks_with_the_same_bits(monkeypatch, draw):
    monkeypatch.setattr(blockwise, "_BLOCK", 1000)
    nodes = {"drawn": f"{draw}([301, 333])", "w": "variable(drawn)"}
    session = session_of(nodes)
    tracemalloc.start()
    try:
        initial, peak = session.values()["w"], tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(initial, session.run(["drawn"])["drawn"])
    assert peak < 2 * initial.nbytes
