"""The routed ranker in PyTorch behind FastAPI, with features in a dict, and on one route results too.

It reads plain lists with orjson and checks nothing, which is the least that a server can do.
"""

from __future__ import annotations

import timeit
from typing import Any

import numpy as np
import orjson
import torch
from fastapi import FastAPI, Request, Response

from benchmarks.routed_ranker import Eager
from benchmarks.serving.torch_peer import listen
from benchmarks.traffic.movielens import CANDIDATES, COLD_HISTORY
from tensorsmith.adapters import BASE


def quickest() -> Eager:
    """With whichever of its two ways to apply heads is faster here."""
    model, seconds = Eager(), {}
    model.layer.chosen = torch.arange(CANDIDATES) % 2
    hidden = torch.zeros(CANDIDATES, model.layer.down.shape[2])
    for gathers in (False, True):
        model.prepare(1, gathers)
        seconds[gathers] = min(timeit.repeat(lambda: model.layer(hidden), number=20, repeat=20))
    model.prepare(1, seconds[True] < seconds[False])
    return model


def main() -> None:
    torch.set_grad_enabled(False)
    model, app = quickest(), FastAPI()
    features: dict[tuple[str, int], list[int] | None] = {}
    """By route and user, since each route plays the log for itself."""
    results: dict[tuple[bytes, tuple[int, ...]], bytes] = {}

    def score(body: bytes, history: list[int] | None) -> bytes:
        given: dict[str, Any] = orjson.loads(body)
        batch = {name: np.array(given[name], np.float32 if name == "dense" else np.int64) for name in given}
        batch["history"] = np.tile(history or COLD_HISTORY, (len(batch["user"]), 1))
        with torch.inference_mode():
            if history:
                outputs = model.run(batch)
            else:
                chosen = model.layer.chosen = torch.full([len(batch["user"])], BASE)
                logits = model.ranker(**{name: torch.from_numpy(array) for name, array in batch.items()})
                outputs = {"output": logits.numpy(), "adapter": chosen.numpy()}
        return orjson.dumps(
            {"outputs": [{"data": each} for each in outputs.values()]}, None, orjson.OPT_SERIALIZE_NUMPY
        )

    @app.post("/features/{route}")
    async def write(route: str, request: Request) -> Response:
        given = orjson.loads(await request.body())
        features[route, given["user"]] = given["inputs"].get("history")
        return Response(b"{}")

    @app.post("/computed/{user}")
    async def compute(user: int, request: Request) -> Response:
        return Response(score(await request.body(), features.get(("computed", user))))

    @app.post("/cached/{user}")
    async def recall(user: int, request: Request) -> Response:
        body, history = await request.body(), features.get(("cached", user))
        if (key := (body, tuple(history or ()))) not in results:
            results[key] = score(body, history)
        return Response(results[key])

    listen(app)


if __name__ == "__main__":
    main()
