"""`--workers N`: starts this command again under mpiexec, and makes the ranks look like one process.

Each rank connects to a socket of the launcher's and is handed the launcher's own standard streams, so terminals, pipes
and exit codes work as usual, and mpiexec's chatter stays out of them. If either end dies, the other knows.
"""

from __future__ import annotations

import contextlib
import os
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from tfl.graphio.diagnostics import TflError
from tfl.graphio.extras import how_to_install
from tfl.graphio.signals import handling_endings

_ADDRESS = "TFL_LAUNCHER"
# With these, mpiexec would start ranks on the other machines of a batch job, which cannot reach the launcher's socket.
_JOB_SETTINGS = ("SLURM_", "PBS_", "LSB_", "SGE_", "PE_HOSTFILE", "LOADL_", "COBALT_", "PMI_", "PMIX_")
_HOST_LISTS = ("HYDRA_HOST_FILE", "I_MPI_HYDRA_HOST_FILE", "HYDRA_BOOTSTRAP", "I_MPI_HYDRA_BOOTSTRAP")
# The ranks divide the cores themselves. Open MPI would bind each of two ranks to one, and refuse more ranks than cores.
_UNBOUND = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",  # Open MPI 4.
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_hwloc_default_binding_policy": "none",  # Open MPI 5.
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "I_MPI_PIN": "0",
}


class Lifeline:
    """A rank's connection to its launcher, if it has one."""

    def __init__(self) -> None:
        address = os.environ.pop(_ADDRESS, None)
        self.connection = socket.socket(socket.AF_UNIX) if address else None
        if self.connection and address:
            self.connection.connect(address)
            for target, stream in enumerate(socket.recv_fds(self.connection, 1, 3)[1]):
                os.dup2(stream, target)
                os.close(stream)
            threading.Thread(target=self._obey, daemon=True).start()

    def _obey(self) -> None:
        assert self.connection
        with contextlib.suppress(OSError):
            while number := self.connection.recv(1):
                signal.pthread_kill(threading.main_thread().ident or 0, number[0])
        os._exit(1)

    def say(self, word: str, number: int) -> None:
        if self.connection:
            with contextlib.suppress(OSError):
                self.connection.sendall(f"{word} {number}\n".encode())


def launch(count: int, arguments: Sequence[str]) -> int:
    """Runs a command line on `count` ranks, and gives its exit code."""
    import importlib.util

    mpiexec = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
    if not mpiexec or not importlib.util.find_spec("mpi4py") or os.name == "nt":
        raise TflError("--workers needs MPI, on Linux or macOS", help=how_to_install("mpi"), code="extra")
    with (
        tempfile.TemporaryDirectory(prefix="tfl-") as folder,
        tempfile.TemporaryFile() as log,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        listener.bind(address := os.path.join(folder, "ranks"))
        listener.listen(count)
        process = subprocess.Popen(
            [mpiexec, "-n", str(count), sys.executable, "-P", "-m", "tfl.cli", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**_UNBOUND, **_outside_of_any_job(), _ADDRESS: address},
            start_new_session=True,
        )
        watch = _Watch(listener)
        try:
            watch.until_ended(process)
        finally:
            watch.end(process)
        if watch.code is not None:
            return watch.code
        log.seek(0)
        raise watch.failure(log.read().decode(errors="replace"), "train" in arguments[:1])


def _outside_of_any_job() -> dict[str, str]:
    """This process's environment. Options of the MPI library, which have _MCA_ in their names, stay."""
    return {
        name: value
        for name, value in os.environ.items()
        if "_MCA_" in name or not name.startswith(_JOB_SETTINGS + _HOST_LISTS)
    }


class _Watch:
    def __init__(self, listener: socket.socket) -> None:
        self.listener = listener
        self.ranks: dict[socket.socket, int | None] = {}
        self.code: int | None = None
        self.lost: list[int | None] = []
        self.signal = 0

    def until_ended(self, process: subprocess.Popen[bytes]) -> None:
        with handling_endings(self._pass_on), selectors.DefaultSelector() as selector:
            selector.register(self.listener, selectors.EVENT_READ)
            while (events := selector.select(0.05)) or process.poll() is None:
                for key, _ in events:
                    self._serve(key.fileobj, selector)  # type: ignore[arg-type]
                if self.code is None and self.lost:
                    break
        self.code = 128 + self.signal if self.code is None and self.signal else self.code

    def _serve(self, ready: socket.socket, selector: selectors.BaseSelector) -> None:
        if ready is self.listener:
            connection = ready.accept()[0]
            socket.send_fds(connection, [b"."], [0, 1, 2])
            selector.register(connection, selectors.EVENT_READ)
            self.ranks[connection] = None
            return
        lines = b""
        with contextlib.suppress(OSError):
            lines = ready.recv(4096)
        for word, number in map(bytes.split, lines.splitlines()):
            if word == b"rank":
                self.ranks[ready] = int(number)
            else:
                self.code = int(number)
        if not lines:
            selector.unregister(ready)
            self.lost.append(self.ranks[ready])

    def _pass_on(self, number: int, frame: object) -> None:
        self.signal = number
        if not self.ranks:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
        for connection in self.ranks:
            with contextlib.suppress(OSError):
                connection.send(bytes([number]))

    def end(self, process: subprocess.Popen[bytes]) -> None:
        for connection in self.ranks:
            connection.close()
        self.listener.close()
        try:
            process.wait(3)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def failure(self, log: str, is_training: bool) -> TflError:
        if not self.lost or self.lost[0] is None:
            said = [line.strip() for line in log.splitlines() if line.strip(" =")]
            return TflError(
                f"the workers did not start: {' '.join(said[:3]) or 'mpiexec gave no reason'}", code="workers"
            )
        help = (
            "look for a lack of memory in the system's log"
            + "; go on from the last checkpoint with --resume" * is_training
        )
        return TflError(
            f"worker {self.lost[0]} was killed or crashed, so all workers were stopped", help=help, code="workers"
        )
