"""ONNX files, with their structure or their bytes damaged."""

import functools

import numpy as np

from fuzzing.cases import Case
from fuzzing.mutations import damaged, sometimes

_NUMBERS = [0, 1, 2, 3, -1, -5, 2**40]
_COMMANDS = [
    ["validate", "m.onnx"],
    ["show", "m.onnx"],
    ["convert", "m.onnx", "-o", "m.yaml"],
    ["diff", "m.onnx", "sound.onnx"],
    ["optimize", "m.onnx", "-o", "o.onnx", "--verify", "--device", "numpy"],
    ["compare", "m.onnx", "sound.onnx", "--device", "numpy"],
]


@functools.cache
def _sound_model():
    from onnx import numpy_helper, parser

    model = parser.parse_model("""<ir_version: 9, opset_import: ["" : 18]>
    m (float[batch, 1, 4, 4] x) => (float[batch, 3] y) <int64[2] rows = {-1, 8}, int64[1] one = {1}> {
      c = Conv <pads = [1, 1, 1, 1], strides = [1, 1]> (x, w)
      p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
      t = Transpose <perm = [0, 2, 3, 1]> (p)
      f = Reshape (t, rows)
      m = ReduceMean <keepdims = 1> (f, one)
      d = Sub (f, m)
      g = Gemm <transB = 1> (d, v)
      y = Softmax <axis = 1> (g)
    }""")
    for name, shape in (("w", (2, 1, 3, 3)), ("v", (3, 8))):
        model.graph.initializer.append(numpy_helper.from_array(np.ones(shape, np.float32), name))
    return model


def _change(rng, graph):
    node, other, weight = rng.choice(graph.node), rng.choice(graph.node), rng.choice(graph.initializer)
    match rng.randrange(7):
        case 0:
            node.op_type = rng.choice([other.op_type, "If", "Loop", "Resize", "NonZero", "Nothing"])
        case 1 if node.input:
            node.input[rng.randrange(len(node.input))] = rng.choice([*other.output, weight.name, "", "nowhere"])
        case 2 if node.attribute:
            attribute = rng.choice(node.attribute)
            attribute.i, attribute.ints[:] = rng.choice(_NUMBERS), rng.choices(_NUMBERS, k=rng.randrange(5))
        case 3:
            node.attribute.extend(list(other.attribute))
        case 4:
            weight.dims[:] = rng.choices(_NUMBERS, k=rng.randrange(4))
        case 5:
            weight.data_type = rng.randrange(25)
        case _:
            del rng.choice([node.input, node.output, node.attribute])[-1:]


def onnx_case(rng):
    sound = _sound_model()
    model = type(sound).FromString(sound.SerializeToString())
    for _ in range(rng.choice([0, 1, 1, 2])):
        _change(rng, model.graph)
    data = model.SerializeToString()
    files = {"m.onnx": damaged(rng, data) if sometimes(rng, 0.3) else data, "sound.onnx": sound.SerializeToString()}
    return Case(files, rng.choice(_COMMANDS))
