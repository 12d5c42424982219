"""Starts `tfl serve` on the loopback address."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import tempfile
import time
from typing import NamedTuple

from support import TFL


class Reply(NamedTuple):
    status: int
    body: object
    headers: dict


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        line = process.stdout.readline()
        assert line, self.log
        self.name, self.url = json.loads(line).values()
        self.port, self.model = int(self.url.rpartition(":")[2]), f"/v1/models/{self.name}"

    @property
    def log(self):
        return os.pread(self._log.fileno(), 2**20, 0).decode()

    def send(self, path, body=None, headers=None):
        """Gives the connection, whose answer is still to be read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def ask(self, path, body=None, headers=None):
        with contextlib.closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            text, is_json = response.read().decode(), "json" in response.headers["Content-Type"]
            return Reply(response.status, json.loads(text) if is_json else text, dict(response.headers))

    def predict(self, instances):
        """The predictions, or the error's text."""
        body = self.ask(f"{self.model}:predict", {"instances": instances}).body
        return body.get("predictions") or body["error"]

    def metric(self, name):
        return float(re.search(rf"^{name} (.*)", self.ask("/metrics").body, re.M)[1])

    def openai(self):
        import openai

        client = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, http_client=client)


@contextlib.contextmanager
def serving(model, *flags, env=None):
    command = [*TFL, "serve", *map(str, (model, *flags)), "--port", "0", "--json"]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=os.environ | (env or {})) as process,
    ):
        try:
            yield (server := Server(process, log))
            assert "internal error" not in server.log and "Traceback" not in server.log, server.log
        finally:
            process.kill()


def wait_until(holds, seconds=120):
    end = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < end
        time.sleep(0.02)
