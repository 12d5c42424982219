"""The manual's examples work."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml

from support import ROOT, SAMPLES, examples, program


@pytest.mark.parametrize(
    "graph", examples("docs/format.md", "yaml"), ids=lambda text: text.split("# gives ")[1].strip()
)
def test_each_graph_in_the_format_guide_gives_what_it_says(tfl, graph):
    results, expected = tfl("run", "g.yaml", "--json", graph=graph).json, json.loads(graph.split("# gives ")[1])
    assert results.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(results[name], value)


def test_the_graph_in_the_readme_trains(tfl):
    shutil.copy(SAMPLES / "digits.npz", ".")
    assert tfl("train", "g.yaml", "--json", "--epochs", 5, graph=examples("README.md", "yaml")[0]).json["loss"] < 0.5


@pytest.mark.parametrize("page", ["docs/training.md", "docs/optimizing.md", "docs/placement.md", "docs/precision.md"])
def test_the_commands_that_open_a_guide(tfl, page):
    for line in examples(page, "sh")[0].splitlines():
        assert tfl(*shlex.split(line)[1:]).code == 0, line


def test_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / (file or page.name)
            assert target.exists(), f"{page.name}: {file}"
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8")) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{page.name}: {file}#{anchor}"


def test_the_commands_of_the_ci_job(tfl):
    tfl("new", "digits")
    tfl("new", "digits", "base/digits")
    steps = yaml.safe_load(examples("docs/ci.md", "yaml")[0])["jobs"]["model"]["steps"]
    for line in (step["run"] for step in steps if step.get("run", "").startswith("tfl")):
        command, _, file = line.partition(" > ")
        outcome = tfl(*shlex.split(command)[1:], *["--seconds", "0.1"] * ("bench" in line))
        # No test depends on time, so the last command may find either.
        assert outcome.code in ((0, 3) if "--baseline" in line else (0,)), outcome.err
        if file:
            Path(file).write_text(outcome.out)
    assert Path("optimized.yaml").exists()


def test_the_commands_of_the_ci_job_for_onnx(tfl):
    graph = """nodes:
      tokens: placeholder(int32, [batch, sequence])
      logits: dense(ACTIVATION(attention(embedding(tokens, 99, 64), 2, causal=true)), 99)"""
    Path("base").mkdir()
    for path, activation in (("base/model.onnx", "relu"), ("model.onnx", "tanh")):
        assert tfl("convert", "g.yaml", "-o", path, graph=graph.replace("ACTIVATION", activation)).code == 0
    steps = yaml.safe_load(examples("docs/ci.md", "yaml")[1])["jobs"]["model"]["steps"]
    lines = [step["run"].partition(" > ")[0] for step in steps if step.get("run", "").startswith("tfl")]
    outcomes = [tfl(*shlex.split(line)[1:]) for line in lines]
    assert [outcome.code for outcome in outcomes] == [0] * 6, [outcome.err for outcome in outcomes]
    assert "`relu` -> `tanh`" in outcomes[0].out
    assert Path("half.onnx").stat().st_size < 0.6 * Path("small.onnx").stat().st_size


def test_the_stages_in_the_architecture_page_are_real(tfl):
    graph, shown = examples("docs/architecture.md", "yaml")[0], examples("docs/architecture.md", "text")
    for stage, text in zip(("program", "loops", "source"), shown, strict=True):
        assert tfl("show", "g.yaml", "--emit", stage, "--target", "avx2", graph=graph).out.endswith(text)


def test_the_guide_to_deploying(tfl):
    for line in examples("docs/deploying.md", "sh")[0].splitlines():
        assert tfl(*shlex.split(line)[1:]).code == 0, line
    program("cc")
    build, make_input, run = examples("docs/deploying.md", "sh")[1].splitlines()
    assert tfl(*shlex.split(make_input)[1:]).code == 0
    subprocess.run(f"{build} && {run}", shell=True, check=True)
    flags = ["digits/digits.yaml", "--restore", "runs/digits"]
    assert np.load("digit.npy").tolist() == tfl("run", *flags, "--feed", "image=@image.npy", "--json").json["digit"]
    assert tfl("compile", *flags, "-o", "model.c").code == 0
    Path("caller.c").write_text(examples("docs/deploying.md", "c")[0])
    subprocess.run(["cc", "-O1", "model.c", "caller.c", "-lm", "-lpthread"], check=True)
    assert int(subprocess.check_output(["./a.out"])) in range(10)


def test_the_tutorial(tfl):
    page = "docs/tutorial.md"
    Path("model.yaml").write_text(examples(page, "yaml")[0])
    Path("main.c").write_text(examples(page, "c")[0])
    *commands, build = examples(page, "sh")
    for line in "".join(commands).splitlines():
        outcome = tfl(*shlex.split(line)[1:])
        assert outcome.code == 0 and "warning" not in outcome.err, outcome.err
    assert tfl("eval", "model.yaml", "--restore", "runs/first", "--json").json["accuracy"] > 0.9
    assert "P009,Adelie," in Path("answers.csv").read_text()
    program("cc")
    assert subprocess.check_output(build, shell=True, text=True) == examples(page, "text")[-1]


def test_the_index_lists_every_page():
    index = (ROOT / "docs/README.md").read_text("utf-8")
    assert {page.name for page in ROOT.glob("docs/*.md") if f"({page.name})" not in index} == {"README.md"}
