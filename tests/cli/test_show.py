import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from support import SAMPLES
from support.onnx_models import model_of

HOSTILE = "</script><b>"
GRAPH = f"""
nodes:
  x: placeholder(float32, [batch, 3])
  layer: dense(x, 2)
  "{HOSTILE}": relu(layer, device=numpy)
  'a"\\n&amp;': node("{HOSTILE}") * 2
"""
# Drives the page with real events, and leaves what it saw in the document.
SCRIPT = """
const seen = {};
const box = name =>
  [...document.querySelectorAll(".box")].find(g => g.dataset.name === name && !g.matches(".stub"));
const click = name => box(name).dispatchEvent(new MouseEvent("click", {bubbles: true}));
const transform = () => document.getElementById("view").getAttribute("transform");
const canvas = document.getElementById("canvas");
const overlaps = () => {
  const rects = [...document.querySelectorAll(".box:not(.open) rect")].map(rect => rect.getBoundingClientRect());
  const reaches = (a, b) => a.left + 0.1 < b.right && a.top + 0.1 < b.bottom;
  return rects.filter((a, i) => rects.slice(i + 1).some(b => reaches(a, b) && reaches(b, a))).length;
};
seen.folded = !box(INNER);
click(SCOPE); seen.unfolded = !!box(INNER);
click(SCOPE); seen.foldedAgain = !box(INNER);
click(NODE); seen.details = document.getElementById("panel").textContent;
const search = document.getElementById("search");
search.value = INNER; search.dispatchEvent(new Event("input"));
search.dispatchEvent(new KeyboardEvent("keydown", {key: "Enter"}));
seen.found = box(INNER).matches(".found.chosen");
const views = [transform()];
canvas.dispatchEvent(new WheelEvent("wheel", {deltaY: -200, cancelable: true})); views.push(transform());
canvas.dispatchEvent(new PointerEvent("pointerdown", {clientX: 10, clientY: 10}));
dispatchEvent(new PointerEvent("pointermove", {clientX: 90, clientY: 50})); views.push(transform());
seen.views = new Set(views).size;
document.getElementById("unfold").click();
seen.overlaps = overlaps();
seen.markup = document.querySelectorAll("b").length - 1;
document.title = JSON.stringify(seen);
"""


def program(name):
    assert shutil.which(name) or not os.environ.get("CI"), f"CI needs {name}"
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def drive(page, **names):
    script = (
        "".join(f"const {key} = {json.dumps(value)};" for key, value in names.items()).replace("<", "\\u003c") + SCRIPT
    )
    Path("driven.html").write_text(
        Path(page).read_text("utf-8").replace("</body>", f"<script>{script}</script></body>"), "utf-8"
    )
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run "
        "--disable-background-networking --disable-component-update --disable-sync"
    )
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [
        program("chromium"),
        *flags.split(),
        *as_root,
        f"--user-data-dir={Path('profile').absolute()}",
        "--dump-dom",
        Path("driven.html").absolute().as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))
    assert {key: seen[key] for key in seen if key != "details"} == {
        **dict.fromkeys(("folded", "unfolded", "foldedAgain", "found"), True),
        "views": 3,
        "overlaps": 0,
        "markup": 0,
    }
    return seen["details"]


def test_the_summary_counts_parameters_and_flops(tfl):
    summary = tfl("show", "g.yaml", "--json", "--dim", "batch=10", graph=GRAPH).json
    assert summary["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", 3]}]
    assert (summary["parameters"], summary["flops"]) == (8, 2 * 10 * 3 * 2 + 3 * 20)
    assert "431,080 parameters" in tfl("show", SAMPLES / "lenet.yaml").out


def test_the_tensors_in_a_file(tfl):
    tfl("run", SAMPLES / "dataflow.yaml", "--save", "c.safetensors", "-o", "r.json")
    assert tfl("show", "c.safetensors", "--json").json["tensors"] == [
        {"name": "runs", "dtype": "int32", "shape": [], "bytes": 4}
    ]
    assert "slope" in tfl("show", "r.json").out


def test_names_stay_text_in_svg_and_dot(tfl):
    program("dot")
    tfl("show", "g.yaml", "-o", "g.svg", "--logdir", "log", graph=GRAPH)
    assert {HOSTILE, 'a"\\n&amp;', "layer"} <= {text.text for text in ElementTree.parse("g.svg").findall(".//{*}text")}
    assert len(os.listdir("log")) == 1


