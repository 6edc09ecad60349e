"""Starts the Triton server that `make test-triton` installs, on loopback, over a repository or an artifact."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

from tensorsmith.serving.shipping.shipment import ship

INSTALLED = Path(sys.prefix, "triton")
HOME = INSTALLED / "server"
MISSING = "the Triton server is not installed: `make test-triton` installs it"
LOOPBACK = "127.0.0.1"
START_SECONDS, STOP_SECONDS = 300, 60


@dataclass(frozen=True)
class Triton:
    port: int
    """HTTP's."""
    grpc_port: int
    process: subprocess.Popen[bytes]
    log: Path

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.port}"


def is_installed() -> bool:
    return (INSTALLED / "installed").exists()


@contextmanager
def serve_artifact(
    artifact: Path,
    *,
    threads: int | None = 1,
    instances: int = 1,
    wrap: bool = False,
    options: Sequence[str] = (),
) -> Iterator[Triton]:
    """The Python backend over our engine, as `ship` writes it. The model has the recipe's name.

    It takes the same requests as our server. With `wrap`, each shape in a request is `[1, *shape]`, and Triton's own
    batcher gathers requests, which is its fastest way to serve the ranker: a fair comparison measures that.

    Each instance is a process with `threads` threads. A small model's idle threads spin on cores that Triton needs.
    """
    with tempfile.TemporaryDirectory() as name:
        repository = Path(name, "models")
        config = repository / ship(artifact, repository, backend="python", wrap=wrap).model / "config.pbtxt"
        tuned = config.read_text().replace("count: 1 ", f"count: {instances} ")
        if threads:
            tuned += f'parameters {{ key: "threads" value {{ string_value: "{threads}" }} }}\n'
        config.write_text(tuned)
        with serve_repository(repository, ["--allow-metrics=false", *options]) as triton:
            yield triton


@contextmanager
def serve_repository(
    repository: Path, options: Sequence[str] = (), *, numpy_1: bool = True
) -> Iterator[Triton]:
    """Yields once the server is ready. Without `numpy_1`, the backend sees this environment's NumPy."""
    if not is_installed():
        raise RuntimeError(MISSING)
    ports = _free_ports(3)
    command = [
        str(HOME / "bin" / "tritonserver"),
        f"--model-repository={repository}",
        f"--backend-directory={HOME / 'backends'}",
        # Every config is whole, and completing one would import the model in one more process.
        "--disable-auto-complete-config",
        *options,
    ]
    for service, port in zip(("http", "grpc", "metrics"), ports, strict=True):
        command += [f"--{service}-address={LOOPBACK}", f"--{service}-port={port}"]
    with (
        tempfile.NamedTemporaryFile(suffix=".log") as log,
        subprocess.Popen(command, env=_environment(numpy_1), stdout=log, stderr=log) as process,
    ):
        try:
            triton = Triton(ports[0], ports[1], process, Path(log.name))
            _wait_until_ready(triton)
            yield triton
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_SECONDS)
            process.kill()


def _environment(numpy_1: bool) -> dict[str, str]:
    """The backend embeds the Python that it finds first on the path."""
    venv = INSTALLED if numpy_1 else Path(sys.prefix)
    first = {"PATH": str(venv / "bin"), "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR")}
    return dict(os.environ) | {
        name: os.pathsep.join(filter(None, [path, os.environ.get(name)])) for name, path in first.items()
    }


def _free_ports(count: int) -> list[int]:
    sockets = [socket.create_server((LOOPBACK, 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


def _wait_until_ready(triton: Triton) -> None:
    deadline = time.monotonic() + START_SECONDS
    while triton.process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), closing(HTTPConnection(LOOPBACK, triton.port, timeout=5)) as connection:
            connection.request("GET", "/v2/health/ready")
            if connection.getresponse().status == 200:
                return
        time.sleep(0.1)
    raise RuntimeError(f"Triton did not become ready:\n{triton.log.read_text(errors='replace')}")
