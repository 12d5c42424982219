"""The command that an error gives for a missing extra works however tfl was installed."""

import importlib.metadata
import importlib.util
import shlex
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from support import ROOT
from tfl.graphio.extras import how_to_install, install_command

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]


@pytest.mark.parametrize("extra", ["onnx", "graphdef", "text", "serve", "sweep", "mpi", "cc"])
def test_it_names_the_packages_of_the_extra_and_no_others(extra):
    words = shlex.split(how_to_install(extra).partition(": ")[2])
    named = {(r.name, r.specifier) for r in map(Requirement, words[words.index("install") + 1 :])}
    assert named == {
        (r.name, r.specifier) for r in map(Requirement, EXTRAS[extra]) if not r.marker or r.marker.evaluate()
    }


@pytest.mark.parametrize(
    ("has_pip", "installer", "command"),
    [
        (True, "pip", "'/my env/python' -m pip install"),
        (False, "uv\n", "uv pip install --python '/my env/python'"),
        (False, "pip", "pip --python '/my env/python' install"),
    ],
)
def test_it_reaches_the_environment_that_tfl_runs_in(monkeypatch, has_pip, installer, command):
    monkeypatch.setattr(sys, "executable", "/my env/python")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: has_pip or None)
    monkeypatch.setattr(importlib.metadata.PathDistribution, "read_text", lambda self, name: installer)
    assert install_command("onnx>=1") == f'{command} "onnx>=1"'
