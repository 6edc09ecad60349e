"""What every source that is a PyTorch module shares: the reference run, the cached export and its key."""

from __future__ import annotations

import ctypes
import gc
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

import tensorsmith.dialect
import tensorsmith.graph
from tensorsmith.compiler.adapters.files import AdapterFiles
from tensorsmith.compiler.cache import cached
from tensorsmith.compiler.export.bounds import Bounds, confirm_bounds
from tensorsmith.compiler.export.calling import Caller
from tensorsmith.compiler.export.example import Limits, find_example
from tensorsmith.compiler.export.failures import blaming
from tensorsmith.compiler.export.fingerprint import Fingerprint, hash_tensor
from tensorsmith.compiler.export.quiet import quiet
from tensorsmith.compiler.export.source import Mix, Source
from tensorsmith.compiler.export.state import identity, make_float32, registered
from tensorsmith.compiler.export.tables.backing import Backing
from tensorsmith.compiler.export.tables.stored import StoredTables
from tensorsmith.compiler.trial import trial_engine
from tensorsmith.errors import ModelError
from tensorsmith.graph import files
from tensorsmith.hashing import hash_file, hash_json
from tensorsmith.progress import Progress
from tensorsmith.runtime.adapters.originals import Originals, fingerprints
from tensorsmith.runtime.threads import usable_cpus
from tensorsmith.signature import Batch, TensorSpec
from tensorsmith.version import VERSION

GRAPH = "model.onnx"
BOUNDS = "bounds.json"
LEFT_OUT = "tables.json"
"""The weights that the graph has no copy of, since they are read from the source's own file."""


