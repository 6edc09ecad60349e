"""Real servers on a free loopback port, in a thread or in a process, and a plain client for them."""

import asyncio
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import uvloop
from prometheus_client.parser import text_string_to_metric_families

from tensorsmith.serving.config import ConfigFile
from tensorsmith.serving.http.keys import VARIABLE, Key
from tensorsmith.serving.http.port import Port
from tensorsmith.serving.http.server import Server
from tensorsmith.serving.service import Service

PATIENCE = 60


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)


class Client:
    def __init__(self, url, key=None):
        self.url, self.key = url, key
        self.address = url.removeprefix("http://")

    def request(self, method, path, body=None, headers=None):
        """A dict or a list is sent as JSON. The key is sent unless `headers` has an Authorization of its own."""
        if isinstance(body, dict | list):
            body = json.dumps(body).encode()
        headers = ({"Authorization": f"Bearer {self.key}"} if self.key else {}) | (headers or {})
        with closing(http.client.HTTPConnection(self.address, timeout=PATIENCE)) as connection:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def get(self, path, headers=None):
        return self.request("GET", path, None, headers)

    def post(self, path, body=None, headers=None):
        return self.request("POST", path, body, headers)

    def connect(self):
        """A bare socket."""
        host, port = self.address.split(":")
        return socket.create_connection((host, int(port)), PATIENCE)

    def metric(self, name, **labels):
        """The sum of the samples called `name` that have those labels."""
        families = text_string_to_metric_families(self.get("/metrics").body.decode())
        samples = [each for family in families for each in family.samples if each.name == name]
        return sum(each.value for each in samples if labels.items() <= each.labels.items())


def until(condition, seconds=PATIENCE):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, "it did not come about in time"
        time.sleep(0.01)
    return found


@contextmanager
def _config_file(config):
    if config is None or isinstance(config, Path):
        yield config
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "serve.yaml")
        path.write_text(config if isinstance(config, str) else json.dumps(config, default=str))
        yield path


@contextmanager
def serve(artifact, config=None, *, key=None, **flags):
    """A `Client` that also has the `service`, the `server` and its `loop`. `config` is a dict, YAML or a path."""
    with _config_file(config) as path, closing(Port("127.0.0.1", 0)) as port:
        client = Client(port.url, key)
        client.service = Service(Path(artifact), ConfigFile(path, **{"threads": 1} | flags))
        client.server = Server(client.service, port, key and Key(key))
        port.listen()
        runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        client.loop = runner.get_loop()
        thread = threading.Thread(target=runner.run, args=[client.server.run()], daemon=True)
        thread.start()
        try:
            yield client
        finally:
            for _ in range(2):
                client.loop.call_soon_threadsafe(client.server.stop)
            thread.join(PATIENCE)
            runner.close()


@contextmanager
def serve_process(artifact, config=None, *arguments, key=None, launcher=()):
    """A `Client` of `tensorsmith serve` that also has the `process`, and `events()`, its log so far."""
    environment = {name: value for name, value in os.environ.items() if name != VARIABLE}
    with _config_file(config) as path, tempfile.NamedTemporaryFile() as log:
        command = [
            *launcher,
            sys.executable,
            "-m",
            "tensorsmith",
            "serve",
            artifact,
            "--port",
            "0",
            *arguments,
        ]
        command += ["--config", path] if path else []
        process = subprocess.Popen(command, stderr=log, env=environment | ({VARIABLE: key} if key else {}))

        def events():
            lines = Path(log.name).read_text().split("\n")[:-1]
            return [json.loads(line) for line in lines if line.startswith("{")]

        def listening():
            assert process.poll() is None, Path(log.name).read_text()
            return next((each for each in events() if each["event"] == "listening"), None)

        try:
            client = Client(until(listening)["address"], key)
            client.process, client.events = process, events
            yield client
        finally:
            process.send_signal(signal.SIGTERM)
            try:
                process.wait(PATIENCE)
            finally:
                process.kill()
