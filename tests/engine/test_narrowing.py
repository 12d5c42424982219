"""Where one position of a result is used, products compute only that."""

import numpy as np
import pytest

from support import DEVICES

GRAPH = """
nodes:
  x: variable(random_normal([3, 7, 8]))
  mixed: layer_norm(x + attention(x, 2))
  out: tanh(dense(mixed, 8))
  picked: {picked}
outputs: [picked]
"""
PICKS = {
    "out[:, 0]": lambda out: out[:, 0],
    "out[1, 4]": lambda out: out[1, 4],
    "out[..., -1]": lambda out: out[..., -1],
}
PICKS["out[:, 2] + out[:, 3]"] = lambda out: out[:, 2] + out[:, 3]


@pytest.mark.parametrize("device", DEVICES[:2])
@pytest.mark.parametrize("picked", PICKS)
def test_the_values_are_those_of_the_whole(tfl, picked, device):
    whole = tfl("run", "g.yaml", "--json", "--fetch", "out", graph=GRAPH.format(picked=picked)).json["out"]
    found = tfl("run", "g.yaml", "--json", "--device", device).json["picked"]
    np.testing.assert_allclose(found, PICKS[picked](np.array(whole)), atol=1e-5)


def test_only_keys_and_values_are_computed_for_every_token(tfl):
    program = tfl("show", "g.yaml", "--emit", "program", graph=GRAPH.format(picked="out[:, 0]")).out
    assert program.count("[3, 7, 8] = dot(") == 2
    assert program.count("[3, 1, 8] = dot(") == 3
