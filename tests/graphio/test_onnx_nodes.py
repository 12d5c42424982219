"""ONNX's own node tests. Each passes, or is refused by name."""

import copy
import dataclasses
import random
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from support import COMPILED, DEVICES, ROOT, machine
from support.onnx_cases import check_case, node_cases
from tfl.engine.optimizer.onnx.passes import optimize_model
from tfl.engine.optimizer.passes import PASSES
from tfl.graphio.diagnostics import TflError
from tfl.graphio.importers.onnx.functions import all_nodes, has_body
from tfl.graphio.importers.onnx.ops import RULES


def _ops(case):
    return frozenset(node.op_type for node in all_nodes(case.model.graph.node))


def _passing(cases, device):
    passed, wrong = [], {}
    for case in cases:
        try:
            check_case(case, device)
            passed.append(case)
        except TflError as error:
            is_named = "of the type" in str(error) or any(op in str(error) for op in _ops(case))
            wrong |= {} if error.first.code == "unsupported" and is_named else {case.name: str(error)}
        except AssertionError as error:
            wrong[case.name] = str(error)[:300]
    assert wrong == {}
    return passed


def _documented():
    """The names under each heading of the guide's list."""
    text = (ROOT / "docs/importing.md").read_text("utf-8").partition("## Ops")[2].partition("\n## ")[0]
    return {part.partition("\n")[0]: set(re.findall(r"`([\w.]+)`", part)) for part in text.split("### ")[1:]}


def test_a_sample_of_every_op_on_numpy():
    groups = {}
    for case in node_cases().values():
        groups.setdefault(_ops(case), []).append(case)
    passed = _passing([case for group in groups.values() for case in group[::6]], "numpy")
    assert len(passed) > 300


@pytest.mark.parametrize("device", COMPILED)
def test_a_few_on_compiled_devices(device):
    names = [
        *("convtranspose_dilations", "maxpool_with_argmax_2d_precomputed_pads", "resize_upsample_scales_cubic"),
        *("scatternd_max", "bitshift_left_uint8", "lstm_with_peepholes", "if", "scan9_sum", "qlinearconv"),
    ]
    assert len(_passing([node_cases()[f"test_{name}"] for name in names], device)) == len(names)
    assert _passing(random.Random(device).sample(list(node_cases().values()), 8), device)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_all_of_them(device):
    passed = _passing(node_cases().values(), device)
    assert len(passed) >= 1950
    assert _documented()["Through their definitions"] & _standard_ops().keys() <= set().union(*map(_ops, passed))


def _standard_ops():
    return {schema.name: schema for schema in onnx.defs.get_all_schemas() if not schema.domain}


def test_the_guide_lists_what_is_covered():
    listed, schemas = _documented(), _standard_ops()
    assert listed["Directly"] == set(RULES)
    others = schemas.keys() - set(RULES)
    assert listed["Through their definitions"] & others <= {name for name in others if has_body(schemas[name])}
    assert not listed["Refused"] & (set(RULES) | listed["Through their definitions"])
    newest = int(re.search(r"as of opset (\d+)", (ROOT / "docs/importing.md").read_text("utf-8"))[1])
    unlisted = others - listed["Through their definitions"] - listed["Refused"]
    assert {name for name in unlisted if schemas[name].since_version <= newest} == set()


def _optimized(case):
    """With every input but the first as a constant, so that there is something to fold."""
    (inputs, expected), *_ = case.data_sets
    model = copy.deepcopy(case.model)
    for value, given in zip(model.graph.input[1:], inputs[1:], strict=True):
        tensor = given if isinstance(given, onnx.TensorProto) else onnx.numpy_helper.from_array(np.asarray(given))
        model.graph.initializer.append(tensor)
        model.graph.initializer[-1].name = value.name
    del model.graph.input[1:]
    model, _ = optimize_model(model, Path("model.onnx"), list(PASSES), (), machine("numpy"))
    onnx.checker.check_model(model)
    return dataclasses.replace(case, model=model, data_sets=[(inputs[:1], expected)])


@pytest.mark.parametrize("stride", [60, pytest.param(1, marks=pytest.mark.slow)])
def test_optimizing_keeps_their_values(stride):
    passed = _passing(list(node_cases().values())[::stride], "numpy")
    assert len(_passing(map(_optimized, passed), "numpy")) == len(passed)
