"""What the benchmark times, and tfl's side of it."""

import json
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).parent
WORKLOADS = ["mlp", "lenet", "resnet", "lstm", "gpt"]
LARGE = ["alexnet", "overfeat", "googlenet"]
BEYOND = [("attention", False), ("attention", True), ("recommender", True)]  # What the small workloads leave out.
ARCHITECTURES = "bvlc_alexnet densenet121 inception_v1 inception_v2 resnet50 shufflenet squeezenet vgg19 zfnet512"
IMPORTED = [*ARCHITECTURES.split(), "minilm", "minilm int8"]
_IMAGES = [16, 28, 28, 128]
_FILTERS = "variable(random_normal([3, 3, 128, 128]))"
# A name, the op for the peer, tfl's expression, the inputs' shapes, and any weights.
SINGLE_OPS = [
    ("softmax 1024 x 1000", "softmax", "softmax(a)", [[1024, 1000]], None),
    *((f"matmul {n}", "matmul", "a @ b", [[n, n]] * 2, None) for n in (64, 128, 256, 512, 1024, 2048)),
    ("sum of 4M", "sum", "reduce_sum(a)", [[2048, 2048]], None),
    ("row sums", "row sums", "reduce_sum(a, 1)", [[2048, 2048]], None),
    ("column sums", "column sums", "reduce_sum(a, 0)", [[2048, 2048]], None),
    ("conv2d", "conv", "conv2d(a, w, 1, SAME)", [_IMAGES], _FILTERS),
    ("conv2d input gradient", "conv input gradient", "conv2d_transpose(a, w, shape(a), 1, SAME)", [_IMAGES], _FILTERS),
    (
        "conv2d filter gradient",
        "conv filter gradient",
        "gradients(conv2d(a, w, 1, SAME) * b, w)",
        [_IMAGES] * 2,
        _FILTERS,
    ),
    (
        "depthwise conv2d",
        "depthwise",
        "depthwise_conv2d(a, w, 1, SAME)",
        [_IMAGES],
        "variable(random_normal([3, 3, 128, 1]))",
    ),
]


@dataclass
class Case:
    name: str
    group: str
    graph: str
    model: str | None = None
    op: str | None = None
    training: bool = False
    adam: bool = True
    inputs: dict = field(default_factory=dict)
    weights: dict = field(default_factory=dict)
    onnx: bytes = b""
    size: int = 0  # Parameters.


def all_cases():
    for model in WORKLOADS + LARGE:
        text = (
            HERE / f"graphs/{model}.yaml" if model in WORKLOADS else HERE.parents[1] / f"samples/{model}.yaml"
        ).read_text()
        for training in (False, True):
            name, group = (
                f"{model} {'train' if training else 'forward'}",
                "workloads" if model in WORKLOADS else "large",
            )
            yield Case(name, group, text, model, training=training, adam=model in WORKLOADS)
    for model, training in BEYOND:
        text = (HERE / f"graphs/{model}.yaml").read_text()
        yield Case(f"{model} {'train' if training else 'forward'}", "beyond", text, model, training=training)
    for model in IMPORTED:
        yield Case(f"{model} onnx", "quantized" if "int8" in model else "imported", "", model)
    for name, op, expression, shapes, weights in SINGLE_OPS:
        nodes = {letter: f"placeholder(float32, {shape})" for letter, shape in zip("ab", shapes, strict=False)}
        yield Case(
            name, "ops", json.dumps({"nodes": nodes | {"out": expression} | ({"w": weights} if weights else {})}), op=op
        )


def _import(case):
    """The published MiniLM on 128 tokens, or one of the onnx package's networks with random weights, on one image."""
    sys.path.append(str(HERE.parent))
    from support.onnx_models import minilm, with_random_weights
    from tfl.graphio.models import read_document

    if case.model.startswith("minilm"):
        path, case.inputs = minilm(128, f"onnx/model{'_quantized' * ('int8' in case.model)}.onnx")
        case.onnx = path.read_bytes()
    else:
        case.onnx = with_random_weights(case.model).SerializeToString()
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(case.onnx)
        return read_document(path)


class Tfl:
    def __init__(self, device="auto", precision="float32"):
        self.device, self.precision = device, precision

    def step(self, case, exact=False):
        """The step that `tfl bench` times. It also gives the case its inputs and weights."""
        from tfl.devices.discovery import Machine
        from tfl.engine.graph.build import build_graph
        from tfl.engine.graph.objective import build_objective
        from tfl.engine.runtime.lowering.step_program import Mode
        from tfl.engine.runtime.session import Session
        from tfl.engine.tools.synthetic_inputs import generate_inputs
        from tfl.engine.training.steps import TrainingStep
        from tfl.graphio.diagnostics import SourceFile
        from tfl.graphio.importers.formats import WEIGHTS
        from tfl.graphio.syntax.document import parse_document

        graph = build_graph(parse_document(SourceFile(case.name, case.graph)) if case.graph else _import(case))
        machine = Machine(self.device, precision=self.precision)
        self.session = session = Session(graph, machine, expected_steps=10_000)
        objective = build_objective(graph) if case.training else None
        fetches = objective.all_fetches if objective else [graph.names[graph.outputs[0]]]
        feeds = generate_inputs(graph, fetches, session.conformed(case.inputs), {}, Mode(case.training), 0)
        case.inputs, case.weights = {ref.name: value for ref, value in feeds.items()}, session.values()
        case.size = sum(w.size for w in (*case.weights.values(), *graph.document.unsaved.get(WEIGHTS, {}).values()))
        if objective is None:
            return lambda: session.evaluate(fetches, feeds)[0]
        update = TrainingStep(session, objective)
        return lambda: update(feeds)["loss"]
