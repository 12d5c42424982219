import numpy as np
import pytest

from support import DEVICES, SAMPLES, assert_close, finite_differences, graph_of, run, session_of


def test_gradients_nest_to_any_order():
    nodes = {"x": "2.0", "d0": "x ** 4", **{f"d{n}": f"gradients(d{n - 1}, x)" for n in range(1, 6)}}
    assert list(run(nodes, fetch=[f"d{n}" for n in range(6)]).values()) == [16, 32, 48, 48, 24, 0]


@pytest.mark.parametrize("optimize", [True, False])
def test_equal_nodes_keep_their_own_gradients(optimize):
    nodes = {
        "x": "constant(3.0)",
        "a": "x * 1",
        "b": "x * 1",
        "same": "a",
        "y": "2 * a + 5 * b + 7 * same",
        "g": "gradients(y, [a, b, same, x])",
    }
    assert run(nodes, optimize=optimize)["g"] == [9, 5, 7, 14]


def test_no_path_gives_zeros():
    nodes = {
        "x": "ones([2])",
        "apart": "ones([3])",
        "g": "gradients(stop_gradient(x) + floor(x) + cast(argmax(x), float32), [x, apart])",
    }
    assert [g.tolist() for g in run(nodes)["g"]] == [[0, 0], [0, 0, 0]]


def test_a_variable_is_differentiated_at_the_value_that_was_read():
    nodes = {"v": "variable(3.0)", "bump": "assign_add(v, 1)", "y": "square(v, after=[bump])", "g": "gradients(y, v)"}
    assert run(nodes) == {"g": 8}


@pytest.mark.parametrize("device", DEVICES)
def test_guarded_branches_and_saturated_activations_stay_finite(device):
    nodes = {
        "x": "placeholder(float32, [4])",
        "guarded": "gradients(where(x > 0, rsqrt(where(x > 0, x, 1)), 0), x)",
        "saturated": "gradients(sigmoid(x) + softplus(x) + elu(x) + gelu(x, true) + tanh(x), x)",
    }
    results = run(nodes, {"x": [-300, 0, 4, 300]}, device)
    np.testing.assert_allclose(results["guarded"][:3], [0, 0, -1 / 16])
    np.testing.assert_allclose(results["saturated"][[0, 1, 3]], [0, 3.25, 3])


@pytest.mark.slow
def test_lenet_on_both_devices_and_by_finite_differences():
    text = (
        (SAMPLES / "lenet.yaml")
        .read_text()
        .replace("outputs:", "  slopes: gradients(loss, collection(variables))\noutputs:")
    )
    random = np.random.default_rng(0)
    feeds = {"image": random.uniform(0, 255, (8, 28, 28, 1)).astype(np.float32), "label": random.integers(0, 10, 8)}
    graph, exact = graph_of(text), session_of(text.replace("float32", "float64"))
    names = [node.name for node in graph.collection("variables")]
    weights = {name: value + 0.01 * (value.ndim == 1) for name, value in run(graph, fetch=names).items()}
    results = [run(graph, feeds | weights, device, ["loss", "slopes"]) for device in DEVICES]
    assert_close(list(results[1].values()), list(results[0].values()), 1e-4)
    assert len(names) == 8
    for i, name in enumerate(names):
        positions = np.argsort(-np.abs(results[0]["slopes"][i].ravel()))[[0, 3, 9]]

        def loss(value, name=name):
            return exact.run(["loss"], feeds | weights | {name: value})["loss"]

        expected = finite_differences(loss, weights[name].astype(np.float64), positions, 1e-7)
        for result in results:
            np.testing.assert_allclose(result["slopes"][i].ravel()[positions], expected, rtol=1e-3, atol=1e-5)
