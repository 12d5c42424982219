"""What scripts depend on: flags, JSON keys, exit codes and the Python interface. Entries are never removed."""

import inspect
import json
import re
import subprocess

import click
import pytest

from support import ROOT, SAMPLES, TFL, tfl_process
from tfl import api
from tfl.cli.main import COMMANDS, cli

GRAPH = "--set --root"
SESSION = f"{GRAPH} --device --restore --restore-skip --seed --no-optimize -v --verbose --threads --precision"
SPREAD = "--devices --workers"
DATA = "--data --validation --data-dir"
GENERATING = "--max-tokens --temperature --top-k --top-p --stop --schema --system"
PREDICTING = (
    f"{SESSION} {GENERATING} --no-template --beams --task --language --keep --batch-size --fetch --feed --quantize"
)
FLAGS = {
    "validate": f"{GRAPH} {DATA} --strict --format --train --restore --restore-skip --max-flops --max-parameters "
    "--max-memory --causal --independent --dim --fetch --feed --training",
    "run": f"{SESSION} {SPREAD} --feed --fetch --dim --training --steps -o --output --batch-size --carry --until "
    "--session --save --check-numerics --trace --raw --sample-rate --text --decode --tokenizer --quantize",
    "train": f"{SESSION} {SPREAD} {DATA} -o --out --steps --epochs --batch-size --learning-rate --checkpoint-every "
    "--keep --resume --check-numerics --target --lora --no-template --quantize --column --folds --group --time "
    "--overwrite",
    "sweep": f"{SESSION} {DATA} -o --out --steps --epochs --batch-size --learning-rate --trials --finish-all "
    "--resume --overwrite",
    "eval": f"{SESSION} {SPREAD} {DATA} -o --output --batch-size --training --quantize --no-template --importance",
    "predict": f"{PREDICTING} -o --output",
    "chat": f"{SESSION} {GENERATING} --quantize",
    "serve": f"{PREDICTING} --name --host --port --api-key --allow-anyone --allow-host --max-body --max-queue",
    "runs": "-o --output",
    "optimize": f"{GRAPH} -o --output --passes --freeze --fast-math --verify --check --fetch --feed --dim "
    "--device --seed --quantize --restore-skip --precision",
    "place": f"{GRAPH} {SPREAD} --cluster -o --output --train --measure --all --feed --fetch --dim --training "
    "--precision",
    "compare": f"{SESSION} --rtol --atol --outputs-only --feed --fetch --dim --training --quantize",
    "diff": "--format --check --root --dim",
    "convert": f"{GRAPH} -o --output --trainable --fetch --dim --restore --restore-skip",
    "bench": f"{SESSION} {SPREAD} --train --seconds --tune --profile --baseline --tolerance --feed --fetch "
    "--dim --training --quantize",
    "show": f"{GRAPH} -o --output --logdir --profile --fetch --dim --emit --train --device --target --threads --feed "
    "--quantize --precision",
    "compile": f"{GRAPH} -o --output --main --input --target --threads --feed --fetch --dim --restore --restore-skip "
    "--training --seed --no-optimize --quantize --precision",
    "cache": "--clear",
    "ops": "--markdown",
    **dict.fromkeys(("devices", "schema", "new", "completion"), ""),
}
MODEL = """
nodes:
  x: placeholder(float32, [batch, 1])
  y: dense(x, 1, device='numpy:1') + dense(x * 1, 1, device=numpy)
  loss: reduce_mean(square(y))
  size: reduce_mean(abs(y))
  spare: 1
outputs: [y]
train: {loss: loss, metrics: [size], data: {x: x.json}, validation: 0.5}
"""
# A key may go on with those inside its value, or inside the first of its items.
KEYS = {
    "validate g.yaml": "ok diagnostics.severity diagnostics.code diagnostics.message diagnostics.file diagnostics.line "
    "diagnostics.column diagnostics.node diagnostics.help diagnostics.notes",
    "run g.yaml --feed x=[[1]]": "y",
    "train g.yaml --resume": "steps loss metrics.size validation.loss validation.size examples_per_s device "
    "checkpoint model workers",
    "eval g.yaml --restore runs/g": "examples loss size",
    "predict g.yaml x.json --restore runs/g -o y.csv": "output rows",
    "runs runs": "runs.folder runs.steps runs.finished runs.settings runs.best runs.validated",
    "optimize g.yaml --quantize int8": "errors peak_bytes_before peak_bytes_after parameters_before parameters_after "
    "weight_bytes_before weight_bytes_after",
    "optimize g.yaml": "nodes_before nodes_after flops_before flops_after bytes_before bytes_after passes.name "
    "passes.changes ok removed graph",
    "place g.yaml --devices numpy,numpy:1": "placement.y transfers.tensor transfers.from transfers.to transfers.bytes "
    "predicted_ms peak_bytes.numpy reasons.y node_ms",
    "compare g.yaml g.yaml": "ok node difference",
    "diff g.yaml g.yaml": "same changes renamed ops totals.parameters totals.flops totals.peak_bytes dimensions",
    "convert g.yaml -o g.json": "output",
    "bench g.yaml --device numpy --seconds 0": "results.device results.median_ms results.min_ms results.p90_ms "
    "results.first_ms results.kernels results.host_ops results.peak_bytes results.gflops results.steps "
    "results.launches results.gb_per_s results.description results.kind unusable_gpus",
    "bench g.yaml --device numpy --seconds 1": "results.peak_gflops results.peak_gb_per_s results.compute_share "
    "results.bandwidth_share",
    "show g.yaml": "name description inputs.name inputs.dtype inputs.shape outputs.name variables.count "
    "variables.trainable parameters trainable_parameters dimensions nodes flops bytes peak_bytes weight_bytes",
    "show runs/g": "tensors.name tensors.dtype tensors.shape tensors.bytes state.step",
    "devices": "devices.name devices.kind devices.usable devices.description devices.units devices.memory_bytes "
    "devices.problem problem help unusable_gpus",
    "show g.yaml --emit program": "stage text",
    "compile g.yaml -o g.c": "source header weights target inputs.name inputs.dtype inputs.shape outputs.name",
    "cache": "folder entries bytes limit_bytes kinds",
    "ops relu": "name family usage doc parameters aliases",
    "ops": "ops.name",
    "new": "samples.name samples.description",
    "new iris": "graph files",
    "completion zsh": "script",
}


