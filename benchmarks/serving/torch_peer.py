"""The ranker in PyTorch behind plain FastAPI routes, on uvicorn with uvloop and httptools as ours is."""

from __future__ import annotations

import runpy
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import torch
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel
from safetensors.torch import load_file
from starlette.types import ASGIApp, Receive, Scope, Send

from benchmarks.serving.work import RECIPE, START_SECONDS

ROUTES = {"def route": "/in-a-thread", "async route": "/on-the-loop"}
NOTHING = "/nothing"
"""Answered before FastAPI sees it, which shows the most that any application on uvicorn could do."""
FIXED = b'{"id":"0","data":[0]}'


class Rows(BaseModel):
    id: str
    user: list[int]
    film: list[int]
    genres: list[int]
    genre_offsets: list[int]
    history: list[list[int]]
    dense: list[list[float]]


class Scores(BaseModel):
    id: str
    data: list[float]


def load_ranker() -> torch.nn.Module:
    model: torch.nn.Module = runpy.run_path(str(RECIPE / "model.py"))["build"]().eval()
    model.load_state_dict(load_file(RECIPE / "generated" / "weights.safetensors"))
    return model


@contextmanager
def serve_peer(module: str = __name__) -> Iterator[int]:
    """Yields the port of a module that calls `listen`."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # Connections inherit it, as they would on a socket of uvicorn's own.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        port, descriptor = listener.getsockname()[1], listener.fileno()
        process = subprocess.Popen([sys.executable, "-m", module, str(descriptor)], pass_fds=[descriptor])
    with process:
        try:
            with closing(HTTPConnection("127.0.0.1", port, timeout=START_SECONDS)) as connection:
                connection.request("GET", "/openapi.json")
                connection.getresponse().read()
            yield port
        finally:
            process.terminate()


def main() -> None:
    # One row is too little work to share out.
    torch.set_num_threads(1)
    model, app = load_ranker(), FastAPI()

    @app.post(ROUTES["def route"])
    def score(rows: Rows) -> Scores:
        with torch.inference_mode():
            logits = model(**{name: torch.tensor(values) for name, values in rows if name != "id"})
        return Scores(id=rows.id, data=logits.tolist())

    @app.post(ROUTES["async route"])
    async def score_here(rows: Rows) -> Scores:
        return score(rows)

    async def front(scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") != NOTHING:
            await app(scope, receive, send)
            return
        await receive()
        headers = [(b"content-length", b"%d" % len(FIXED))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": FIXED})

    listen(front)


def listen(app: ASGIApp) -> None:
    config = uvicorn.Config(app, loop="uvloop", http="httptools", access_log=False, log_level="warning")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])


if __name__ == "__main__":
    main()
