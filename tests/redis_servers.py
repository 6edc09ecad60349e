"""A real Redis or Valkey on a socket of its own, which a test may stop, freeze and start again."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import redis

from tests.servers import until

PROGRAM = shutil.which("redis-server") or shutil.which("valkey-server")


def require_redis():
    if not PROGRAM:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("no Redis: run the tests with `make test`, or `apt-get install redis-server`")


class Redis:
    def __init__(self, folder):
        self.socket = Path(folder, "socket")
        self.url = f"unix://{self.socket}"
        self.client = redis.Redis.from_url(self.url, protocol=2)
        self.start()

    def start(self):
        command = [
            PROGRAM,
            "--port",
            "0",
            "--unixsocket",
            self.socket,
            "--save",
            "",
            "--dir",
            self.socket.parent,
        ]
        self.socket.unlink(missing_ok=True)
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        until(self.socket.exists)
        until(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def _answers(self):
        with suppress(redis.ConnectionError):
            return self.client.ping()


@contextmanager
def run_redis():
    # A socket's path is short, and pytest's folders are not.
    with tempfile.TemporaryDirectory() as folder:
        server = Redis(folder)
        try:
            yield server
        finally:
            server.kill()
