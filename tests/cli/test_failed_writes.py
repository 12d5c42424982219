"""Whichever write of a command fails, its outputs change wholly or not at all, and nothing else changes."""

import builtins
import contextlib
import errno
import io
import json
import os
import re
import shlex
import shutil
import signal
import stat
from pathlib import Path

import numpy as np
import pytest

from support import Outcome
from tfl import api
from tfl.cli.main import invoke

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX's modes, links and signals")
GRAPH = """
nodes:
  x: placeholder(float32, [batch, 2], default=[[1, 2]])
  label: placeholder(int32, [batch])
  k: 1
  table: variable(random_normal([2, 9000]), trainable=false)
  logits: dense((x @ table)[:, :4] * k + reduce_mean(x @ table), 2)
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(label, logits))
  confusion: confusion_matrix(label, softmax(logits))
  picture: fill([4, 4, 3], k / 9)
  sound: fill([8], k / 9)
outputs: [logits]
train:
  loss: loss
  metrics: [confusion]
  optimizer: sgd
  data: {x: {file: t.csv, columns: [a, b]}, label: {file: t.csv, columns: [kind]}}
  validation: 0.5
  batch_size: 2
"""
# Each is run with 1 in place of N, which makes the old outputs, and then with 2.
COMMANDS = [
    *(f"run g.yaml --set k=N -o out.{suffix}" for suffix in ("npy", "npz", "json", "csv", "safetensors")),
    "run g.yaml --set k=N --fetch picture -o out.png",
    "run g.yaml --set k=N --fetch sound -o out.wav --sample-rate 8000",
    "run g.yaml --seed N -o out.json --save out.safetensors --trace trace.json",
    "session N",
    "save N",
    "predict runN t.csv -o out.csv",
    "predict runN t.csv -o out.jsonl --batch-size 2",
    "eval run1 tN.csv -o out.svg",
    "optimize runN -o out.yaml",
    "optimize runN -o out.onnx",
    "convert runN -o out.onnx",
    "convert runN -o out.json",
    "convert mN.onnx -o out.yaml",
    "compile runN -o out.c --target none",
    "show g.yaml --dim batch=N -o out.html",
    "show g.yaml --dim batch=N -o out.dot --logdir logs/N",
    "runs runN -o out.svg",
    "place g.yaml --set k=N --devices numpy -o out.yaml",
    "new iris samples/N",
]
TRAIN = "train g.yaml --out new --checkpoint-every 2 --keep 1 --resume --steps"


class Disk:
    """Calls `before` and `after` around each creation, write, sync, renaming and removal below the working folder."""

    def __init__(self, patch):
        self.before = self.after = lambda name: None
        self.top, self._open = os.getcwd(), builtins.open
        patch.setattr(builtins, "open", self.open)
        patch.setattr(os, "fsync", self.watched("fsync", lambda descriptor: None))
        for name in ("replace", "mkdir", "unlink"):
            patch.setattr(os, name, self.watched(name, getattr(os, name)))

    def is_inside(self, path):
        return isinstance(path, str | Path) and os.path.abspath(path).startswith(self.top)

    def watched(self, name, function):
        def call(target, *arguments, **options):
            if isinstance(target, str | Path) and not self.is_inside(target):
                return function(target, *arguments, **options)
            self.before(name)
            result = function(target, *arguments, **options)
            self.after(name)
            return result

        return call

    def open(self, path, mode="r", buffering=-1, **options):
        if "r" in mode or not self.is_inside(path):
            return self._open(path, mode, buffering, **options)
        kind = type("File", (io.FileIO,), {"write": self.watched("write", io.FileIO.write)})
        raw = self.watched("open", kind)(path, mode, **options)
        return io.BufferedWriter(raw) if buffering else raw

    @contextlib.contextmanager
    def calling(self, when, hook):
        setattr(self, when, hook)
        try:
            yield
        finally:
            setattr(self, when, lambda name: None)

    def full(self, place):
        """From that call on, nothing more fits. Files can still be moved back and removed."""
        calls = []

        def hook(name):
            calls.append(name)
            if name != "unlink" and (len(calls) == place + 1 or (len(calls) > place and name != "replace")):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        return self.calling("before", hook)

    def interrupted(self, place):
        calls = iter(range(10**6))
        return self.calling("after", lambda name: next(calls) == place and signal.raise_signal(signal.SIGINT))

    def recording(self, moments):
        """Each call's name, with what a process that is killed after it would leave."""
        return self.calling("after", lambda name: moments.append((name, files())))

    def failures(self, moments):
        for place, (name, _) in enumerate(moments):
            yield from [(f"no space for {name} {place}", 1, self.full(place))] * (name != "unlink")
            yield f"Ctrl-C after {name} {place}", 130, self.interrupted(place)


