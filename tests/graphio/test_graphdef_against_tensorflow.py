"""Graphs that TensorFlow builds and freezes give its values."""

import numpy as np
import pytest

from support import DEVICES, assert_close, session_of
from tfl.engine.graph.build import build_graph
from tfl.graphio.importers.tensorflow.rules import RULES
from tfl.graphio.models import read_document

pytestmark = pytest.mark.oracle
RANDOM = np.random.default_rng(5)


@pytest.fixture(scope="module")
def tf():
    return pytest.importorskip("tensorflow")


def floats(*shape):
    return RANDOM.uniform(-2, 2, shape).astype(np.float32)


def imported(folder, graph_def):
    (folder / "model.pb").write_bytes(graph_def.SerializeToString())
    return build_graph(read_document(folder / "model.pb"))


def check_frozen(tf, folder, function, arrays, device="numpy", lowered=True, open_axes=1, tolerance=2e-5):
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    shapes = [[None if axis < open_axes else size for axis, size in enumerate(a.shape)] for a in arrays]
    specs = [tf.TensorSpec(shape, a.dtype) for shape, a in zip(shapes, arrays, strict=True)]
    concrete = tf.function(lambda *xs: function(*xs), autograph=False).get_concrete_function(*specs)
    frozen = convert_variables_to_constants_v2(concrete, lower_control_flow=lowered)
    graph = imported(folder, frozen.graph.as_graph_def())
    names = [tensor.op.name for tensor in frozen.outputs]
    feeds = {tensor.op.name: array for tensor, array in zip(frozen.inputs, arrays, strict=True)}
    expected = [tensor.numpy() for tensor in tf.nest.flatten(concrete(*map(tf.constant, arrays)))]
    results = session_of(graph, device).run(names, feeds)
    for name, value in zip(names, expected, strict=True):
        assert_close(np.asarray(results[name]), np.asarray(value), tolerance, name)
    assert set(names) <= set(graph.outputs)
    return graph


def with_random_weights(model):
    """Fresh batch norms and biases are all ones and zeros, which would hide mistakes."""
    for weight in model.weights:
        if len(weight.shape) == 1 and "float" in weight.dtype:
            low, high = (0.5, 1.5) if weight.name in ("moving_variance", "gamma", "variance") else (-0.1, 0.1)
            weight.assign(RANDOM.uniform(low, high, weight.shape))
    return model


