"""An ONNX file as the source model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import onnx
import onnx_ir as ir
import onnxruntime

from tensorsmith.compiler.adapters.files import AdapterFiles, find_merged
from tensorsmith.compiler.export.lora.onnx_weights import merge_update
from tensorsmith.compiler.export.onnx_axes import Axes
from tensorsmith.compiler.export.onnx_cleaning import open_model
from tensorsmith.compiler.export.onnx_opset import raise_opset
from tensorsmith.compiler.export.onnx_reference import Reference, check_kernels
from tensorsmith.compiler.export.source import Mix, Source
from tensorsmith.compiler.export.source_files import hash_files
from tensorsmith.compiler.recipe import RecipeFile
from tensorsmith.errors import ModelError, RecipeError
from tensorsmith.graph import files
from tensorsmith.graph.checking import check, infer_shapes, prune
from tensorsmith.graph.tensors import FileTensor, Watched, dims
from tensorsmith.hashing import hash_json
from tensorsmith.progress import Progress
from tensorsmith.signature import Batch
from tensorsmith.version import VERSION


class OnnxSource(Source):
    framework = "ONNX Runtime"

    def __init__(self, file: RecipeFile, progress: Progress) -> None:
        self._path = file.resolve(file.recipe.model.onnx or "")
        if not self._path.is_file():
            problem = "is a folder" if self._path.is_dir() else "does not exist"
            raise RecipeError(
                f"{self._path} {problem}. Give the path of an .onnx file, relative to the recipe",
                key=("model", "onnx"),
            )
        paths = (self._path, *files.data_files(self._path))
        self._watched = {path: Watched(path) for path in paths}
        digests = list(hash_files(paths, progress).values())
        self.hashes = dict(zip(map(file.portable, paths), digests, strict=True))
        self._merged = find_merged(file)
        if self._merged:
            self.hashes |= self._merged.hashes
            digests += self._merged.hashes.values()
        self.versions = {"onnx": onnx.__version__, "onnxruntime": onnxruntime.__version__}
        self.key = hash_json([digests, self.versions, VERSION])
        self.default_axes = {}
        self.notes = []
        self._reference: Reference | None = None

    def export(self) -> ir.Model:
        model = open_model(self._path)
        for value in model.graph.initializers.values():
            if isinstance(tensor := value.const_value, FileTensor):
                watched = self._watched.get(tensor.path)
                value.const_value = FileTensor(
                    tensor.path, tensor.offset, tensor.dtype, dims(tensor), watched
                )
        merged = self._merged.merged_notes(merge_update(model, self._merged)) if self._merged else []
        reference = Reference(self._path)
        types, self.reads_tables = reference.output_types(), bool(reference.tables)
        for value in model.graph.outputs:
            if value.name in types:
                value.type = ir.TensorType(types[value.name])
        _check_interface(model.graph, self._path.name)
        axes = Axes(model.graph, reference.run)
        try:
            self.notes = axes.name_inputs() + merged
            # The first inference gives the ranks that let old operators keep their simplest form.
            infer_shapes(model)
            declared = [value.meta.get("declared") for value in model.graph.outputs]
            raise_opset(model)
            prune(model)
            infer_shapes(model)
            for value, shape in zip(model.graph.outputs, declared, strict=True):
                value.meta["declared"] = shape
            axes.name_outputs()
            check(model)
            check_kernels(model)
        except ModelError as error:
            raise ModelError(f"{self._path}: {error}") from None
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            reason = " ".join(str(error).split())
            raise ModelError(f"{self._path} is not a valid ONNX model: {reason}. Export it again") from None
        return model

    def run(self, batch: Batch) -> Batch:
        if self._reference is None:
            self._reference = Reference(self._path, [self._merged] if self._merged else [])
        return self._reference.run(batch, [1.0] if self._merged else [])

    @contextmanager
    def with_adapters(self, adapters: Sequence[AdapterFiles]) -> Iterator[Mix]:
        self._reference = None
        yield Reference(self._path, adapters).run

    def close(self) -> None:
        self._reference = None


def _check_interface(graph: ir.Graph, file_name: str) -> None:
    for role, values in (("input", graph.inputs), ("output", graph.outputs)):
        for value in values:
            where = f"{file_name}: {role} {value.name!r}"
            if not isinstance(value.type, ir.TensorType):
                raise ModelError(
                    f"{where} is not a tensor ({value.type}). Export the model with tensors only "
                    "(for skl2onnx, pass options={'zipmap': False})"
                )
            if value.type.dtype == ir.DataType.STRING:
                raise ModelError(f"{where} holds strings. Map them to integer ids outside the model")
            if value.type.dtype.numpy().kind not in "biuf" or value.type.dtype.numpy().isbuiltin != 1:
                raise ModelError(
                    f"{where} has type {value.type.dtype.name}, which an engine cannot take or give. "
                    "Export the model with a cast to float32 or an integer there"
                )
            if role == "input" and value.shape is None:
                raise ModelError(
                    f"{where} has no known rank. Export the model with its shape declared; its sizes may be dynamic"
                )
