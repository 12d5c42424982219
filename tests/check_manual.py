"""Runs the commands of the README and the manual as they are printed, with the `tfl` that is first on the PATH.

    python tests/check_manual.py [PAGE...]

Each page gets an empty folder and one shell, which runs its `sh` blocks in order. A block that follows the words
"Save this as `NAME`" is written to that file. A server runs until the next one starts. A `bash` block depends on the
machine or on tfl's source, and is left out. The output is shown of pages that fail or are named.

Before a release, run this with tfl[all] installed from a wheel, and from a git URL.
"""

import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(?:Save this as `([\w.]+)`:\n\n)?```(\w*)\n(.*?)```", re.DOTALL)
PRELUDE = """set -eo pipefail
stop_server() { if [[ $server ]]; then kill $server; wait $server; server=; fi; }
await_server() { server=$!; until grep -q '^serving ' server.log; do kill -0 $server; sleep 0.2; done; }
trap stop_server EXIT
set -v
"""


def script_of(page):
    script = ""
    for name, language, text in BLOCK.findall(page.read_text("utf-8")):
        if name:
            script += f"printf %s {shlex.quote(text)} > {name}\n"
        elif language == "sh":
            started = r"stop_server\n: > server.log\n\g<0> > server.log 2>&1 &\nawait_server"
            # What precedes the server on its line must not go into the background with it.
            text = re.sub(r"(?m)^(.*) && (tfl serve .*)$", r"\1\n\2", text)
            script += re.sub(r"(?m)^tfl serve .*$", started, text)
    # Under -e, the shell would pass over a failure on the left of &&.
    return re.sub(r"(?m)^(.* && .*)$", r"\1 || exit", script)


def check(page):
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="tfl-manual-") as folder:
        command = ["bash", "-c", PRELUDE + script_of(page)]
        done = subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
    print(f"{'FAILED' if done.returncode else 'ok'}: {page.name}, {time.monotonic() - started:.0f} s", flush=True)
    if done.returncode or len(sys.argv) > 1:
        print(done.stdout)
    return not done.returncode


if __name__ == "__main__":
    pages = list(map(Path, sys.argv[1:])) or [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    failed = [page for page in pages if script_of(page) and not check(page)]
    sys.exit(bool(failed))