# x is [2, 6, 8, 4] and m is [3, 5], both floats. i is [3, 5], of integers in [0, 5). r is tf.raw_ops.
EXPRESSIONS = [
    "[getattr(r, n)(x=m / 3) for n in 'Abs Acos Asin Atan Ceil Cos Cosh Erf Erfc Exp Expm1 Floor Inv Neg'.split()]",
    "[getattr(r, n)(x=m) for n in 'IsFinite IsInf IsNan Reciprocal Rint Round Sigmoid Sign Sin Sinh Tanh'.split()]",
    "[getattr(r, n)(x=abs(m) / 2) for n in 'Log Log1p Rsqrt Sqrt Square Tan OnesLike ZerosLike'.split()]",
    "[getattr(r, n)(features=m * 4) for n in 'Elu LeakyRelu Relu Relu6 Selu Softplus Softsign'.split()]",
    "[getattr(r, n)(x=m, y=m[:1] + 3) for n in 'Add Atan2 Div FloorDiv FloorMod Mod RealDiv TruncateDiv'.split()]",
    "[getattr(r, n)(x=i * 3 - 7, y=2 * i[:1] - 5) for n in 'Div FloorDiv FloorMod Mod TruncateMod'.split()]",
    "[getattr(r, n)(x=tf.round(m) + 2, y=tf.round(m[:1]) + 3) for n in 'Xdivy Xlogy Xlog1py Pow Maximum'.split()]",
    "[getattr(r, n)(x=m, y=tf.round(m)) for n in 'DivNoNan MulNoNan Minimum SquaredDifference Mul Sub'.split()]",
    "[i < 2, i <= 2, i > 2, i >= 2, tf.equal(i, 2), tf.not_equal(i, 2), (i < 3) & ~(m < 0) | (m > 1)]",
    "[tf.add_n([m, m, m * m]), r.ClipByValue(t=m, clip_value_min=-1.0, clip_value_max=0.5), tf.nn.l2_loss(m)]",
    "[r.Select(condition=m[:, 0] > 0, x=m, y=-m), tf.where(m[0] > 0, m, 0.0), tf.cast(m * 9, tf.int8)]",
    "[f(x, [1, -1], k) for f in (tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min) for k in (True, False)]",
    "[tf.reduce_prod(m, 0), tf.reduce_all(m > -1, 1), tf.reduce_any(m > 1), tf.argmax(m, 1)]",
    "[tf.argmin(m, 0, tf.int32), r.TruncateDiv(x=i * 3 - 7, y=2 * i[:1] - 5)]",
    "[tf.cumsum(m, 1, True, True), *tf.math.top_k(m, 2), tf.math.in_top_k(i[:, 0], m, 2), tf.sort(m), tf.argsort(m)]",
    "[tf.math.unsorted_segment_sum(m, i[:, 0] - 1, 4), tf.nn.softmax(x, 1), tf.nn.log_softmax(m)]",
    "[tf.where(m > 0), tf.boolean_mask(x, x[:, :, 0, 0] > 0), tf.repeat(m, i[0], 1), tf.sequence_mask(i)]",
    "[*tf.unique(i[0]), *tf.unique_with_counts(i[1], tf.int64), *r.UniqueV2(x=i % 2, axis=[1]), m[: i[0, 0]]]",
    "[*tf.dynamic_partition(m, i % 3, 3), slope(lambda m: tf.boolean_mask(m, m[:, 0] > -1), m)]",
    "[getattr(r, 'Segment' + n)(data=m, segment_ids=tf.sort(i[:, 0])) for n in 'Sum Mean Prod Max Min'.split()]",
    "[getattr(tf.math, 'unsorted_segment_' + n)(m, i, 7) for n in 'mean prod max min'.split()]",
    "[f(m, i[0] % 3, tf.sort(i[1])) for f in (tf.sparse.segment_sum, tf.sparse.segment_mean)]",
    "[tf.image.non_max_suppression(x[0, 0], x[1, 0, :, 0], 6, 0.1, -1.0)]",
    "r.NonMaxSuppressionV4(boxes=x[0, 0], scores=x[1, 0, :, 0], max_output_size=9, iou_threshold=0.1,"
    " score_threshold=0.0, pad_to_max_output_size=True)",
    "tf.while_loop(lambda s: tf.size(s) < 20, lambda s: [tf.concat([s, -s], 0)], [m[0]], [tf.TensorShape([None])])",
    "tf.while_loop(lambda k, a: k < i[0, 0] + 2, lambda k, a: (k + 1, a.write(k, m * tf.cast(k, tf.float32))),"
    " (0, tf.TensorArray(tf.float32, 0, dynamic_size=True)))[1].stack()",
    "[tf.cond(m[0, 0] > 0, lambda: m[:1], lambda: m), tf.cond(m[0, 0] < 0, lambda: m[:1], lambda: m)]",
    "[tf.matmul(m, m, True), tf.matmul(x, x, transpose_b=True), tf.einsum('bhwc,bhvc->bwv', x, x), x @ x[0, 0, :4]]",
    "[r.BatchMatMul(x=x, y=x, adj_x=True), r.BatchMatMulV3(x=i[None], y=i[None], Tout=tf.int32, adj_y=True)]",
    "[f(tf.matmul(m, m, True) + 3 * tf.eye(5)) for f in (tf.linalg.det, tf.linalg.inv, tf.linalg.cholesky)]",
    "[tf.linalg.solve(m[:, :3] + 5 * tf.eye(3), m), tf.linalg.band_part(m, 1, 0)]",
    "r.SoftmaxCrossEntropyWithLogits(features=m, labels=tf.nn.softmax(-m))",
    "r.SparseSoftmaxCrossEntropyWithLogits(features=m, labels=i[:, 0])",
    "[tf.shape(x), tf.size(x), r.Rank(input=x), *tf.shape_n([x, m]), *tf.identity_n([m, i]), r.Snapshot(input=m)]",
    "[tf.reshape(x, [tf.shape(x)[0], -1]), tf.transpose(x, [2, 0, 3, 1]), tf.squeeze(tf.expand_dims(m, -1), [2])]",
    "[tf.broadcast_to(m, [2, 3, 5]), tf.broadcast_dynamic_shape(tf.shape(m), [2, 1, 1]), tf.ensure_shape(m, [3, 5])]",
    "[tf.concat([m, m], -1), r.Concat(concat_dim=0, values=[m, m]), tf.stack([m, -m], 1), *tf.unstack(m, axis=1)]",
    "[*tf.split(x, 2, 3), *tf.split(m, [1, -1, 2], 1), tf.slice(x, [0, 1, 2, 0], [-1, 2, 3, -1])]",
    "[x[1], x[:, ::-2, 1:5:2], x[..., None, -1], x[:, :, : tf.shape(m)[0]], m[i[0, 0] % 3, 4:0:-1], x[-1:, 9:]]",
    "[tf.pad(m, [[1, 2], [0, 2]], mode, 0) for mode in ('CONSTANT', 'REFLECT', 'SYMMETRIC')]",
    "[tf.pad(m, [[1, 0], [0, 2]], constant_values=-np.inf), tf.tile(m, [2, 3]), tf.reverse(x, [1, -1])]",
    "[tf.roll(x, [3, -9], [1, -1]), tf.roll(m, i[0, 0], 0), tf.math.cumprod(m, 1, True, True), tf.asinh(m)]",
    "[tf.tensor_scatter_nd_update(m, [[1], [0]], m[:2]), tf.tensor_scatter_nd_max(m, [[1, 1]], [0.5])]",
    "[tf.bitwise.bitwise_xor(i, 5), tf.bitwise.invert(i), tf.bitwise.left_shift(i, 2)]",
    "[tf.reverse_sequence(m, i[:, 0], 1), tf.reverse_sequence(x, [1, 2, 0, 2, 1, 2, 2, 0], 0, 2)]",
    "[tf.fill(tf.shape(m), m[0, 0]), tf.range(1, tf.size(m), 4), r.LinSpace(start=m[0, 0], stop=4.0, num=5)]",
    "[tf.one_hot(i, 4, 2.0, -1.0, 1), tf.math.invert_permutation(tf.argsort(m[0])), r.Gather(params=m[0], indices=i)]",
    "[tf.gather(x, i, axis=2), tf.gather(m, i, batch_dims=1), tf.gather_nd(x[0], i[:, :2])]",
    "[f(m, i[:, :2] % 3, m[:, 0]) for f in (tf.tensor_scatter_nd_add, tf.tensor_scatter_nd_sub)]",
    "[tf.scatter_nd(i[:, :1], m, [6, 5]), tf.dynamic_stitch([[0, 2, 3], 1, [2]], [m, m[0] * 2, m[:1] * 3])]",
    "[m * tf.constant([1, 2, 3, 4, np.inf]), tf.constant([0.1, 2.5], tf.float16), tf.zeros([0, 2]), tf.ones([40, 3])]",
    "[tf.nn.conv2d(x, w(3, 2, 4, 5), s, p) for s in (1, [2, 3]) for p in ('SAME', [[0, 0], [1, 2], [0, 1], [0, 0]])]",
    "[tf.nn.conv2d(x, w(3, 3, 2, 6), 1, 'VALID', dilations=2)]",
    "tf.nn.conv3d(x[None], w(2, 2, 3, 4, 3), [1] * 5, 'SAME')",
    "[tf.nn.depthwise_conv2d(x, w(3, 3, 4, 2), [1] * 4, 'SAME', dilations=d) for d in (None, [2, 3])]",
    "[tf.nn.atrous_conv2d(x, w(3, 3, 4, 2), 2, 'SAME'), tf.nn.conv1d(x[0], w(3, 4, 2), 2, 'SAME')]",
    "tf.nn.conv2d_transpose(x, w(3, 3, 5, 4), [tf.shape(x)[0], 12, 15, 5], 2)",
    "[f(x, [2, 3], 2, p) for f in (tf.nn.max_pool2d, tf.nn.avg_pool2d) for p in ('SAME', 'VALID')]",
    "[f(x[None], 2, 1, 'SAME') for f in (tf.nn.max_pool3d, tf.nn.avg_pool3d)]",
    "[tf.nn.bias_add(x, w(4)), tf.nn.bias_add(x, w(6), 'NCHW'), tf.nn.lrn(x, 1, 2.0, 0.3, 0.75)]",
    "tf.compat.v1.nn.fused_batch_norm(x, w(4), w(4), w(4), abs(w(4)), is_training=False)[0]",
    "tf.compat.v1.nn.fused_batch_norm(x, w(6), w(6), w(6), abs(w(6)), data_format='NCHW', is_training=False)[0]",
    "tf.compat.v1.nn.fused_batch_norm(x, w(4), w(4))",
    "tf.compat.v1.nn.fused_batch_norm(x, w(6), w(6), w(6), abs(w(6)), 0.01, 'NCHW', exponential_avg_factor=0.25)",
    *(
        f"[r.{name}(images=x, size=s, align_corners=a, half_pixel_centers=h) for s in ([12, 16], [5, 11], [1, 3])"
        " for a, h in ((False, False), (True, False), (False, True))]"
        for name in ("ResizeBilinear", "ResizeNearestNeighbor")
    ),
    "[tf.nn.depth_to_space(x, 2), tf.nn.space_to_depth(x, 2), tf.batch_to_space(x, [2], [[1, 2]])]",
    "[slope(f, m) for f in (tf.nn.relu, tf.nn.relu6, tf.nn.leaky_relu, tf.nn.elu, tf.sigmoid, tf.tanh)]",
    "[slope(f, abs(m) + 1) for f in (tf.sqrt, tf.math.rsqrt, tf.math.reciprocal, tf.nn.softplus, tf.reduce_mean)]",
    "[slope(lambda v: tf.concat([v, m, v * m[:1]], 0), m), slope(lambda v: tf.nn.bias_add(x, v), m[0, :4])]",
    "[slope(lambda v: f(v, 2, 2, 'SAME'), x) for f in (tf.nn.max_pool2d, tf.nn.avg_pool2d)]",
    "slope(lambda v: tf.nn.conv2d(v, tf.reshape(v, [-1, 3, 4, 16]), 2, 'SAME') / 9, x)",
    "[tf.stop_gradient(m), r.PreventGradient(input=m), tf.debugging.check_numerics(m, 'it')]",
    "[tf.cond(m[0, 0] * s > 0, lambda: (m * 2, i), lambda: (tf.exp(m), i + 1)) for s in (1, -1)]",
    "tf.cond(m[0, 0] < 9, lambda: tf.cond(m[0, 1] > 9, lambda: tf.gather(m, 7 + i[0, 0]), lambda: m[1]), lambda: m[0])",
    "tf.while_loop(lambda n, v: n < 4, lambda n, v: (n + 1, tf.tanh(v) + m), (0, m))",
    "tf.while_loop(lambda n, v: n < 5, lambda n, v: (n + 1, tf.cond(n % 2 > 0, lambda: v * m, lambda: v + 1)), (0, m))",
    "tf.map_fn(lambda row: tf.scan(lambda total, item: total * 0.5 + item, row), x[0])",
    "tf.cond(m[0, 0] < 9, lambda: tf.foldl(lambda a, b: a * b, m), lambda: m[0])",
    "tf.function(lambda a, b: (tf.function(tf.math.top_k)(a).indices, b + 1))(m, i)",
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_ops(tf, tmp_path, expression):
    def slope(function, at):
        return tf.gradients(tf.sin(function(at := tf.identity(at))), at)[0]

    def function(x, m, i):
        return eval(expression, {"tf": tf, "np": np, "r": tf.raw_ops, "w": floats, "slope": slope, **locals()})

    arrays = [floats(2, 6, 8, 4), floats(3, 5), RANDOM.integers(0, 5, (3, 5), np.int32)]
    for lowered in (True, False) if any(word in expression for word in ("cond", "while", "scan")) else (True,):
        check_frozen(tf, tmp_path, function, arrays, lowered=lowered)


def test_every_rule_is_that_of_an_op(tf):
    assert [name for name in RULES if not hasattr(tf.raw_ops, name)] == []


def test_channels_first_convolutions_and_pools(tf, tmp_path):
    """TensorFlow runs these only on a GPU, so the expected values come from channels last."""
    x, filters = floats(2, 6, 8, 4), floats(3, 3, 4, 4)

    def network(x, layout):
        steps = [1, 2, 2, 1] if layout == "NHWC" else [1, 1, 2, 2]
        x = tf.nn.conv2d(x, filters, [2, 1], "SAME", layout)
        x = tf.nn.depthwise_conv2d(x, filters, steps, "SAME", layout)
        x = tf.nn.avg_pool2d(tf.nn.max_pool2d(x, [1, 2], 1, "SAME", layout), [2, 1], 1, "SAME", layout)
        return tf.nn.depth_to_space(x, 2, data_format=layout, name="y")

    with tf.Graph().as_default() as graph:
        network(tf.compat.v1.placeholder(tf.float32, [None, 4, 6, 8], "x"), "NCHW")
    result = session_of(imported(tmp_path, graph.as_graph_def())).run(["y"], {"x": x.transpose(0, 3, 1, 2)})["y"]
    assert_close(result, network(x, "NHWC").numpy().transpose(0, 3, 1, 2))


def convolutional(k):
    image = k.Input((20, 20, 3))
    x = k.layers.BatchNormalization()(k.layers.Conv2D(8, 3, 2, "same")(k.layers.Rescaling(0.5)(image)))
    x = k.layers.SeparableConv2D(8, 3, padding="same", activation="gelu")(k.layers.ReLU(6)(x)) + x
    x = k.layers.Conv2DTranspose(4, 3, 2, "same", activation="swish")(k.layers.MaxPooling2D()(x))
    x = k.layers.Concatenate()([k.layers.UpSampling2D(interpolation=way)(x) for way in ("nearest", "bilinear")])
    x = k.layers.Conv2D(4, 3, dilation_rate=2, groups=2)(k.layers.ZeroPadding2D()(k.layers.AveragePooling2D(2)(x)))
    x = k.layers.Dropout(0.5)(k.layers.Flatten()(k.layers.GroupNormalization(2)(x)))
    return k.Model(image, k.layers.Dense(10, "softmax")(x))


def recurrent(k):
    layers = [k.layers.Embedding(9, 6, mask_zero=True), k.layers.Bidirectional(k.layers.LSTM(5, return_sequences=True))]
    layers += [k.layers.SimpleRNN(4, return_sequences=True), k.layers.GRU(7), k.layers.Dense(3)]
    return k.Sequential([k.Input((None,), dtype="int32"), *layers])


def attending(k):
    ids = k.Input((None,), dtype="int32")
    x = k.layers.Conv1D(8, 3, padding="causal")(k.layers.Embedding(9, 8)(ids))
    x = k.layers.LayerNormalization()(x + k.layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True))
    return k.Model(ids, k.layers.GlobalAveragePooling1D()(x))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("build", "lowered"), [(convolutional, True), (recurrent, True), (recurrent, False), (attending, True)]
)
def test_keras_layers(tf, tmp_path, build, lowered, device):
    model = with_random_weights(build(tf.keras))
    is_text = build is not convolutional
    x = RANDOM.integers(0, 9, (3, 7), np.int32) if is_text else floats(3, 20, 20, 3)
    graph = check_frozen(tf, tmp_path, model, [x], device, lowered, 1 + is_text)
    assert graph.outputs == ["Identity"]


