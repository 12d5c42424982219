"""Variables written inside loops, and updates that run after the optimizer. Python loops are the oracle."""

from pathlib import Path

import numpy as np
import pytest

from support import DEVICES, assert_close, error_of, run, session_of

BLOCKS = """
    blocks:
      tally(state, x):
        return: state + assign_add(v, x)
      rows(state, x):
        return: scan(tally, x, state)[-1]
      if_positive(state, x):
        return: cond(x > 0, bump, identity, state)
      bump(x):
        return: x + assign_add(v, 1)
      small(state):
        return: v < 10
      counting(state):
        return: assign_add(v, 1) < 5
      grow(state):
        return: state + assign(v, v * 2)
      race(state, x):
        return: assign(v, x) + assign(v, state)
      scaled(state, x):
        early: state * v
        return: identity(early + v * x, after=[assign_add(v, 1, after=[early])])
      descend(state, x):
        return: minimize(square(v - x), momentum, learning_rate=0.1)
    nodes:
      v: variable(1.0)
"""


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("expression", "out", "v"),
    [
        ("scan(tally, [1.0, 2.0, 3.0], 0)", [2, 6, 13], 7),
        ("scan(tally, zeros([0]), 0)", [], 1),
        ("scan(tally, [1.0], 0, after=[assign(v, 5)])", [6], 6),
        ("identity(v * 10, after=[scan(tally, [1.0, 2.0], 0)])", 40, 4),
        ("scan(rows, [[1.0, 2.0], [3.0, 4.0]], 0)", [6, 24], 11),
        ("scan(if_positive, [1.0, -1.0, 1.0], 0.0)", [2, 2, 5], 3),
        ("while_loop(small, grow, 0)", 30, 16),
        ("while_loop(counting, negative, 1.0)", -1, 5),
        # The states are 1 * 1 + 2 * 2 = 5 and 5 * 2 + 3 * 3 = 19. Each use of v counts: 2 * (1 + 2) + 5 + 3.
        ("gradients(scan(scaled, [2.0, 3.0], 1.0)[-1], v)", 14, 3),
    ],
)
def test_each_iteration_sees_the_write_before_it(expression, out, v, device):
    results = run(f"{BLOCKS}      out: {expression}", device=device, fetch=["out", "v"])
    assert (results["out"].tolist(), results["v"]) == (out, v)


@pytest.mark.parametrize("expression", ["scan(race, [1.0], 0.0)", "scan(tally, [1.0], 0) + assign(v, 2)"])
def test_unordered_writes_are_refused(expression):
    assert error_of(f"{BLOCKS}      out: {expression}").code == "write-conflict"


def test_an_optimizer_in_a_loop_takes_the_steps_that_it_takes_outside():
    looped = session_of(f"{BLOCKS}      out: scan(descend, [3.0, 3.0, 3.0], 0.0)")
    plain = session_of(f"{BLOCKS}      out: descend(0.0, 3.0)")
    expected = np.array([plain.run(["out"])["out"] for _ in range(6)])
    assert_close(np.concatenate([looped.run(["out"])["out"] for _ in range(2)]), expected)


def trained(tfl, graph, name, *flags, optimize=False):
    if optimize:
        assert tfl("optimize", "g.yaml", "-o", "new.yaml", "--verify", graph=graph).code == 0
        Path("new.yaml").replace("g.yaml")
    outcome = tfl("train", "g.yaml", "--out", "run", *flags, graph=None if optimize else graph)
    assert outcome.code == 0, outcome.err
    return tfl("run", "g.yaml", "--restore", "run", "--fetch", name, "--json").json[name], outcome.err


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_batch_norm_keeps_its_averages_inside_a_loop(tfl, device, optimize):
    graph = """
        blocks:
          cell(h, x):
            n: batch_norm(x, momentum=0.5)
            again: batch_norm(x * 2, momentum=0.5, scope=n)
            return: h + n + again
        nodes:
          hs: scan(cell, [[[1.0], [3.0]], [[5.0], [7.0]]], zeros([2, 1]))
          loss: reduce_mean(square(hs))
        train: {loss: loss, steps: 1}
    """
    expected = 0
    for mean in (2, 4, 6, 12):
        expected = (expected + mean) / 2
    assert trained(tfl, graph, "hs.n.mean", "--device", device, optimize=optimize)[0] == [expected]


CLIPPED = """
    nodes:
      w: variable(0.0)
      loss: square(w - 3)
      clip: assign(w, minimum(w, 1), collections=[updates]{after})
    outputs: [loss]
    train: {{loss: loss, optimizer: {{name: sgd, learning_rate: 0.25}}, steps: 1}}
"""


@pytest.mark.parametrize("optimize", [False, True])
def test_an_update_runs_after_the_optimizer_as_the_help_advises(tfl, optimize):
    refusal = tfl("train", "g.yaml", "--out", "refused", graph=CLIPPED.format(after=""))
    advice = refusal.err.partition("give clip ")[2].split()[0]
    assert (refusal.code, advice) == (1, "after=[train/optimizer]")
    assert trained(tfl, CLIPPED.format(after=f", {advice}"), "w", optimize=optimize)[0] == 1  # And not 1.5, or 0.


def test_an_update_waits_for_the_phase_that_it_names(tfl):
    graph = """
        nodes:
          w: variable(0.0)
          u: variable(0.0)
          first: square(u - 1)
          second: square(w - 3)
          clip: assign(w, minimum(w, 1), collections=[updates], after=[train/optimizer_2])
        outputs: [first]
        train:
          phases: [{loss: first}, {loss: second, optimizer: {name: sgd, learning_rate: 0.25}}]
          steps: 1
    """
    assert trained(tfl, graph, "w")[0] == 1
    assert "no optimizer called" in tfl("validate", "g.yaml", graph=graph.replace("_2", "_3")).err
    circular = graph.replace("square(w - 3)", "square(w - 3, after=[train/optimizer_2])")
    assert "runs after its optimizer" in tfl("validate", "g.yaml", graph=circular).err


def test_an_update_that_never_runs_gets_a_warning_whose_advice_works(tfl):
    graph = """
        blocks:
          copy(v):
            kept: variable(0.0, trainable=false)
            update: assign(kept, v, collections=[updates])
            return: update
        train: {loss: loss, steps: 1}
        outputs: [loss]
        nodes:
          w: variable(3.0)
          loss: square(w)
          shadow: copy(w)
    """
    kept, said = trained(tfl, graph, "shadow.kept")
    assert kept == 0 and "shadow.update never runs" in said and "never runs" in tfl("validate", "g.yaml").err
    mended = f"{graph}      run_it:{said.partition('run_it:')[2].splitlines()[0]}"
    outcome = tfl("train", "g.yaml", "--out", "mended", graph=mended)
    assert "never runs" not in outcome.err
    assert tfl("run", "g.yaml", "--restore", "mended", "--fetch", "shadow.kept", "--json").json == {"shadow.kept": 3}


@pytest.mark.parametrize(("minimized", "is_hidden"), [("total", True), ("loss", False)])
def test_a_metric_that_the_name_loss_hides_gets_a_warning(tfl, minimized, is_hidden):
    graph = f"""
        nodes: {{w: variable(3.0), loss: square(w), total: loss + abs(w)}}
        train: {{loss: {minimized}, metrics: [loss], steps: 1}}
    """
    assert ("loss is not reported" in trained(tfl, graph, "w")[1]) == is_hidden