def files():
    paths = (Path(folder, name) for folder, folders, names in os.walk(".") for name in (*folders, *names))
    return {str(p): (None if p.is_dir() else p.read_bytes(), stat.S_IMODE(p.stat().st_mode)) for p in paths}


def put_back(wanted):
    now = files()
    for name in sorted(now.keys() - wanted.keys(), reverse=True):
        os.rmdir(name) if os.path.isdir(name) else os.remove(name)
    for name, (content, mode) in sorted(wanted.items()):
        if now.get(name) != (content, mode):
            os.makedirs(name, exist_ok=True) if content is None else Path(name).write_bytes(content)
            os.chmod(name, mode)


def changes(before, after):
    """Traces and events hold the time, so it only counts that they have changed."""
    names = [name for name in {*before, *after} if before.get(name) != after.get(name)]
    timed = {name: "written" for name in names if re.search("trace|tfevents", name) and name in after}
    return {re.sub(r"tfevents[.\d]+$", "tfevents", name): timed.get(name, after.get(name)) for name in names}


def is_hidden(name):
    return name.endswith((".partial", ".replaced"))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("project")):
        Path("g.yaml").write_text(GRAPH)
        for name, count in (("t", 8), ("t1", 3), ("t2", 5)):
            Path(f"{name}.csv").write_text("a,b,kind\n" + "".join(f"{i},1,{'pq'[i % 2]}\n" for i in range(count)))
        for n in (1, 2):
            api.train("g.yaml", out=f"run{n}", seed=n, steps=1, device="numpy")
            assert invoke(["convert", f"run{n}", "-o", f"m{n}.onnx"]) == 0
        return files()


@pytest.fixture
def run(project, tfl, monkeypatch):
    """Like `tfl`, for a line of text. Writing from Python and from `--session` end as a command would."""
    monkeypatch.setenv("TFL_DEVICE", "numpy")
    monkeypatch.delenv("TFL_VERIFY")
    put_back(project)

    def run(command, n=2):
        if command == "session N":
            request = json.dumps({"feed": {"x": [[n, n]]}, "output": "out.npz"})
            outcome = tfl("run", "g.yaml", "--session", stdin=request)
            return Outcome(1, "", outcome.out) if '"error"' in outcome.out else outcome
        if command != "save N":
            return tfl(*shlex.split(command.replace("N", str(n))))
        try:
            return Outcome(api.load("g.yaml", seed=n, device="numpy").save("out.safetensors") or 0, "", "")
        except (api.TflError, KeyboardInterrupt) as error:
            return Outcome(1 if isinstance(error, api.TflError) else 130, "", str(error))

    return run


@pytest.fixture
def disk(run, monkeypatch):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background ignores it.
    yield Disk(monkeypatch)
    signal.signal(signal.SIGINT, previous)


def with_old_outputs(run, command):
    inputs = files()
    assert run(command, 1).code == 0
    for name in filter(os.path.isfile, files().keys() - inputs.keys()):
        os.chmod(name, 0o640)
    return files()


@pytest.mark.parametrize("command", COMMANDS)
def test_outputs_change_wholly_or_not_at_all(run, disk, project, command, record_property):
    before, moments = with_old_outputs(run, command), []
    with disk.recording(moments):
        assert run(command).code == 0
    whole = changes(before, after := files())
    assert whole and project.items() <= after.items() and not any(map(is_hidden, after))
    assert all(after[name][1] == mode for name, (_, mode) in before.items())
    for what, code, failure in (failures := list(disk.failures(moments))):
        put_back(before)
        with failure:
            outcome = run(command)
        allowed = {0: [whole], 1: [{}], 130: [{}, whole]}[outcome.code]
        assert outcome.code in (0, code) and changes(before, files()) in allowed, what
        assert outcome.code != 1 or re.search("cannot write .*: No space left", outcome.err), what
    record_property("failures", len(failures))

    for name, left in moments:  # Killed here, it leaves no mix of old and new, and the next run tidies up.
        visible = {key: value for key, value in left.items() if not is_hidden(key) and value[0] is not None}
        assert len({before.get(key) == visible[key] for key in whole.keys() & visible.keys()}) <= 1
        if name == "replace" and not command.startswith("new"):
            put_back(left)
            assert run(command).code == 0 and not any(map(is_hidden, files()))


