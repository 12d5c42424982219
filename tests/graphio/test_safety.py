"""Files from strangers run no code, read only what they may, and stay text wherever they are written."""

import csv
import io
import json
import os
import pickle
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest

from support import TFL, run
from tfl.graphio.data.checkpoints import Checkpoint, write_checkpoint

LOSS = {"x": "placeholder(float32, [batch])", "loss": "reduce_mean(x * variable(1.0))"}


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_no_way_to_name_a_file_unpickles_it(tfl):
    np.save("a.npy", np.array([Trap()], object))
    np.savez("a.npz", x=np.array([Trap()], object))
    for name in ("a.pkl", "a.safetensors"):
        Path(name).write_bytes(pickle.dumps(Trap()))
    with zipfile.ZipFile("a.pt", "w") as archive:
        archive.writestr("data.pkl", pickle.dumps(Trap()))
    for name in ("a.npy", "a.npz", "a.pkl", "a.safetensors", "a.pt"):
        for flags in (["--feed", f"x=@{name}"], ["--feed", name], ["--restore", name], ["--set", f"x=load('{name}')"]):
            assert tfl("run", "g.yaml", *flags, graph=json.dumps({"nodes": LOSS})).code == 1
        assert tfl("show", name).code == 1
    assert not Path("sprung").exists()


@pytest.fixture
def outside(folder, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    np.save(outside / "x.npy", np.float32([5]))
    (outside / "x.yaml").write_text("blocks: {}")
    Path("linked").symlink_to(outside)
    for name in ("x.npy", "x.yaml"):
        Path(name).symlink_to(outside / name)
    return outside


@pytest.mark.parametrize("way", ["load", "include", "data", "validation"])
def test_a_graph_reads_only_below_the_allowed_folders(tfl, outside, way):
    np.save("own.npy", np.float32([1]))
    for prefix in (f"{outside}/", f"../{outside.name}/", f"..\\{outside.name}\\", "linked/", ""):
        graph = {"nodes": dict(LOSS), "train": {"loss": "loss", "data": {"x": "own.npy"}}}
        if way == "load":
            graph["nodes"]["other"] = {"op": "load", "file": f"{prefix}x.npy"}
        elif way == "include":
            graph["include"] = [f"{prefix}x.yaml"]
        else:
            graph["train"][way] = {"x": f"{prefix}x.npy"}
        refused = tfl("validate", "g.yaml", "--train", graph=json.dumps(graph))
        assert refused.code == 1 and f"--root {outside}" in refused.err
        assert tfl("validate", "g.yaml", "--train", "--root", outside).code == 0


def test_the_data_that_a_user_names_may_lie_anywhere(tfl, outside):
    graph = json.dumps({"nodes": LOSS, "train": {"loss": "loss", "data": {"x": "x.npy"}}})
    for i, flags in enumerate([["--data-dir", outside], ["--data", f"x={outside}/x.npy"]]):
        assert tfl("train", "g.yaml", "--json", "--out", i, *flags, graph=graph).json["loss"] == 5


def test_a_graph_cannot_wait_on_a_pipe_or_read_standard_input(tfl):
    os.mkfifo("pipe")
    assert "not a regular file" in tfl("run", "g.yaml", graph="include: [pipe]").err
    assert "does not exist" in tfl("run", "g.yaml", graph="include: ['-']\nnodes: {a: 1}", stdin="blocks: {}").err


def test_a_graph_s_name_cannot_lead_its_run_elsewhere(tfl):
    graph = json.dumps({"name": "../../up", "nodes": {"loss": "variable(1.0) * 2"}, "train": {"loss": "loss"}})
    assert Path(tfl("train", "g.yaml", "--json", graph=graph).json["model"]).resolve().parents[1] == Path.cwd() / "runs"


@pytest.mark.parametrize(
    "state", [{"step": "1"}, {"step": -1}, {"seed": 0.5}, {"position": [1]}, {"classes": {"x": {"0": [1]}}}], ids=str
)
def test_a_checkpoint_s_state_is_checked_even_if_its_checksum_fits(tfl, state):
    write_checkpoint("c.safetensors", Checkpoint({}, state))
    assert f"its {next(iter(state))} is not valid" in tfl("show", "c.safetensors").err


def test_no_text_of_a_graph_reaches_kernel_source(monkeypatch):
    from tfl.devices.opencl.driver import Driver

    sources, build = [], Driver.build
    monkeypatch.setattr(Driver, "build", lambda driver, source: sources.append(source) or build(driver, source))
    nodes = {
        "zebra */ x": "placeholder(float32, [zebra_rows])",
        "zebra\n#error": "variable(2.0)",
        "zebra_check": "assert_that(reduce_sum(node('zebra */ x')) > 0, 'zebra\"); //')",
        "out": "identity(check_numerics(node('zebra */ x'), 'zebra') * node('zebra\\n#error'), after=[zebra_check])",
    }
    assert run(nodes, {"zebra */ x": [1, 2]}, "opencl")["out"].tolist() == [2, 4]
    assert "kernel" in str(sources) and "zebra" not in str(sources)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_no_cell_of_a_written_table_is_a_formula(tfl, delimiter):
    texts = ["=1", " +1", "-1", "@x", "\t=1", "\r=1", "\uff1d1", "a\r=1", "a\n=1", "a,=1", "a;=1", "a\t=1", '"=1', ""]
    graph = json.dumps({"nodes": {"=name": {"op": "constant", "value": texts}}})
    assert tfl("run", "g.yaml", "-o", "out.csv", graph=graph).code == 0
    rows = list(csv.reader(io.StringIO(Path("out.csv").read_bytes().decode(), newline=""), delimiter=delimiter))
    assert rows == [[text] for text in ["'=name", *("'" + text for text in texts[:7]), *texts[7:]]]


@pytest.mark.parametrize(
    "arguments", [["ops", "--json"], ["run", "g.yaml", "-o", "-"], ["run", "g.yaml", "-o", "out.csv"]], ids=" ".join
)
def test_a_reader_that_leaves_early_causes_no_message(folder, arguments):
    Path("g.yaml").write_text("nodes: {a: range(100000)}")
    Path("out.csv").symlink_to("/dev/stdout")
    environment = {**os.environ, "TFL_DEVICE": "numpy"}
    with subprocess.Popen([*TFL, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment) as tfl:
        tfl.stdout.close()
        assert tfl.stderr.read() == b""
