"""SavedModels that TensorFlow and Keras write, against their own results."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from support import DEVICES, assert_close, session_of
from tfl.engine.graph.build import build_graph
from tfl.graphio.models import read_document

_random = np.random.default_rng(2)


@pytest.fixture(scope="module")
def tf():
    return pytest.importorskip("tensorflow")


def _convolutional(layers):
    x = layers.Input((9, 8, 3), name="x")
    y = layers.MaxPooling2D()(layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(4, 3)(x))))
    return x, layers.Flatten()(layers.Dropout(0.3)(y)), _random.standard_normal((3, 9, 8, 3), np.float32)


def _recurrent(layers):
    x = layers.Input((None,), dtype="int32", name="x")
    y = layers.LSTM(5, return_sequences=True)(layers.Embedding(12, 4, mask_zero=True)(x))
    return x, layers.GRU(4)(y), np.int32([[3, 4, 5, 0, 0], [1, 2, 3, 4, 11]])


def _attentive(layers):
    x = layers.Input((6, 8), name="x")
    y = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True))
    return x, layers.GlobalAveragePooling1D()(y), _random.standard_normal((3, 6, 8), np.float32)


def _exported(tf, network, folder):
    import keras

    keras.utils.set_random_seed(0)
    x, features, example = network(keras.layers)
    model = keras.Model(x, keras.layers.Dense(3)(features))
    for weight in model.weights:
        weight.assign_add(_random.uniform(0, 0.2, weight.shape))
    model.export(str(folder), verbose=False)
    return model, example


@pytest.mark.oracle
@pytest.mark.parametrize("network", [_convolutional, _recurrent, _attentive])
def test_keras_models_and_their_gradients(tf, tfl, network):
    model, x = _exported(tf, network, "exported")
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.square(y := model(x)))
    for device in DEVICES:
        found = session_of(build_graph(read_document("exported")), device).run(["output_0"], {"x": x})
        assert_close(found["output_0"], y.numpy(), 1e-4)
    summary = tfl("show", "exported", "--json").json
    assert summary["trainable_parameters"] == sum(np.prod(weight.shape) for weight in model.trainable_weights)
    assert tfl("convert", "exported", "-o", "m.yaml").code == 0
    with open("m.yaml", "a") as file:
        file.write("  slopes: gradients(reduce_sum(square(output_0)), collection(trainable_variables))\n")
    slopes = session_of(build_graph(read_document("m.yaml"))).run(["slopes"], {"x": x})["slopes"]
    expected = tf.linalg.global_norm([*map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_weights))])
    np.testing.assert_allclose(np.sqrt(sum((slope**2).sum() for slope in slopes)), expected, 1e-4)


@pytest.mark.oracle
def test_a_recurrent_one_is_fine_tuned(tf, tfl):
    _exported(tf, _recurrent, "exported")
    x = _random.integers(1, 12, (300, 5), np.int32)
    np.savez("data.npz", x=x, label=x[:, -1] % 3)
    tfl("convert", "exported", "-o", "m.yaml")
    with open("m.yaml", "a") as file:
        file.write(
            "  label: placeholder(int32, [batch])\n"
            "  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(label, output_0))\n"
            "  right: accuracy(label, output_0)\n"
            'train: {loss: loss, metrics: [right], epochs: 20, data: {x: "data.npz:x", label: "data.npz:label"},\n'
            "  optimizer: {name: adam, learning_rate: 0.03}}\n"
        )
    assert tfl("train", "m.yaml", "--json", "--device", "numpy").json["metrics"]["right"] > 0.95


@pytest.mark.oracle
def test_signatures_and_written_variables(tf, tfl):
    module = tf.Module()
    module.total, spec = tf.Variable([1.0, 2.0], trainable=False), [tf.TensorSpec([2], name="x")]
    add = tf.function(lambda x: {"sum": module.total.assign_add(x), "rolled": tf.roll(x, 1, 0)}, input_signature=spec)
    scale = tf.function(lambda x: {"y": tf.math.cumprod(x * module.total)}, input_signature=spec)
    tf.saved_model.save(module, "m", {"serving_default": add, "scale": scale})
    steps = tfl("run", "m", "--feed", "x=[3, 4]", "--steps", 2, "--json").lines
    assert steps == [{"rolled": [4, 3], "sum": [4, 6]}, {"rolled": [4, 3], "sum": [7, 10]}]
    assert tfl("run", "m", "--feed", "scale/x=[3, 4]", "--fetch", "scale/y", "--json").json == {"scale/y": [3, 24]}
    assert tfl("validate", "m", "--strict").code == 0
    for name in ("variables.index", "variables.data-00000-of-00001"):
        data = Path("m/variables", name).read_bytes()
        Path("m/variables", name).write_bytes(data[:4])
        assert "is damaged" in tfl("show", "m").err
        Path("m/variables", name).write_bytes(data)
    shutil.rmtree("m/variables")
    assert "variables.index does not exist" in tfl("show", "m").err