class ModuleSource(Source):
    """A subclass builds its module, then calls `adopt` and `seal`."""

    framework = "PyTorch"

    def __init__(self, progress: Progress, merged: AdapterFiles | None = None) -> None:
        self.merged = merged
        """The adapter that `adopt` folds into the module."""
        self.progress = progress
        self.notes = []
        self.default_axes = {}
        self.versions = {"torch": version("torch")}
        self._caller: Caller | None = None
        self._tables = StoredTables()

    def context(self) -> AbstractContextManager[None]:
        """What must be in place whenever the module's code runs."""
        return nullcontext()

    def adopt(
        self,
        module: torch.nn.Module,
        specs: Sequence[TensorSpec],
        limits: Mapping[str, Limits],
        backings: Sequence[Backing] = (),
    ) -> None:
        """`backings` are the files that the module's tensors may be mapped from."""
        found = self._tables.adopt(module, backings)
        with self._running(threads=1), self._tables.watching(), blaming("eval()", module):
            module.eval()
            # A module may override train() so as to stay in training mode.
            for child in module.modules():
                child.training = False
        if found := found | make_float32(module):
            self.notes.append(f"The model's {' and '.join(sorted(found))} weights are computed in float32.")
        self._specs, self._limits = tuple(specs), limits
        self._caller = Caller(module, [spec.name for spec in specs], widen=bool(found))
        # One thread, since the order of a sum, and so the key, would depend on their number.
        with self._running(threads=1), self._tables.watching():
            if self.merged:
                self._merge(self.merged)
            self._example = find_example(self._caller, specs, limits)
        self.working_sizes = self._example.sizes
        self.notes += self._tables.settle()
        self.reads_tables = self._tables.any

    def _merge(self, adapter: AdapterFiles) -> None:
        from tensorsmith.compiler.export.lora.merging import merge

        caller = self._open()
        doubts = merge(caller.model, adapter, lambda: find_example(caller, self._specs, self._limits).outputs)
        self.notes += adapter.merged_notes(doubts)
        self.versions["peft"] = version("peft")
        release_memory()

    def seal(self, folder: Path, contents: object) -> None:
        """Sets `key`. `contents` stands for the files that the model was built from, but for its adapter's."""
        folders = (
            Path(__file__).parent,
            *map(Path, (*tensorsmith.graph.__path__, *tensorsmith.dialect.__path__)),
        )
        self.key = hash_json(
            {
                "tensorsmith": [
                    VERSION,
                    [hash_file(path) for each in folders for path in sorted(each.rglob("*.py"))],
                ],
                "libraries": self.versions
                | {name: version(name) for name in ("onnx", "onnx-ir", "onnxscript")},
                "inputs": [asdict(spec) for spec in self._specs],
                "sizes": {
                    axis: [size, self._limits.get(axis, Limits()).fixed]
                    for axis, size in self._example.sizes.items()
                },
                "files": contents,
                "adapter": self.merged and list(self.merged.hashes.values()),
                "module": Fingerprint(folder, self._tables.marks()).of(self._open().model),
                "outputs": [[name, hash_tensor(each)] for name, each in self._example.outputs.items()],
            }
        )

    def export(self) -> ir.Model:
        folder, reused = cached("export", self.key, self._write)
        if reused:
            self.progress.note("Export: reused from the cache, since the model has not changed.")
        stored = json.loads((folder / BOUNDS).read_text())
        self.bounds = {axis: (low, high) for axis, (low, high) in stored.items()}
        for axis, (low, high) in self.bounds.items():
            self._check_bounds(axis, low, high)
        return self._load(folder)

    def _load(self, folder: Path) -> ir.Model:
        model = files.load(folder / GRAPH)
        self._tables.put_back(model, json.loads((folder / LEFT_OUT).read_text()))
        return model

    def run(self, batch: Batch) -> Batch:
        with self.runner() as run:
            return run(batch)

    @contextmanager
    def runner(self) -> Iterator[Callable[[Batch], Batch]]:
        with self._running(usable_cpus()), self._tables.watching(), torch.inference_mode():
            yield self._call

    @contextmanager
    def with_adapters(self, adapters: Sequence[AdapterFiles]) -> Iterator[Mix]:
        with self._running(usable_cpus()), self._tables.watching():
            from tensorsmith.compiler.export.lora.mixing import holding

            self.versions["peft"] = version("peft")
            with holding(self._open().model, adapters) as set_shares:

                def mix(batch: Batch, shares: Sequence[float]) -> Batch:
                    set_shares(shares)
                    with torch.inference_mode():
                        return self._call(batch)

                yield mix

    def fingerprints(self) -> Originals:
        model, tables = self._open().model, []
        for getter in ("get_input_embeddings", "get_output_embeddings"):
            with suppress(AttributeError, NotImplementedError):
                tables += getattr(model, getter)().parameters()
        named = registered(model)
        found = {identity(each): each for each in tables}
        with self._tables.watching():
            hashes = {key: fingerprints(each.numpy(force=True)) for key, each in found.items()}
        return {name: hashes[identity(each)] for name, each in named.items() if identity(each) in hashes}

    def _call(self, batch: Batch) -> Batch:
        caller = self._open()
        # Copies, since a model may write to its inputs or return its own state.
        inputs = [torch.from_numpy(np.array(batch[name], order="C")) for name in caller.names]
        with blaming("the source model", caller.model):
            return {name: each.numpy(force=True).copy() for name, each in caller(inputs).items()}

    def close(self) -> None:
        self._caller, self._tables = None, StoredTables()
        release_memory()

    def _open(self) -> Caller:
        if self._caller is None:
            raise ValueError("the source is closed")
        return self._caller

    @contextmanager
    def _running(self, threads: int) -> Iterator[None]:
        before, fast_path = torch.get_num_threads(), torch.backends.mha.get_fastpath_enabled()
        torch.set_num_threads(threads)
        # The fast path cannot be exported, and zeroes padded positions where the plain one computes them.
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with quiet(), self.context():
                yield
        finally:
            torch.set_num_threads(before)
            torch.backends.mha.set_fastpath_enabled(fast_path)

    def _write(self, folder: Path) -> None:
        with self.progress.stage("Export"), self._running(usable_cpus()):
            model, ranges = self._trace()
        (folder / LEFT_OUT).write_text(json.dumps(self._tables.leave_out(model)))
        with self.progress.stage("Store the weights", files.weight_bytes(model)) as advance:
            files.save(model, folder / GRAPH, advance)
        bounds = confirm_bounds(
            ranges,
            self._specs,
            self._example,
            self.run,
            lambda: trial_engine(self._load(folder), folder),
        )
        (folder / BOUNDS).write_text(json.dumps(bounds))

    def _trace(self) -> tuple[ir.Model, Bounds]:
        """An axis whose limits leave it one size stays dynamic too, unless the model depends on that size."""
        # Importing the exporter takes seconds, which a reused export does not pay.
        from tensorsmith.compiler.export.tracing import trace

        caller = self._open()
        if freed := {axis: Limits(opt=each.max) for axis, each in self._limits.items() if each.fixed}:
            with suppress(ModelError):
                limits = {**self._limits, **freed}
                with self._tables.watching():
                    example = find_example(caller, self._specs, limits)
                if example.calls == self._example.calls:
                    return trace(caller, self._specs, limits, example)
        return trace(caller, self._specs, self._limits, self._example)

    def _check_bounds(self, axis: str, low: int, high: int | None) -> None:
        stated = self._limits.get(axis, Limits())
        span = f"from {max(low, 1)}" + (" up" if high is None else f" to {high}")
        finding = f"the export holds for axis {axis!r} {span} only, since the model branches on that size or limits it"
        if (stated.min or low) < low or (high is not None and (stated.max or high) > high):
            raise ModelError(f"{finding}. Keep the axis's min and max within that, or remove the branch")
        if axis not in self.default_axes and (note := f"T{finding[1:]}.") not in self.notes:
            self.notes.append(note)


def release_memory() -> None:
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