@pytest.mark.parametrize("name", COMMANDS)
def test_flags_and_help(tfl, name):
    command = cli.get_command(click.Context(cli), name)
    flags = {flag for parameter in command.params if isinstance(parameter, click.Option) for flag in parameter.opts}
    assert flags == {*FLAGS[name].split(), "--json", "--plugin"}
    assert f"tfl {name}" in tfl(name, "--help").out.partition("Example:")[2]
    manual = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    assert flags - {"--output", "--verbose"} <= set(re.findall(r"--?[\w-]+", manual))


def test_no_command_is_gone():
    assert FLAGS.keys() == set(COMMANDS)


def test_a_flag_takes_the_same_kind_of_value_in_every_command():
    """Scripts depend on both meanings of each exception. docs/commands.md lists them."""
    kinds = {}
    for name in set(COMMANDS) - {"sweep"}:  # That takes a list where the others take one value.
        for option in cli.get_command(click.Context(cli), name).params:
            kind = "flag" if getattr(option, "is_flag", False) else option.type.name.replace("path", "text")
            kinds.setdefault(option.opts[0], set()).add(kind)
    assert {flag for flag in kinds if flag.startswith("-") and len(kinds[flag]) > 1} == {
        "--keep",
        "--profile",
        "--target",
    }


def test_the_help_lists_each_command_on_one_line_of_a_group(tfl):
    groups = tfl("--help").out.partition("\nTrain:\n")[2]
    assert [line.split()[0] for line in groups.splitlines() if line.startswith(" ")] == COMMANDS


def test_json_keys(tfl, folder):
    (folder / "x.json").write_text("[[1], [2], [3], [4]]")
    for line, keys in KEYS.items():
        report = tfl(*line.split(), "--json", graph=MODEL).json
        for outer, _, inner in (key.partition(".") for key in keys.split()):
            value = report[outer]
            assert not inner or inner in (value[0] if isinstance(value, list) else value), (line, outer, inner)


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("validate g.yaml", 0),
        ("validate g.yaml --strict", 1),
        ("run g.yaml", 1),
        ("run missing.yaml", 1),
        ("run", 2),
        ("run g.yaml --steps 0", 2),
        ("nothing", 2),
        ("optimize g.yaml --check", 3),
        ("diff g.yaml other.yaml", 0),
        ("diff g.yaml other.yaml --check", 3),
        ("validate g.yaml --max-parameters 1", 3),
        ("compare g.yaml other.yaml", 3),
        ("bench g.yaml --device numpy --seconds 0 --baseline old.json", 3),
    ],
)
def test_exit_codes(tfl, folder, line, code):
    (folder / "other.yaml").write_text(MODEL.replace("x * 1", "x * 2"))
    (folder / "old.json").write_text(json.dumps({"results": [{"device": "numpy", "median_ms": 1e-12}]}))
    assert tfl(*line.split(), graph=MODEL).code == code


def test_a_closed_pipe_ends_quietly_with_141():
    command = [*TFL, "run", SAMPLES / "dataflow.yaml", "--steps", "9999999"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    process.stdout.readline()
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_the_python_interface():
    signatures = {
        api.load: "path device devices restore seed set roots quantize",
        api.Session.run: "self feeds fetch training",
        api.Session.save: "self path",
        api.Session.variables: "self",
        api.op: "types gradient opencl",
        api.kernel: "name device",
        api.device: "kind",
        api.Device.compile: "self instruction",
        api.Device.upload: "self array",
        api.Device.download: "self buffer",
        api.Instruction: "name operands result attributes reference",
        api.TensorType: "dtype shape",
    }
    for function, names in signatures.items():
        assert " ".join(inspect.signature(function).parameters).startswith(names)


def test_the_shell_is_offered_commands_flags_and_values():
    def offered(line):
        env = {"_TFL_COMPLETE": "bash_complete", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        return tfl_process(env=env).out.split()

    assert offered("tfl tr") == ["plain,train"] and offered("tfl run mod") == ["file,mod"]
    assert offered("tfl new ir") == ["plain,iris"] and offered("tfl run g --device nu") == ["plain,numpy"]
