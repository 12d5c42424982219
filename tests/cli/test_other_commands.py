import json
import os
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from support import ROOT, SAMPLES, tfl_process
from tfl.cli.main import COMMANDS
from tfl.graphio.syntax.data_source import SOURCE_KEYS
from tfl.graphio.syntax.document import TOP_LEVEL_KEYS
from tfl.graphio.syntax.train_section import TRAIN_KEYS

DIGITS = SAMPLES / "digits.yaml"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_takes_json_and_shows_an_example(tfl, command):
    out = tfl(command, "--help").out
    assert "--json" in out and re.search(rf"Example:\n +.*tfl {command}", out)


def test_a_misspelt_command(tfl):
    outcome = tfl("trian")
    assert outcome.code == 2 and "did you mean train?" in outcome.err


def test_ops(tfl):
    assert "conv2d(input, filters, strides=1, padding=VALID" in tfl("ops", "conv2d").out
    assert tfl("ops", "inv", "--json").json["name"] == "matrix_inverse"
    assert all(entry["doc"] for entry in tfl("ops", "--json").json["ops"])
    assert "did you mean softmax?" in tfl("ops", "sofmax").err


def test_the_op_reference_is_current(tfl):
    assert (ROOT / "docs/ops.md").read_text("utf-8") == tfl("ops", "--markdown").out, (
        "run: tfl ops --markdown > docs/ops.md"
    )


def test_the_schema_accepts_the_samples_and_knows_every_key(tfl):
    schema = tfl("schema").json
    for path in SAMPLES.glob("*.yaml"):
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"nodes": {"a": {"inputs": []}}}, schema)
    source = schema["$defs"]["sources"]["additionalProperties"]["anyOf"][1]
    assert [set(part["properties"]) for part in (schema, schema["$defs"]["train"], source)] == [
        *map(set, (TOP_LEVEL_KEYS, TRAIN_KEYS, SOURCE_KEYS))
    ]


def test_new_copies_a_sample_with_its_data_and_overwrites_nothing(tfl):
    assert "digits" in [sample["name"] for sample in tfl("new", "--json").json["samples"]]
    assert tfl("new", "lstm", "--json").json["graph"] == "lstm/lstm.yaml"
    assert sorted(os.listdir("lstm")) == ["_text.yaml", "lstm.yaml", "story.txt"]
    assert tfl("validate", "--train", "lstm/lstm.yaml").code == 0
    assert "already exists" in tfl("new", "lstm").err


def test_bench_times_each_device_on_made_up_inputs(tfl):
    results = tfl("bench", DIGITS, "--train", "--seconds", 0.05, "--profile", "--json").json["results"]
    assert [result["device"] for result in results][:2] == ["numpy", "opencl:0"]
    for result in results:
        assert result["host_ops"] == 0 and result["min_ms"] <= result["median_ms"] <= result["p90_ms"]
        assert min(result[key] for key in ("first_ms", "kernels", "peak_bytes", "gflops")) > 0
        assert all(kernel["nodes"] for kernel in result["profile"])
        assert any("edges" in kernel["nodes"] and f"{DIGITS}:8" in kernel["lines"] for kernel in result["profile"])
    assert results[1]["kernels"] < results[0]["kernels"] / 4


def test_bench_counts_what_falls_back(tfl):
    graph = "nodes:\n  x: placeholder(float32, [n, n])\n  out: det(x + 1)"
    assert (
        tfl("bench", "g.yaml", "--device", "opencl", "--dim", "n=3", "--seconds", 0, "--json", graph=graph).json[
            "results"
        ][0]["host_ops"]
        == 1
    )


@pytest.mark.parametrize(("median_ms", "code"), [(1e6, 0), (1e-6, 3)])
def test_bench_against_a_baseline(tfl, median_ms, code):
    Path("old.json").write_text(json.dumps({"results": [{"device": "numpy", "median_ms": median_ms}]}))
    assert tfl("bench", DIGITS, "--device", "numpy", "--seconds", 0, "--baseline", "old.json").code == code


def test_devices_lists_numpy_and_opencl(tfl):
    assert [(d["name"], d["usable"]) for d in tfl("devices", "--json").json["devices"]][:2] == [
        ("numpy", True),
        ("opencl:0", True),
    ]


@pytest.mark.parametrize("lacking", ["driver", "linker"])
def test_without_a_usable_driver_or_compiler_everything_runs_on_numpy(folder, lacking):
    Path("pyopencl.py").write_text("raise ImportError('no libOpenCL')")
    env = {
        "TFL_CACHE_DIR": str(folder),
        "CC": "no-such-compiler",
        **({"PYTHONPATH": str(folder)} if lacking == "driver" else {"PATH": str(folder)}),
    }
    report = tfl_process("devices", "--json", env=env).json
    if report["help"] is None:
        pytest.skip("this driver needs no linker")
    assert ("libOpenCL" if lacking == "driver" else "binutils") in json.dumps(report)
    assert (
        tfl_process("bench", DIGITS, "--device", "auto", "--seconds", 0, "--json", env=env).json["results"][0]["device"]
        == "numpy"
    )
    outcome = tfl_process("run", SAMPLES / "dataflow.yaml", "--device", "opencl", env=env)
    assert outcome.code == 1 and "--device numpy" in outcome.err