@pytest.mark.parametrize(
    "name", ["MobileNetV2", "MobileNetV3Small", "ResNet50", "EfficientNetB0", "DenseNet121", "ConvNeXtTiny"]
)
def test_keras_applications(tf, tmp_path, name):
    model = getattr(tf.keras.applications, name)(weights=None, input_shape=(64, 64, 3), classifier_activation=None)
    images = floats(16, 64, 64, 3) * 50
    for layer in with_random_weights(model).layers:
        layer.momentum = 0.0
    model(images, training=True)  # Fits the batch norms, without which the image fades on its way through.
    assert np.ptp(model(images[:2]), axis=0).max() > 0.01
    check_frozen(tf, tmp_path, model, [images[:2]], tolerance=2e-4)


@pytest.mark.parametrize("resources", [False, True])
@pytest.mark.parametrize(
    "optimizer",
    ["GradientDescentOptimizer(0.1)", "MomentumOptimizer(0.1, 0.9, use_nesterov=True)"]
    + [f"{name}Optimizer(0.05)" for name in ("Adam", "Adagrad", "RMSProp")],
)
def test_training_graphs(tf, tmp_path, optimizer, resources):
    v1, feeds = tf.compat.v1, {"x": floats(5, 3), "label": np.array([0, 1, 1, 0, 1], np.int32)}
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x, label = v1.placeholder(tf.float32, [None, 3], "x"), v1.placeholder(tf.int32, [None], "label")
        w, b, step = (v1.Variable(value, use_resource=resources) for value in (floats(3, 2), floats(2), 0))
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(label, tf.tanh(x @ w + b)), name="loss")
        eval(optimizer, vars(v1.train)).minimize(loss, step, [w, b], name="train")
        v1.summary.scalar("logged", loss)
        v1.train.Saver()
        session.run(v1.global_variables_initializer())
        ours = session_of(imported(tmp_path, graph.as_graph_def()))
        for _ in range(4):
            expected = session.run(loss, {x: feeds["x"], label: feeds["label"]})
            session.run("train", {x: feeds["x"], label: feeds["label"]})
            assert_close(ours.run(["loss", "train"], feeds)["loss"], np.asarray(expected))
        for variable in v1.global_variables():
            assert_close(ours.values()[variable.op.name], np.asarray(session.run(variable)))
    assert ours.graph.outputs == ["loss"]


@pytest.mark.parametrize("resources", [False, True])
@pytest.mark.parametrize("functional", [False, True])
def test_unfrozen_control_flow(tf, tmp_path, functional, resources, monkeypatch):
    from tensorflow.python.ops import control_flow_util

    monkeypatch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", functional)
    v1, rows = tf.compat.v1, floats(4, 3)
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x, flag = v1.placeholder(tf.float32, [None, 3], "x"), v1.placeholder_with_default(False, [], "flag")
        w, count = (v1.Variable(value, use_resource=resources or functional) for value in (floats(3), 0.0))
        with tf.control_dependencies([tf.debugging.assert_less(x, 9.0)]):
            states = tf.scan(lambda state, row: tf.tanh(state * w + row), x, tf.zeros([3]))
        y = tf.identity(tf.cond(flag, lambda: states + count.assign_add(1.0), lambda: states * count), "y")
        session.run(v1.global_variables_initializer())
        ours = session_of(imported(tmp_path, graph.as_graph_def()))
        for chosen in (True, False, True, False):
            result = ours.run(["y"], {"x": rows, "flag": chosen})["y"]
            assert_close(result, session.run(y, {x: rows, flag: chosen}))
