"""Both ends of the pipe to a peer. A waiting worker is blocked on a read, and takes no CPU from the others."""

from __future__ import annotations

import importlib
import os
import pickle
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

ROOT = Path(__file__).parents[2]
QUIET = {
    "TQDM_DISABLE": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "OLIVE_DISABLE_TELEMETRY": "1",
    "CI": "true",
    "NNCF_CI": "1",
}
"""No peer reports home. OpenVINO and NNCF take the last two to mean that."""


class Remote:
    def __init__(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        self._requests, self._replies = requests, replies

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self.ask, method)

    def ask(self, *request: object) -> Any:
        _send(self._requests, request)
        try:
            return pickle.load(self._replies)
        except EOFError:
            raise SystemExit("A peer stopped. Its error is above.") from None


@contextmanager
def start(python: Path, module: str, **settings: object) -> Iterator[Remote]:
    """The `Peer(**settings)` of `module`, run by `python`."""
    command, pipe = [str(python), "-m", __name__], subprocess.PIPE
    # NumPy only picks the best token, and must not start threads beside the engine's.
    variables = os.environ | QUIET | {"OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=ROOT, env=variables, stdin=pipe, stdout=pipe) as process:
        remote = Remote(cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout))
        remote.ask(module, settings)
        yield remote


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def main() -> None:
    # Whatever the engine prints goes to stderr, not among the replies.
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    module, settings = pickle.load(requests)
    peer = importlib.import_module(module).Peer(**settings)
    _send(replies, None)
    while requests.peek(1):
        method, *arguments = pickle.load(requests)
        _send(replies, getattr(peer, method)(*arguments))


if __name__ == "__main__":
    main()
