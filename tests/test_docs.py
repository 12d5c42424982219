"""The manual's examples work."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest

from support import ROOT, SAMPLES


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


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


def test_the_commands_in_the_training_guide(tfl):
    for line in examples("docs/training.md", "sh")[0].splitlines():
        assert tfl(*shlex.split(line)[1:]).code == 0, line


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
