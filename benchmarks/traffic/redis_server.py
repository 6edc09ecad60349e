"""A real Redis or Valkey on loopback, which a benchmark may freeze, kill and start again."""

from __future__ import annotations

import shutil
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import redis

from benchmarks.serving.work import START_SECONDS


class RedisServer:
    def __init__(self, folder: Path) -> None:
        if not (program := shutil.which("redis-server") or shutil.which("valkey-server")):
            raise SystemExit("this benchmark needs Redis. Put tests/with-programs before its command")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self._command = [
            program,
            "--bind",
            "127.0.0.1",
            "--port",
            str(port),
            "--save",
            "",
            "--dir",
            str(folder),
        ]
        self.url = f"redis://127.0.0.1:{port}"
        self.client = redis.Redis.from_url(self.url, protocol=2)
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        end = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < end:
            with suppress(redis.ConnectionError):
                self.client.ping()
                return
            time.sleep(0.01)
        self.close()
        raise RuntimeError("Redis did not start")

    def close(self) -> None:
        """With SIGKILL."""
        self.process.kill()
        self.process.wait()
