"""The class that a shipped `model.py` hands to Triton's Python backend. Repositories import it from here."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.errors import ArtifactError
from tensorsmith.runtime.loading import load
from tensorsmith.serving.shipping import ARTIFACT
from tensorsmith.serving.shipping.python_backend.batches import Batches, QueuedBatches
from tensorsmith.serving.shipping.python_backend.instance import read_instance
from tensorsmith.serving.shipping.python_backend.texts import Texts
from tensorsmith.serving.shipping.python_backend.wire import Request, Response, Wire


class TritonPythonModel:
    """One instance of a model, in a process of its own."""

    def initialize(self, args: Mapping[str, str]) -> None:
        # The module exists only in that process.
        import triton_python_backend_utils

        wire = Wire(triton_python_backend_utils)
        folder = Path(args["model_repository"], args["model_version"], ARTIFACT)
        manifest, config = read_manifest(folder), json.loads(args["model_config"])
        instance = read_instance(config, args)
        decoupled = bool(config.get("model_transaction_policy", {}).get("decoupled"))
        if decoupled != bool(manifest.decoder) or (manifest.decoder and config["max_batch_size"]):
            raise ArtifactError(f"config.pbtxt does not fit {folder}. Ship it again with --replace-config")
        with ExitStack() as stack:
            engine = stack.enter_context(
                load(folder, threads=instance.threads, hosts=instance.hosts, replicas=instance.replicas)
            )
            self._answerer: Batches | QueuedBatches | Texts
            if manifest.decoder:
                self._answerer = stack.enter_context(Texts(wire, engine))
            else:
                self._answerer = Batches(wire, engine, manifest, wrapped=instance.wrapped)
                if not config["max_batch_size"] and manifest.signature.independent_rows:
                    self._answerer = stack.enter_context(QueuedBatches(wire, self._answerer))
            self._open = stack.pop_all()

    def execute(self, requests: Sequence[Request]) -> list[Response] | None:
        """None if the responses are sent later."""
        return self._answerer.answer(requests)

    def finalize(self) -> None:
        self._open.close()