@pytest.mark.parametrize("command", COMMANDS)
def test_a_file_whose_last_byte_does_not_fit_is_not_kept(run, command, monkeypatch):
    """The system refuses the write, so this also covers libraries that write from C."""
    resource = pytest.importorskip("resource")
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # Python would keep a .pyc file that was cut short.
    before = with_old_outputs(run, command)
    assert run(command).code == 0
    size = max(len(content or b"") for name, (content, _) in files().items() if before.get(name, [0])[0] != content)
    put_back(before)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size - 1, limits[1]))
    try:
        outcome = run(command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert outcome.code == 1 and "cannot write" in outcome.err and not changes(before, files())


def trained():
    """A signal may cut an epoch's validation short, which the log then lacks."""
    log = [json.loads(line) | {"validation": None} for line in Path("new/metrics.jsonl").read_text().splitlines()]
    return log, Path("new/model.safetensors").read_bytes(), Path("new/graph/g.yaml").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("earlier", [0, 2])
def test_training_goes_on_after_any_failure_and_ends_as_an_unbroken_run(run, disk, project, earlier, record_property):
    if earlier:
        assert run(f"{TRAIN} {earlier}").code == 0
        os.chmod("new/model.safetensors", 0o640)
    before, moments, command = files(), [], f"{TRAIN} 4"
    with disk.recording(moments):
        assert run(command).code == 0
    expected, resumed = trained(), []

    def check_resuming(what):
        """Many failures leave the same files, which are tried once."""
        if (left := {name: x for name, x in changes(before, files()).items() if "tfevents" not in name}) not in resumed:
            resumed.append(left)
            outcome = run(command)
            assert outcome.code == 0 and trained() == expected, (what, outcome.err)
            assert not any(map(is_hidden, files())), what
            assert not earlier or ("resuming from" in outcome.err and files()["new/model.safetensors"][1] == 0o640)

    for what, code, failure in (failures := list(disk.failures(moments))):
        put_back(before)
        with failure:
            outcome = run(command)
        assert outcome.code in (0, code) and (outcome.code != 1 or "cannot write new" in outcome.err), what
        assert project.items() <= (left := files()).items() and not any(map(is_hidden, left)), what
        if outcome.code == 0:
            assert trained() == expected, what
        elif list(Path("new").glob("checkpoints/step-*")):
            assert run("predict new t.csv").code == 0, what
        check_resuming(what)
    record_property("failures", len(failures))
    for place, (name, left) in enumerate(moments):
        if name in ("replace", "unlink"):
            put_back(left)
            check_resuming(f"killed after {name} {place}")


def test_an_edited_graph_is_saved_only_with_the_checkpoint_that_it_made(run, disk):
    assert run(f"{TRAIN} 2").code == 0
    old, moments = run("predict new t.csv").out, []
    Path("g.yaml").write_text(GRAPH.replace("k: 1", "k: 50"))
    before = files()
    with disk.recording(moments):
        assert run(f"{TRAIN} 3").code == 0
    new = run("predict new t.csv").out
    for place in (place for place, (name, _) in enumerate(moments) if name in ("open", "replace")):
        put_back(before)
        with disk.full(place):
            assert run(f"{TRAIN} 3").code == 1
        assert run("predict new t.csv").out in (old, new)


@pytest.mark.parametrize(
    ("command", "output", "victim"),
    [
        *(("run g.yaml --feed x=@t.csv", f"{flag} out.csv", "t.csv") for flag in ("-o", "--save", "--trace")),
        ("run g.yaml", "-o out.json", "g.yaml"),
        ("run g.yaml --restore run1/model.safetensors", "-o out.safetensors", "run1/model.safetensors"),
        ("run run1", "--save out.safetensors", "run1/checkpoints/step-00000001.safetensors"),
        ("run run1", "-o out.json", "run1/graph/tfl-graph.json"),
        ("predict run1 t1.csv", "-o out.csv", "t1.csv"),
        ("predict run1 t1.csv", "-o out.csv", "run1/graph/g.yaml"),
        ("eval run1", "-o out.svg", "t.csv"),
        ("eval run1 t1.csv", "-o out.svg", "t1.csv"),
        ("optimize g.yaml", "-o out.yaml", "g.yaml"),
        ("optimize m1.onnx", "-o out.onnx", "m1.onnx"),
        ("convert g.yaml", "-o out.json", "g.yaml"),
        ("convert m1.onnx", "-o out.onnx", "m1.onnx"),
        ("convert run1", "-o out.onnx", "run1/checkpoints/frozen-1.safetensors"),
        ("compile g.yaml", "-o out.c", "g.yaml"),
        ("show g.yaml", "-o out.dot", "g.yaml"),
        ("runs run1", "-o out.svg", "run1/metrics.jsonl"),
        ("place g.yaml --devices numpy", "-o out.yaml", "g.yaml"),
    ],
)
def test_no_output_replaces_an_input_under_another_name(run, command, output, victim):
    command = command.replace("@t.csv", "'@{file: t.csv, columns: [a, b]}'")
    for link in (os.symlink, os.link):
        link(victim, name := output.split()[1])
        before, outcome = files(), run(f"{command} {output}")
        assert outcome.code and "would replace" in outcome.err and not changes(before, files())
        os.remove(name)


@pytest.mark.parametrize("flag", ["-o", "--save", "--trace"])
def test_run_replaces_no_other_model(run, flag):
    from safetensors.numpy import save_file

    save_file({"encoder/w": np.ones(2)}, "published.safetensors", {"format": "pt"})
    Path("other.yaml").write_text("nodes:\n  encoder/w: variable(1.0)")
    assert run("run other.yaml --save other.safetensors").code == 0
    Path("llama.gguf").write_bytes(b"GGUF\3\0\0\0")
    np.savez("weights.npz", w=np.ones(2))
    victims = ["published.safetensors", "other.safetensors", "run2/model.safetensors"]
    for victim in victims + ["m1.onnx", "llama.gguf", "weights.npz"] * (flag != "-o"):
        before, outcome = files(), run(f"run g.yaml {flag} {victim}")
        assert "another model's weights" in outcome.err and not changes(before, files()), victim


def test_python_and_sessions_replace_no_input_or_other_model(run, tfl):
    np.savez("x.npz", x=np.ones((1, 2)))
    before, session = files(), api.load("g.yaml", device="numpy")
    os.chdir("run1")
    for victim in ("../g.yaml", "model.safetensors", "../m1.onnx"):
        with pytest.raises(api.TflError, match="would replace"):
            session.save(victim)
    os.chdir("..")
    requests = [{"feed": "x.npz", "output": "x.npz"}, {"output": "run2/model.safetensors"}]
    answers = tfl("run", "g.yaml", "--session", stdin="\n".join(map(json.dumps, requests))).lines
    assert all("would replace" in answer["error"] for answer in answers) and not changes(before, files())


@pytest.mark.parametrize("command", ["optimize runN", "convert runN", "convert mN.onnx"])
@pytest.mark.parametrize("keep", [os.rename, shutil.copy])
def test_a_graph_that_was_put_aside_keeps_its_weights(run, command, keep):
    assert run(f"{command} -o out.yaml", 1).code == 0
    keep("out.yaml", "first.yaml")

    def answer(graph):
        return run(f"run {graph} --json --feed x=[[1,2]]").json

    first = answer("first.yaml")
    assert run(f"{command} -o out.yaml", 2).code == 0
    assert answer("first.yaml") == first != answer("out.yaml")


@pytest.mark.parametrize("name", ["out.h", "out.weights"])
def test_compile_replaces_no_file_of_the_user_s_beside_its_output(run, name):
    Path(name).write_text("mine")
    before, outcome = files(), run("compile run1 -o out.c --target none")
    assert f"{name} exists" in outcome.err and not changes(before, files())


def test_training_replaces_no_model_and_no_log_that_is_not_its_own(run):
    os.mkdir("published")
    shutil.copy("run1/model.safetensors", "published")
    os.mkdir("logged")
    Path("logged/metrics.jsonl").write_text('{"a": 1, "b": 2}\n')
    before = files()
    for flags in ("run1", "published", "published --resume", "logged", "logged --resume"):
        assert "another --out" in run(f"train g.yaml --out {flags}").err and before.items() <= files().items(), flags
