"""What exporters write beyond the specification's core, against onnxruntime."""

import io
import json
import shlex
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from support import assert_close, error_of, run, session_of
from support.onnx_cases import imported, run_graph
from support.onnx_models import in_onnxruntime, model_of
from tfl.engine.runtime.lowering.dynamic_shapes import Opening

pytestmark = pytest.mark.filterwarnings("ignore::tfl.graphio.diagnostics.Notice")
_random = np.random.default_rng(8)


def f(*shape):
    return _random.standard_normal(shape).astype(np.float32)


def agrees(model, *feed_sets, device="numpy"):
    graph = imported(model)
    for feeds in feed_sets:
        expected = [x.astype("T") if x.dtype == object else x for x in in_onnxruntime(model, feeds)]
        assert_close(run_graph(graph, feeds, device)[0], expected, 1e-4)


def test_one_name_may_stand_for_two_lengths():
    model = model_of('(float[n, 2] x, float[n, 2] z) => (float[] y) { y = Einsum <equation = "ik,jk->ij"> (x, z) }')
    session, plans = session_of(imported(model)), []
    session.opening, session.on_compile = Opening.ALL, plans.append
    for rows, columns in [(4, 4), (2, 3), (5, 2), (3, 3)]:
        x, z = f(rows, 2), f(columns, 2)
        assert_close(session.run(["y"], {"x": x, "z": z})["y"], x @ z.T)
    assert len(plans) == 2


def test_a_signal_of_rank_2():
    text = "(float[1, n] x) => (float[] y) { y = STFT(x, hop, window) }"
    x, window = f(1, 23), f(6)
    frames = np.lib.stride_tricks.sliding_window_view(x, 6, 1)[:, ::4] * window
    (found,), _ = run_graph(imported(model_of(text, hop=4, window=window)), {"x": x})
    np.testing.assert_allclose(found[..., 0] + 1j * found[..., 1], np.fft.rfft(frames), atol=1e-5)


def test_a_loop_over_bags_of_a_fed_width():
    """As PyTorch writes an EmbeddingBag. The sizes in its body are not known until it is fed."""
    text = """(float[n, w] x) => (float[] y) {
        sizes = Shape(x)
        rows = Gather(sizes, zero)
        width = Gather(sizes, one)
        total = Size(x)
        starts = Range(zero, total, width)
        flat = Reshape(x, any)
        y = Loop(rows, yes) <body = step (int64 i, bool c) => (bool more, float[] out) {
            more = Identity(c)
            start = Gather(starts, i)
            first = Reshape(start, any)
            last = Add(first, width)
            bag = Slice(flat, first, last)
            out = ReduceMax(bag)
        }>
    }"""
    agrees(model_of(text, zero=0, one=1, any=[-1], yes=True), {"x": f(3, 5)}, {"x": f(1, 2)})


@pytest.mark.parametrize("mode", ['"avg"', '"max"'])
@pytest.mark.parametrize(("ratio", "corners"), [(0, "half_pixel"), (0, "output_half_pixel"), (2, "half_pixel")])
def test_regions_of_any_size_and_place(mode, ratio, corners):
    settings = f'mode = {mode}, sampling_ratio = {ratio}, coordinate_transformation_mode = "{corners}"'
    node = f"RoiAlign <output_height = 2, output_width = 3, spatial_scale = 0.5, {settings}> (x, boxes, images)"
    model = model_of(f"(float[2, 3, h, w] x, float[n, 4] boxes, int64[n] images) => (float[] y) {{ y = {node} }}")
    boxes = np.float32([[0, 0, 17, 13], [-6, -5, 7, 30], [3.3, 4.1, 4, 5], [12, 2, 25, 9], [5, 5, 5, 5]])
    feeds = {"x": f(2, 3, 7, 9), "boxes": boxes, "images": np.array([0, 1, 1, 0, 1])}
    agrees(model, feeds, feeds | {"boxes": boxes[:0], "images": feeds["images"][:0]})


