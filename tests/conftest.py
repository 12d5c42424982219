import io
import os
import sys
import tempfile
from pathlib import Path

import pytest

from support import Outcome

os.environ.pop("TFL_DEVICE", None)
os.environ["TFL_VERIFY"] = "1"  # Every Program is checked before and after it is simplified.
# On some CPUs TensorFlow turns to oneDNN, which gives an empty convolution the wrong shape and treats NaN differently.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"


def pytest_configure(config):
    """The tests neither read nor fill the user's cache. The processes that they start share this one."""
    if not hasattr(config, "workerinput"):
        cache = tempfile.TemporaryDirectory(prefix="tfl-tests-", ignore_cleanup_errors=True)
        os.environ["TFL_CACHE_DIR"] = cache.name
        config.add_cleanup(cache.cleanup)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def tfl(folder, capsys, monkeypatch):
    """Runs a command line in this process, in an empty folder. `graph` is written to g.yaml first."""
    from tfl.cli.main import invoke

    def run(*arguments, graph=None, stdin=""):
        if graph is not None:
            Path("g.yaml").write_text(graph, "utf-8")
        monkeypatch.setattr(
            sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin if isinstance(stdin, bytes) else stdin.encode()))
        )
        outcome = Outcome(invoke([str(argument) for argument in arguments]), *capsys.readouterr())
        assert "internal error" not in outcome.err
        return outcome

    return run