def test_without_graphviz_only_dot_files_can_be_written(tfl, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "install graphviz" in tfl("show", "g.yaml", "-o", "g.html", graph=GRAPH).err
    assert tfl("show", "g.yaml", "-o", "g.dot").code == 0 and Path("g.dot").read_text().startswith("digraph")


def test_the_page_in_a_browser(tfl):
    program("dot")
    tfl("show", "g.yaml", "-o", "g.html", graph=GRAPH)
    assert not re.search(r"https?://|\bsrc=|href=", Path("g.html").read_text("utf-8"))
    details = drive("g.html", SCOPE="layer", INNER="layer.w", NODE=HOSTILE)
    assert all(
        part in details
        for part in (HOSTILE, "relu", "float32 [batch, 2]", "numpy", "FLOPs64", "g.yaml:5", "relu(layer, device=numpy)")
    )


def test_the_transformer_s_page(tfl):
    program("dot")
    tfl("show", SAMPLES / "transformer.yaml", "-o", "t.html")
    assert "slice" in drive("t.html", SCOPE="accuracy", INNER="accuracy.chosen", NODE="following")


def test_every_file_that_run_writes_can_be_listed(tfl):
    graph = "nodes: {n: [1, 2], s: \"constant(['a', 'b'])\", v: variable(1.5)}\noutputs: [n, s]"
    assert tfl("run", "g.yaml", "-o", "out.csv", "--save", "state.ckpt", graph=graph).code == 0
    listed = {name: tfl("show", name, "--json").json["tensors"] for name in ("out.csv", "state.ckpt")}
    assert [(t["name"], t["dtype"], t["shape"]) for t in listed["out.csv"]] == [
        ("n", "int64", [2]),
        ("s", "string", [2]),
    ]
    assert [t["name"] for t in listed["state.ckpt"]] == ["v"]


def test_a_dash_is_standard_output(tfl):
    assert tfl("show", "g.yaml", "-o", "-", graph="nodes: {a: 1}").out.startswith("digraph")
    assert "traceEvents" in tfl("run", "g.yaml", "--trace", "-", "-o", "a.npy").json
    assert not Path("-").exists()


def _layered_model():
    layer = """"/net/{0}/s" = Shape("{1}") "/net/{0}/r" = Reshape("{1}", "/net/{0}/s")
        "/net/{0}/m" = MatMul("/net/{0}/r", w{0})
        "/net/{0}/a" = Relu("/net/{0}/m") "/net/{0}/b" = Sin("/net/{0}/a") "/net/{0}/out" = Add("/net/{0}/b", "{1}")"""
    layers = " ".join(layer.format(i, f"/net/{i - 1}/out" if i else "x") for i in range(30))
    weights = {f"w{i}": np.full((256, 256), i / 9999, np.float32) for i in range(30)}
    onnx.save(model_of(f'(float[n, 256] x) => (float[] y) {{ {layers} y = Neg("/net/29/out") }}', **weights), "m.onnx")


def test_an_imported_model_s_page_has_folded_layers_with_their_weights_inside(tfl):
    program("dot")
    _layered_model()
    Path("p.json").write_text(tfl("bench", "m.onnx", "--device", "numpy", "--seconds", 0, "--profile", "--json").out)
    assert tfl("show", "m.onnx", "-o", "m.html", "--profile", "p.json").code == 0
    data = json.loads(re.search(r'json">(.*?)</script>', Path("m.html").read_text("utf-8"))[1])
    top, _, first, *_ = data["scopes"]
    assert [box["title"] for box in top["boxes"]] == ["x", "y", "+ 0 \u2026 29 \u00d730"]
    assert [edge.get("shape") for edge in top["edges"]] == ["n\u00d7256", None]
    assert [[text for _, text in box["weights"]] for box in first["boxes"][:2]] == [[], ["weight 256\u00d7256"]]
    assert all(node["ms"] for node in data["nodes"] if node["op"] == "matmul")


def test_reports_on_a_large_model_lead_with_what_matters_and_fit(tfl, monkeypatch):
    _layered_model()
    monkeypatch.setenv("COLUMNS", "60")
    profile = tfl("bench", "m.onnx", "--device", "numpy", "--seconds", 0, "--profile").out.partition("\n\n")[2]
    assert max(map(len, profile.splitlines())) <= 60
    lines = tfl("place", "m.onnx", "--devices", "numpy").out.splitlines()
    assert lines[0] == "all on numpy" and lines[5].split()[0].endswith("/m") and len(lines) < 20
    assert "..." not in tfl("--help").out.partition("Commands:")[2]