_TREES = """nodes_treeids = [0, 0, 0, 0, 0, 1], nodes_nodeids = [0, 1, 2, 3, 4, 0],
    nodes_modes = ["BRANCH_LEQ", "LEAF", "BRANCH_GT", "LEAF", "LEAF", "LEAF"], nodes_featureids = [0, 0, 2, 0, 0, 0],
    nodes_values = [0.1, 0.0, -0.2, 0.0, 0.0, 0.0], nodes_truenodeids = [1, 0, 3, 0, 0, 0],
    nodes_falsenodeids = [2, 0, 4, 0, 0, 0], nodes_missing_value_tracks_true = [0, 0, 1, 0, 0, 0],
    KIND_treeids = [0, 0, 0, 1], KIND_nodeids = [1, 3, 4, 0]"""
_VOTES = f"TreeEnsembleClassifier <{_TREES.replace('KIND', 'class')}, class_ids"
_SIX = "coefficients = [1.0, -2.0, 0.5, 0.3, 0.7, -1.0], intercepts = [0.1, -0.2]"
TABLE_OPS = [
    "Scaler <offset = [1.0, 2.0, 3.0], scale = [0.5, 2.0, 1.0]>",
    'Normalizer <norm = "L1">',
    'Normalizer <norm = "MAX">',
    "Imputer <imputed_value_floats = [7.0, 8.0, 9.0], replaced_value_float = 0.0>",
    "OneHotEncoder <cats_int64s = [0, 1, -1]>",
    f"LinearRegressor <{_SIX}, targets = 2>",
    f'LinearClassifier <{_SIX}, classlabels_strings = ["no", "yes"], post_transform = "SOFTMAX">',
    "LinearClassifier <coefficients = [1.0, -2.0, 0.5], intercepts = [0.1], classlabels_ints = [4, 9]>",
    f"TreeEnsembleRegressor <{_TREES.replace('KIND', 'target')}, target_ids = [0, 1, 0, 1], n_targets = 2, "
    "target_weights = [1.0, 2.0, -3.0, 0.5], base_values = [0.0, 2.0]>",
    f"{_VOTES} = [0, 1, 2, 1], class_weights = [0.9, 0.4, 0.7, 0.1], classlabels_int64s = [5, 6, 7]>",
    f"{_VOTES} = [0, 0, 0, 0], class_weights = [0.1, 0.8, 0.3, 0.1], classlabels_int64s = [0, 1]>",
    f'{_VOTES} = [0, 0, 0, 0], class_weights = [-1.0, 2.0, 0.2, 0.1], classlabels_strings = ["a", "b"], '
    'base_values = [0.05], post_transform = "LOGISTIC">',
]


@pytest.mark.parametrize("node", TABLE_OPS, ids=lambda node: node.split()[0])
def test_the_ops_of_scikit_learn(node):
    is_classifier = "Classifier" in node
    label = f"{'string' if 'strings' in node else 'int64'}[] label, " * is_classifier
    model = model_of(
        f"(float[n, 3] x) => ({label}float[] y) {{ {'label, ' * is_classifier}y = ai.onnx.ml.{node} (x) }}"
    )
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    x = np.concatenate([f(20, 3), np.zeros((1, 3), np.float32), np.float32([[0.1, 1, -0.2]])])
    x[:2] = np.nan if "Tree" in node else x[:2]
    agrees(model, {"x": x})


def test_random_ops_draw_what_they_say_and_say_so(tfl):
    text = """(float[n] p) => (float[] a, float[] b, float[] c, int32[] d) {
        a = RandomNormalLike <mean = 3.0, scale = 2.0> (p)
        b = RandomUniform <low = -1.0, high = 5.0, shape = [4000]> ()
        c = Bernoulli(p)
        d = Multinomial <sample_size = 4000> (logits)
    }"""
    onnx.save(model_of(text, logits=np.log(np.float32([[1, 3]]))), "m.onnx")
    np.save("p.npy", np.full(4000, 0.2, np.float32))
    outcome = tfl("run", "m.onnx", "--feed", "p=@p.npy", "--json")
    a, b, c, d = map(np.array, outcome.json.values())
    np.testing.assert_allclose(
        [a.mean(), a.std(), b.mean(), b.min(), c.mean(), d.mean()], [3, 2, 2, -1, 0.2, 0.75], 0.06
    )
    assert "tfl's generator" in outcome.err


