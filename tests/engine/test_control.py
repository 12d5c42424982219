import numpy as np
import pytest

from support import DEVICES, assert_close, error_of, finite_differences, run, session_of

BLOCKS = """
blocks:
  accumulate(state, x, scale=1):
    return: state + scale * x
  pair(state, x):
    return: state[1], state[0] + x[0] * x[1]
  cell(state, x):
    return: tanh(state @ w + x)
  rows(state, x):
    return: state + scan(accumulate, sin(x * state), x[0])[-1]
  small(state):
    return: state[1] < limit
  grow(state):
    return: state[0] + 1, state[1] * 1.5 + sin(state[1])
  square_it(x):
    return: x * x
  cosine(x):
    return: cos(x)
  choose(state, x):
    return: cond(reduce_sum(x) > 0, square_it, cosine, state + x)
  lookup(state, i):
    return: state + gather([1, 2], i)
  bump(x):
    return: assign_add(w, ones_like(w)) + x
  flip(x):
    return: reduce_any(bump(w) > 0)
  layer(x):
    v: variable(random_normal([]))
    return: x + v
  noisy(state, x):
    return: random_uniform([])
nodes:
  w: variable(constant([[0.5, -0.3], [0.2, 0.8]], float64))
  limit: 20
"""


def with_blocks(**nodes):
    return BLOCKS + "".join(f'  {name}: "{text}"\n' for name, text in nodes.items())


def value(expression, device, **nodes):
    return run(with_blocks(out=expression, **nodes), device=device, fetch=["out"])["out"]


@pytest.mark.parametrize("device", DEVICES)
class TestValues:
    def test_scan_stacks_states_and_passes_keywords_on(self, device):
        assert value("scan(accumulate, [1.0, 2.0, 3.0], 0, scale=2)", device).tolist() == [2, 6, 12]

    def test_scan_over_lists(self, device):
        first, second = value("scan(pair, [range(4), range(4) + 1], [1, 10])", device)
        assert (first.tolist(), second.tolist()) == ([10, 1, 12, 7], [1, 12, 7, 24])

    def test_scan_of_nothing(self, device):
        assert value("scan(accumulate, zeros([0, 2]), zeros([2]))", device).shape == (0, 2)

    @pytest.mark.parametrize(("start", "most"), [(1.0, "null"), (1.0, 2), (1.0, 0), (50.0, "null")])
    def test_while_loop(self, device, start, most):
        count, x = 0, start
        while x < 20 and count != most:
            count, x = count + 1, x * 1.5 + np.sin(x)
        result = value(f"while_loop(small, grow, [0, {start}], {most})", device)
        assert (result[0], result[1]) == (count, pytest.approx(x, rel=1e-5))

    def test_cond_runs_only_the_block_chosen(self, device):
        session = session_of(with_blocks(p="placeholder(bool, [])", out="cond(p, bump, square_it, w)"), device)
        assert session.run(["out", "w"], {"p": False})["w"][0, 0] == 0.5
        assert session.run(["out", "w"], {"p": True})["w"][0, 0] == 1.5

    def test_a_fault_counts_only_in_code_that_runs(self, device):
        graph = BLOCKS.replace("nodes:", "  risky(i):\n    return: gather([1, 2], i)\nnodes:")
        graph += "  i: placeholder(int32, [])\n  out: cond(i < 9, risky, square_it, i)\noutputs: [out]"
        assert run(graph, {"i": 10}, device) == {"out": 100}
        assert "index 5" in error_of(graph, {"i": 5}, device).message

    def test_a_fault_in_any_iteration_fails_the_step(self, device):
        assert "index 7" in error_of(with_blocks(out="scan(lookup, [0, 7, 1, 9], 0)"), device=device).message

    def test_each_iteration_draws_afresh(self, device):
        assert len(set(value("scan(noisy, range(20), 0.0)", device).tolist())) == 20


