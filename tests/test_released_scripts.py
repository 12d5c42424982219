"""Scripts and programs that follow a release's manual still print what they printed under that release."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from support import ROOT, TFL, program
from support.command_table import command_table

SCRIPTS = ROOT / "tests/fixtures/scripts"
RELEASES = sorted(path.name for path in SCRIPTS.iterdir())
# Of a speed, of prose and of how many nodes the built-in blocks expand to, only the form is promised.
ANY_VALUE = {"examples_per_s", "message", "help", "notes", "error", "nodes"}


def parsed(line):
    try:
        return json.loads(line)
    except ValueError:
        return line


def assert_holds(found, recorded, place, any_value=False):
    """A mapping may have gained keys, and a float may differ by rounding."""
    assert type(found) is type(recorded) or (any_value and recorded is None), place
    if isinstance(recorded, dict):
        assert recorded.keys() <= found.keys(), place
        for key, value in recorded.items():
            assert_holds(found[key], value, f"{place}: {key}", any_value or key in ANY_VALUE)
    elif any_value:
        return
    elif isinstance(recorded, list):
        assert len(found) == len(recorded), place
        for one, other in zip(found, recorded, strict=True):
            assert_holds(one, other, place)
    else:
        assert found == (pytest.approx(recorded, 1e-4, 1e-5) if isinstance(recorded, float) else recorded), place


@pytest.mark.parametrize("release", RELEASES)
def test_a_script_and_a_program_print_what_they_did(folder, release):
    program("gcc")
    shutil.copytree(SCRIPTS / release, folder, dirs_exist_ok=True)
    (launcher := folder / "bin/tfl").parent.mkdir()
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join(TFL)} "$@"\n')
    launcher.chmod(0o755)
    env = os.environ | {"PATH": os.pathsep.join([str(launcher.parent), *os.get_exec_path()]), "LC_ALL": "C.UTF-8"}
    for command, record in ((["sh", "script.sh"], "script.out"), ([sys.executable, "program.py"], "program.out")):
        done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=600)
        found, recorded = done.stdout.splitlines(), (folder / record).read_text("utf-8").splitlines()
        assert (done.returncode, len(found)) == (0, len(recorded)), done.stderr
        for number, (one, other) in enumerate(zip(found, recorded, strict=True), 1):
            assert_holds(parsed(one), parsed(other), f"{record}:{number}")


@pytest.mark.parametrize("release", RELEASES)
def test_every_command_takes_the_arguments_and_flags_that_it_took(release):
    table = command_table()
    for line in (SCRIPTS / release / "commands.txt").read_text().splitlines():
        command, word, *form = line.split()
        assert set(form) <= set(table.get(f"{command} {word}", ())), line
