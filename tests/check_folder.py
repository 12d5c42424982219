"""Checks tfl against a folder of outside inputs, which the tests themselves never need.

    python tests/check_folder.py FOLDER [--device D]... [--only TEXT]... [--way WAY]...

The folder may hold any of these:

    cases.yaml    a list of {id, graph, args, expect}; `expect: {error: TEXT}` asks for a refusal
    faults.yaml   a list of {id, files, run, expect}; with `or_says`, a message that matches it is right too
    models/       NAME.onnx, NAME.pb or NAME.pbtxt, beside NAME.inputs.npz and NAME.expected.npz
    workloads/    graphs with a train section, whose step must give what it gives on numpy

Every command is a process of its own, so a crash or a hang is one more failure.
"""

import argparse
import contextlib
import functools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import yaml

from support import DEVICES, Outcome, assert_close

WAYS = ("usual", "no-optimize", "optimized")
_PATIENCE_SECONDS = 120
_ANY_GRAPH = "nodes: {x: placeholder(float64)}"


def shell(script, device, *arguments):
    """Runs a script in the working folder, with this Python's tfl on the path."""
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    with subprocess.Popen(
        ["sh", "-ec", script, "sh", *map(str, arguments)],
        env={**os.environ, "PATH": path, "TFL_DEVICE": device},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            out, err = process.communicate(timeout=_PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise AssertionError(f"it took more than {_PATIENCE_SECONDS} seconds") from None
    assert "internal error" not in err, err
    return Outcome(process.returncode, out, err)


def run_file(file, arguments, device, way):
    scripts = {
        "usual": 'tfl run "$@"',
        "no-optimize": 'tfl run "$@" --no-optimize',
        "optimized": 'tfl optimize "$1" -o optimized.yaml >&2; shift; tfl run optimized.yaml "$@"',
    }
    return shell(scripts[way], device, file, *arguments)


def assert_holds(outcome, expected):
    assert outcome.code == 0, f"exit {outcome.code}: {outcome.err}"
    results = json.loads(outcome.out.splitlines()[-1])
    for name, value in expected.items():
        try:
            actual, wanted = np.array(results[name], float), np.array(value, float)  # "nan" and "inf" convert too.
        except ValueError:
            assert results[name] == value, f"{name} is {results[name]}, not {value}"
        else:
            np.testing.assert_allclose(actual, wanted, 1e-4, 1e-6, err_msg=name, strict=True)


def check_case(case, device, way):
    Path("g.yaml").write_text(case["graph"], "utf-8")
    outcome = run_file("g.yaml", ["--json", *case["args"]], device, way)
    if "error" in case["expect"]:
        assert outcome.code == 1 and case["expect"]["error"] in outcome.err, f"exit {outcome.code}: {outcome.err}"
    else:
        assert_holds(outcome, case["expect"])


def check_fault(fault, device, way):
    for name, text in {"any.yaml": _ANY_GRAPH, **fault["files"]}.items():
        Path(name).write_text(text, "utf-8")
    script = re.sub(r"--device \S+", f"--device {device}", fault["run"])
    if way == "no-optimize":
        script = re.sub(r"\btfl (run|train|eval) ", r"tfl \1 --no-optimize ", script)
    if way == "optimized" and "--set" not in script:  # What --set names would be folded away.
        graph = "g.yaml" if "g.yaml" in fault["files"] else "any.yaml"
        spare = "--passes simplify,fold,cse" if "--fetch" in script else ""  # And what --fetch names, pruned.
        optimize = f"tfl optimize {graph} {spare} -o optimized.yaml >&2 && mv optimized.yaml {graph}"
        script = f"tfl validate {graph} >&2; {optimize}\n{script}"
    outcome = shell(script, device)
    if not (outcome.code in (0, 1) and "or_says" in fault and re.search(fault["or_says"], outcome.err)):
        assert_holds(outcome, fault["expect"])


def check_model(path, device, way):
    if not path.with_suffix(".expected.npz").exists():  # It must be read, or refused with a reason.
        outcome = shell('tfl validate "$1"', device, path)
        assert outcome.code == 0 or (outcome.code == 1 and "error" in outcome.err), outcome.err
        return
    inputs, expected = (path.with_suffix(f".{part}.npz") for part in ("inputs", "expected"))
    feeds = []
    for i, (name, value) in enumerate(np.load(inputs).items()):
        np.save(f"{i}.npy", value)
        feeds.append(f"--feed={name}=@{i}.npy")
    outcome = run_file(path, [*feeds, "-o", "results.npz"], device, way)
    is_damaged = outcome.code == 1 and "is damaged" in outcome.err
    if is_damaged and path.suffix == ".pb" and path.with_suffix(".pbtxt").exists():  # The values are its twin's.
        return
    assert outcome.code == 0, outcome.err
    results = np.load("results.npz")
    for name, value in np.load(expected).items():
        assert_close(results[name], value, 1e-4, name)


def check_workload(path, device, way):
    if way == "optimized":
        outcome = shell('tfl optimize "$1" -o optimized.yaml --verify', device, path)
    elif way == "usual" and device != "numpy":
        outcome = shell('tfl compare "$1" --device numpy --device "$2"', device, path, device)
    else:
        outcome = shell('tfl bench "$1" --train --seconds 0 --device "$2"', device, path, device)
    assert outcome.code == 0, outcome.out + outcome.err


def checks_in(folder):
    """Each check by its name, as a function of a device and a way."""
    checks = {}
    for kind, check in (("cases", check_case), ("faults", check_fault)):
        if (path := folder / f"{kind}.yaml").exists():
            entries = yaml.safe_load(path.read_text("utf-8"))
            checks |= {f"{kind}/{entry['id']}": functools.partial(check, entry) for entry in entries}
    patterns = {"models/**/*.onnx": check_model, "models/**/*.pb*": check_model, "workloads/*.yaml": check_workload}
    for pattern, check in patterns.items():
        paths = sorted(folder.glob(pattern))
        checks |= {path.relative_to(folder).as_posix(): functools.partial(check, path) for path in paths}
    return checks


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", action="append", help=f"default: {', '.join(DEVICES)}")
    parser.add_argument("--way", action="append", choices=WAYS, help="default: all")
    parser.add_argument("--only", action="append", metavar="TEXT", help="the checks whose names hold this")
    options = parser.parse_args()
    runs = [
        (name, check, device, way)
        for name, check in checks_in(options.folder.resolve()).items()
        if any(text in name for text in options.only or [""])
        for device in options.device or DEVICES
        for way in options.way or WAYS
    ]
    failures = 0
    for name, check, device, way in runs:
        with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
            try:
                check(device, way)
            except (AssertionError, KeyError) as error:
                failures += 1
                print(f"FAILED {name} on {device}, {way}: {' '.join(str(error).split())[:300]}", flush=True)
    print(f"{len(runs) - failures} of {len(runs)} passed")
    return int(failures > 0 or not runs)


if __name__ == "__main__":
    sys.exit(main())