def test_repeat_gives_each_call_its_own_variables():
    results = run(with_blocks(out="repeat(layer, 3, 0.0)"), fetch=["out", "out.0.v", "out.1.v", "out.2.v", "out.1"])
    draws = [results[f"out.{i}.v"].item() for i in range(3)]
    assert len(set(draws)) == 3
    assert (results["out"], results["out.1"]) == (pytest.approx(sum(draws)), pytest.approx(sum(draws[:2])))


def test_a_body_is_compiled_once_however_long_the_loop():
    counts = []
    for length in (100, 300):
        session = session_of(
            with_blocks(x=f"zeros([{length}, 1, 2], float64)", out="gradients(scan(cell, x, x[0]), w)"), "opencl"
        )
        session.on_compile = lambda plan: counts.append(plan.segments[0].executable.kernels)
        session.run(["out"])
    assert counts[1] == counts[0]


@pytest.mark.parametrize(
    "expression",
    [
        "scan(cell, x, x[0])",
        "scan(rows, x, x[1])",
        "scan(choose, x, x[2])",
        "scan(pair, [x, cos(x)], [x[0], x[1]])[0]",
        "while_loop(small, grow, [0, reduce_sum(square(x @ w))], 8)[1]",
        "while_loop(small, grow, [0, reduce_sum(square(x))], 1)[1]",
        "cond(x[0, 0, 0] < 9, square_it, cosine, x @ w)",
    ],
)
def test_gradients_to_the_second_order(expression):
    graph = with_blocks(
        x="placeholder(float64, [4, 3, 2])",
        y=f"reduce_sum(sin({expression}))",
        dy="gradients(y, [x, w])",
        z="reduce_sum(square(dy[0])) + reduce_sum(sin(dy[1]))",
        dz="gradients(z, [x, w])",
    )
    feeds = {"x": np.random.default_rng(1).uniform(-0.5, 0.5, (4, 3, 2)), "w": np.array([[0.5, -0.3], [0.2, 0.8]])}
    session = session_of(graph)
    results = session.run(["dy", "dz"], feeds)
    for scalar in ("y", "z"):
        for name, gradient in zip(feeds, results[f"d{scalar}"], strict=True):

            def function(moved, name=name, scalar=scalar):
                return session.run([scalar], feeds | {name: moved})[scalar]

            expected = finite_differences(function, feeds[name], range(gradient.size))
            np.testing.assert_allclose(
                gradient.ravel(), expected, rtol=1e-5, atol=1e-6 * max(1, np.abs(expected).max())
            )
    assert_close(run(graph, feeds, "opencl", ["dy"])["dy"], results["dy"], 1e-9)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ({"out": "scan(accumulate, zeros([2, 3]), 0.0)"}, "float32 [] becomes float32 [3]"),
        ({"out": "while_loop(square_it, square_it, 2.0)"}, "needs one boolean"),
        ({"x": "1.0", "out": "gradients(while_loop(small, grow, [0, x])[1], x)"}, "maximum_iterations"),
        ({"out": "cond(global_step() > 0, square_it, reduce_sum, w)"}, "one shape"),
        ({"out": "scan(accumulate, [1], 0, scael=2)"}, "no parameter called scael"),
        ({"n": "placeholder(int32, [])", "out": "repeat(layer, n, 0.0)"}, "must be known while the graph is built"),
    ],
)
def test_mistakes(nodes, message):
    assert message in error_of(with_blocks(**nodes)).message


def test_sizes_may_choose_between_branches_of_different_shapes():
    graph = """
        blocks:
          thin(x): {return: "squeeze(x, 1)"}
          wide(x): {return: -x}
        nodes:
          x: placeholder(int32, [2, width])
          y: cond(width == 1, thin, wide, x)
    """
    assert run(graph, {"x": [[1], [2]]})["y"].tolist() == [1, 2]
    assert run(graph, {"x": [[1, 2], [3, 4]]})["y"].tolist() == [[-1, -2], [-3, -4]]