def test_bitcast():
    x = np.float32([1, -0.0, np.inf])
    found = run({"x": "placeholder(float32, [3])", "y": "bitcast(x, uint32)"}, {"x": x})["y"]
    assert found.tolist() == [0x3F800000, 0x80000000, 0x7F800000]


def test_a_gap_of_a_known_type_is_checked_and_can_be_fed():
    nodes = {"gap": "unsupported('Mystery', [], float32, [null, 2])", "y": "gap @ ones([2, 1])"}
    assert run(nodes, {"gap": [[1, 2]]})["y"].tolist() == [[3]]
    assert "does not support: Mystery" in error_of(nodes).message


def test_an_unsupported_op_stops_only_the_steps_that_need_it(tfl):
    text = "(float[n, 2] x) => (float[] y) { a = Relu(x) b = local.Mystery(a) c = Transpose(b) y = Neg(c) }"
    onnx.save(model_of(text), "m.onnx")
    shown = tfl("show", "m.onnx", "--json")
    assert shown.json["outputs"][0]["name"] == "y" and "local.Mystery" in shown.err
    assert tfl("run", "m.onnx", "--feed", "x=[[1, -2]]", "--fetch", "a", "--json").json == {"a": [[1, 0]]}
    assert tfl("run", "m.onnx", "--feed", "b=[[1.5, 2]]", "--json").json == {"y": [[-1.5], [-2]]}
    assert tfl("run", "m.onnx", "--feed", "x=[[1, -2]]", "--set", "b=a + 1", "--json").json == {"y": [[-2], [-1]]}
    # The nodes after it were written for floats, so integers cannot stand in for it.
    for arguments in (["run", "--feed", "x=[[1, 2]]"], ["run", "--feed", "b=[[1, 2]]"], ["validate"]):
        outcome = tfl(*arguments, "m.onnx")
        assert outcome.code == 1 and "does not support: local.Mystery" in outcome.err


def test_an_error_names_the_node_and_no_line(tfl):
    onnx.save(model_of('(float[2] x, int64 i) => (float[] "a/b") { "a/b" = Gather(x, i) }'), "m.onnx")
    feeds = ["--feed", "x=[1, 2]", "--feed", "i=7"]
    assert "--> m.onnx, node a/b\n" in (error := tfl("run", "m.onnx", *feeds).err) and " | " not in error
    (found,) = json.loads(tfl("validate", "m.onnx", "--set", "i=1.5", "--json").out)["diagnostics"]
    assert (found["file"], found["line"], found["node"]) == ("m.onnx", None, "a/b")


def test_a_model_in_the_hugging_face_cache_reads_its_own_blobs(tfl, tmp_path_factory):
    hub = tmp_path_factory.mktemp("hub")
    for folder in ("models--a--b/blobs", "models--a--b/snapshots/1/onnx", "models--c--d/blobs"):
        (hub / folder).mkdir(parents=True)
    path, model = hub / "models--a--b/snapshots/1/onnx/m.onnx", model_of("() => (float[] y) { y = Neg(w) }", w=f(9))
    onnx.save(model, path, save_as_external_data=True, location="m.data", size_threshold=0)
    blob = path.with_name("m.data")
    for owner, code in (("a--b", 0), ("c--d", 1)):
        blob = blob.rename(hub / f"models--{owner}/blobs/0123")
        path.with_name("m.data").unlink(missing_ok=True)
        path.with_name("m.data").symlink_to(blob)
        assert tfl("run", path).code == code


def _archive(*names):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as file:
        for name in names:
            file.writestr(name, "")
    return data.getvalue()


