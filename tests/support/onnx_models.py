"""Whole ONNX models for the tests and the benchmark."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
SENTENCE = "A dataflow graph says what to compute, and leaves it to the runtime to decide where and when. "


def with_random_weights(name, seed=0):
    """One of the onnx package's architectures, whose weights there are all one value."""
    graph, random = (model := onnx.load(LIGHT / f"light_{name}.onnx")).graph, np.random.default_rng(seed)
    shapes = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    fills = {node.output[0]: shapes[node.input[0]] for node in graph.node if node.op_type == "ConstantOfShape"}
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    scales = {name for node in nodes if node.op_type == "BatchNormalization" for name in node.input[1::3]}
    scales |= {node.input[0] for node in nodes if node.op_type == "Unsqueeze"}
    used = {name for node in nodes for name in node.input}
    weights = [tensor for tensor in graph.initializer if tensor.name in used]
    for key, shape in fills.items():
        if key in scales:
            values = random.uniform(0.4, 0.8, shape).astype(np.float32)
        else:  # Small enough that the activations keep their size from layer to layer.
            values = random.standard_normal(shape, np.float32) * float(max(np.prod(shape[1:]), 100) ** -0.5)
        weights.append(numpy_helper.from_array(values, key))
    inputs = [value for value in graph.input if value.name not in shapes]
    new = onnx.helper.make_graph(nodes, name, inputs, graph.output, weights)
    return onnx.helper.make_model(new, opset_imports=model.opset_import, ir_version=7)


def minilm(tokens=128, file="onnx/model.onnx"):
    """The published model's file, and the feeds for so many tokens of real text."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    path, vocabulary = (hf_hub_download("Xenova/all-MiniLM-L6-v2", name) for name in (file, "tokenizer.json"))
    tokenizer = Tokenizer.from_file(vocabulary)
    tokenizer.enable_truncation(tokens)
    tokenizer.enable_padding(length=tokens)
    text = tokenizer.encode(SENTENCE * 5)
    feeds = {"input_ids": text.ids, "attention_mask": text.attention_mask, "token_type_ids": text.type_ids}
    return Path(path), {name: np.array([values], np.int64) for name, values in feeds.items()}


def piper():
    """The published voice, and feeds that say "hello world" with its noise off."""
    from huggingface_hub import hf_hub_download

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path, settings = (Path(hf_hub_download("rhasspy/piper-voices", file)) for file in (name, f"{name}.json"))
    numbers = json.loads(settings.read_text("utf-8"))["phoneme_id_map"]
    ids = [numbers[phoneme][0] for phoneme in "_".join("^həlˈoʊ wˈɜːld$")]  # noqa: RUF001
    return path, {"input": np.int64([ids]), "input_lengths": np.int64([len(ids)]), "scales": np.float32([0, 1, 0])}


def kokoro():
    """The published voice, and feeds that say "hello world" in a made-up style."""
    from huggingface_hub import hf_hub_download

    path = Path(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    ids = np.int64([[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 0]])
    style = np.random.default_rng(0).standard_normal((1, 256), np.float32) * np.float32(0.1)
    return path, {"input_ids": ids, "style": style, "speed": np.float32([1])}


def in_onnxruntime(model, feeds):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    source = str(model) if isinstance(model, Path) else model.SerializeToString()
    return onnxruntime.InferenceSession(source, options).run(None, feeds)


def model_of(text, opset=18, **weights):
    """A model from ONNX's text form, which begins with the graph's inputs."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1, "com.microsoft": 1]> model '
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    return model
