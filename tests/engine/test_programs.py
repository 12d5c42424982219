"""Programs as data: their primitives, listing, verifier and signature."""

import gc
import pickle
import textwrap
import weakref

import numpy as np
import pytest

from support import graph_of, session_of
from tfl.devices.compiler.support import require_support
from tfl.engine.graph.tracer import Tracer
from tfl.engine.program.dtypes import BOOL, FLOAT32
from tfl.engine.program.ir import Program, Tensor, emit, emit_like
from tfl.engine.program.printer import program_text
from tfl.engine.program.registry import PRIMITIVES, Kind, Primitive, primitive
from tfl.engine.program.simplify import simplify
from tfl.engine.program.verifier import MalformedProgram, verify_program
from tfl.engine.runtime.lowering.signature import WHOLE
from tfl.engine.runtime.lowering.step_program import Mode, lower
from tfl.graphio.diagnostics import TflError


def program_of(text, **feeds):
    graph = graph_of(text)
    program = lower(graph, [graph.names["y"]], {graph.names[k]: v for k, v in feeds.items()}, Mode())[1]
    return simplify(Program(program.inputs[4:], program.outputs[:1]))


def test_a_listing_shows_types_attributes_bodies_and_nodes():
    graph = """
        nodes:
          x: placeholder(float32, [n, 2])
          sums: scan(add, x, constant([0.1, 2.0]))
          y: reduce_max(sums, 1)
    """
    assert program_text(program_of(graph, x=np.ones((3, 2), np.float32))) == textwrap.dedent("""\
        program {
          %0: float32[3, 2] = input
          %1: float32[2] = constant([0.1, 2.0])  # sums/constant_1
          %2: float32[2], %3: float32[3, 2] = scan(%1, %0, carried=1, sliced=1, length=3, reverse=False)  # sums
            body {
              %4: float32[2] = input
              %5: float32[2] = input
              %6: float32[2] = add(%4, %5)  # sums.return
              return %6, %6
            }
          %7: float32[3] = reduce(%3, kind=maximum, axes=[1])  # y
          return %7
        }
    """)


def _malformed():
    x, flags = Tensor(FLOAT32, (2, 3)), Tensor(BOOL, (2, 3))
    body = Program([row := Tensor(FLOAT32, (2,))], [row])
    loop = {"bodies": [body], "carried": 0, "sliced": 1, "length": 2, "reverse": False}
    return [x, flags], {
        "neither an input": x + x.like(),
        "wrong types": emit("add", [x, flags], FLOAT32, (2, 3)),
        "wrong shapes": emit("exp", [x], FLOAT32, (3, 2)),
        "slice.*wrong shapes": emit("slice", [x], FLOAT32, (2, 2), axis=1, start=2, step=1),
        "scan.*wrong shapes": emit("scan", [x], FLOAT32, (2, 2), **loop),
        "reduce.*attributes.*mean": emit("reduce", [x], FLOAT32, (2,), kind="mean", axes=(1,)),
        r"transpose.*attributes.*\[1, 0\]": emit("transpose", [x], FLOAT32, (3, 2), order=[1, 0]),
    }


@pytest.mark.parametrize("fault", _malformed()[1])
def test_the_verifier_names_a_fault(fault):
    inputs, results = _malformed()
    with pytest.raises(MalformedProgram, match=fault):
        verify_program(Program(inputs, [results[fault]]))


def test_a_primitive_is_its_name_and_every_one_has_a_kernel_and_a_derivative():
    add = pickle.loads(pickle.dumps(primitive("add")))
    assert add is PRIMITIVES["add"] and {"add": 1}[add] == 1 and repr(add) == "'add'"
    declared = [prim for prim in PRIMITIVES.values() if prim.attributes is not None]
    assert all(prim.reference or prim.specialize or prim.is_convolution for prim in declared)
    on_floats = [prim for prim in declared if prim.accepts and "f" in prim.accepts.kinds and not prim.compares]
    assert len(on_floats) > 30 and all(prim.gradient for prim in on_floats)


def test_one_declaration_makes_a_primitive_run_fold_differentiate_and_fall_back(monkeypatch):
    monkeypatch.setitem(PRIMITIVES, "roll", None)  # So that it is forgotten afterwards.
    monkeypatch.setattr("tfl.engine.program.primitives.cumsum", lambda x, axis: roll(x, 1))

    def roll(x, by):
        return emit_like("roll", x, x.shape, by=by)

    rules = {"reference": lambda out, x, by: np.roll(x, by), "gradient": lambda g, out, x, by: [roll(g, -by)]}
    Primitive("roll", Kind.ALONG_AXES, {"by": int}, **rules)
    nodes = {"x": "placeholder(float32, [3])", "y": "cumsum(x) * cumsum([1.0, 2.0, 3.0])", "slope": "gradients(y, x)"}
    for device in ("numpy", "cpu"):
        results = session_of(nodes, device).run(["y", "slope"], {"x": [1, 10, 100]})
        assert results["y"].tolist() == [300, 1, 20] and results["slope"].tolist() == [1, 2, 3]
    with pytest.raises(TflError, match=r"only numpy has: cumsum \(y/cumsum_1\)$"):
        require_support(program_of(nodes, x=np.ones(3, np.float32)))
    Primitive("roll", Kind.ALONG_AXES, {"by": int}, reference=rules["reference"])
    with pytest.raises(TflError, match="cannot go through roll, which has no derivative"):
        session_of(nodes).run(["slope"], {"x": [1, 10, 100]})


def test_a_plan_keeps_its_signature_as_plain_data_and_lets_its_tracer_go():
    session = session_of(
        {"n": "placeholder(int32, [])", "v": "variable([1, 2])", "y": "assign_add(v, gather(range(n), v[0]))"}
    )
    tracers = []
    session.on_compile = lambda plan: tracers.extend(
        weakref.ref(x)
        for x in gc.get_objects()
        if type(x) is Tracer and x.marks_kernels and x.nodes is session.graph.nodes
    )
    assert session.run(["y"], {"n": 3})["y"].tolist() == [2, 3]
    gc.collect()
    assert tracers and not any(tracer() for tracer in tracers)
    prepared = session.prepare([session.graph.names["y"]], session.conformed({"n": 3}))
    signature = pickle.loads(pickle.dumps(prepared.signature))
    assert signature.input_names == ["step", "seed", "share", "weight", "n", "v"] and signature.fixed == {"n": 3}
    results = prepared.plan.run(signature.arguments(0, 0, WHOLE, {"n": np.int32(3)}, [np.int32([7, 0])]))
    assert "index 7 is out of range" in signature.failure(results, {}).message
    session.state.variables.clear()  # The step is traced again for its initial values.
    assert session.run(["y"], {"n": 3})["y"].tolist() == [2, 3]