@pytest.mark.parametrize("command", ["show", "run"])
@pytest.mark.parametrize(
    ("name", "data", "advice"),
    [
        ("my model.keras", _archive("config.json", "model.weights.h5"), ".export('exported')\" 'my model.keras'"),
        ("m.json", b'{"learner": {"attributes": {}}}', "convert_xgboost"),
        ("m.bin", b"\x08\x08\x12\x07pytorch", "end in .onnx"),
        ("m.h5", b"\x89HDF\r\n\x1a\n\0", "keras.saving.load_model"),
        ("m.tflite", b"\x1c\0\0\0TFL3\0", shlex.join(["--tflite", "m.tflite"])),
        ("m.bin", _archive("m/data.pkl"), "torch.load('m.bin')"),
        ("m.pt", _archive("m/data.pkl", "m/constants.pkl"), "torch.jit.load"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats_are_named_with_their_conversion(tfl, command, name, data, advice):
    Path(name).write_bytes(data)
    outcome = tfl(command, name)
    assert outcome.code == 1 and advice in outcome.err and "UTF-8" not in outcome.err


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("m.safetensors", b"\x80\2\0\0\0\0\0\0{}", ["is a safetensors file", "--restore m.safetensors"]),
        ("m.onnx", b"\x08\0\0\0\0\0\0\0{}      ", ["is a safetensors file"]),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1", ["git lfs pull"]),
        ("model.safetensors.index.json", b'{"metadata": {}, "weight_map": {}}', ["is an index", "--restore"]),
        ("config.json", b'{"model_type": "llama"}', ["configuration"]),
        ("x.npz", _archive("x.npy"), ["is an .npz file", "--feed"]),
        ("x.npy", b"\x93NUMPY\1\0", ["is an array", "--feed NAME=@x.npy"]),
        ("cat.jpg", b"\xff\xd8\xff\xe0\0", ["is a picture", "tfl predict MODEL cat.jpg"]),
        ("a.wav", b"RIFF\0\n\0\0WAVE", ["is a sound"]),
        ("t.csv", b"a,b\n1,2\n", ["is a table"]),
        ("t.xlsx", _archive("xl/workbook.xml"), ["is a table"]),
        ("m.zip", _archive("m.onnx"), ["unpack it"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_data_that_is_given_as_the_model_is_named(tfl, name, data, words):
    Path(name).write_bytes(data)
    outcome = tfl("run", name)
    assert outcome.code == 1 and all(word in outcome.err for word in words) and "UTF-8" not in outcome.err


def test_a_graph_is_not_taken_for_the_data_that_it_mentions(tfl):
    Path("config.json").write_text('{"nodes": {"model_type": 1}}')
    assert tfl("run", "config.json", "--json").json == {"model_type": 1}


@pytest.mark.parametrize("transform", ["LOGISTIC", "NONE"])
def test_a_boosters_score_is_a_margin_even_if_no_leaf_is_negative(tfl, transform):
    stump = """nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [0, 0, 0],
        nodes_modes = ["BRANCH_LT", "LEAF", "LEAF"], nodes_values = [0.0, 0.0, 0.0], nodes_truenodeids = [1, 0, 0],
        nodes_falsenodeids = [2, 0, 0], class_treeids = [0, 0], class_nodeids = [1, 2], class_ids = [0, 0],
        class_weights = [0.5, 2.25], base_values = [-2.0], classlabels_int64s = [3, 7]"""
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["" : 18, "ai.onnx.ml" : 3]> g (float[2, 1] x) => (int64[2] y, float[2, 2] p)
        {{ y, p = ai.onnx.ml.TreeEnsembleClassifier <{stump}, post_transform = "{transform}"> (x) }}"""
    )
    onnx.save(model, "m.onnx")
    results, margins = tfl("run", "m.onnx", "--feed", "x=[[-1], [1]]", "--json").json, np.outer([-1.5, 0.25], [-1, 1])
    np.testing.assert_allclose(results["p"], margins if transform == "NONE" else 1 / (1 + np.exp(-margins)), 1e-6)
    assert results["y"] == [3, 7]
