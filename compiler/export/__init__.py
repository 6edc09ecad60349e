"""Opens a recipe's model and exports it as a graph. Only this package imports the training frameworks."""

from __future__ import annotations

from importlib.util import find_spec

from tensorsmith.compiler.export.source import Source
from tensorsmith.compiler.recipe import RecipeFile
from tensorsmith.errors import MissingExtraError
from tensorsmith.progress import Progress


def open_source(file: RecipeFile, progress: Progress) -> Source:
    source = _open_model(file, progress)
    if file.recipe.passes.page_kv is None or file.recipe.model.hf is not None:
        return source
    from tensorsmith.compiler.export.as_decoder.source import DecoderSource

    try:
        return DecoderSource(source, file, progress)
    except BaseException:
        source.close()
        raise


def _open_model(file: RecipeFile, progress: Progress) -> Source:
    model = file.recipe.model
    if model.onnx is not None:
        from tensorsmith.compiler.export.onnx_source import OnnxSource

        return OnnxSource(file)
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
