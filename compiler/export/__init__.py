"""Opens a recipe's model and exports it as a graph. Only this package imports the training frameworks."""

from __future__ import annotations

import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from tensorsmith.compiler.adapters.files import AdapterFiles
from tensorsmith.compiler.export.source import Source
from tensorsmith.compiler.recipe import RecipeFile
from tensorsmith.compiler.recipe.adapter_checks import ROUTED_DECODER
from tensorsmith.errors import MissingExtraError, RecipeError
from tensorsmith.progress import Progress
from tensorsmith.signature import Signature

if TYPE_CHECKING:
    from tensorsmith.compiler.export.router import RouterSource


def open_source(file: RecipeFile, progress: Progress) -> Source:
    adapters = file.recipe.adapters
    if adapters and adapters.lora and file.recipe.model.onnx is None:
        _require("compiling a model with adapters", "torch", "peft")
    source = _open_model(file, progress)
    if source.decoder and adapters and adapters.router:
        source.close()
        raise RecipeError(ROUTED_DECODER, key=("adapters", "router"))
    if file.recipe.passes.page_kv is None or file.recipe.model.hf is not None:
        return source
    from tensorsmith.compiler.export.as_decoder.source import DecoderSource

    try:
        return DecoderSource(source, file, progress)
    except BaseException:
        source.close()
        raise


def open_router(file: RecipeFile, signature: Signature, progress: Progress) -> RouterSource:
    _require("compiling a router", "torch", "safetensors")
    from tensorsmith.compiler.export import router

    return router.open_router(file, signature, progress)


def unpickle_adapter(adapter: AdapterFiles, scratch: Path) -> AdapterFiles:
    _require(f"reading {adapter.weights}", "torch", "peft")
    from tensorsmith.compiler.export.lora.loading import as_safetensors

    return as_safetensors(adapter, Path(tempfile.mkdtemp(dir=scratch)))


def _open_model(file: RecipeFile, progress: Progress) -> Source:
    model = file.recipe.model
    if model.onnx is not None:
        from tensorsmith.compiler.export.onnx_source import OnnxSource

        return OnnxSource(file, progress)
    if model.torch is not None:
        _require("compiling a PyTorch model", "torch", "safetensors")
        with progress.stage("Load the model"):
            from tensorsmith.compiler.export.torch_source import TorchSource

            return TorchSource(file, progress)
    _require("compiling a Hugging Face model", "torch", "transformers")
    with progress.stage("Load the model"):
        from tensorsmith.compiler.export.hf_opening import open_hugging_face

        return open_hugging_face(file, progress)


def _require(purpose: str, *packages: str) -> None:
    for package in packages:
        if find_spec(package) is None:
            raise MissingExtraError(purpose, package, "export")
