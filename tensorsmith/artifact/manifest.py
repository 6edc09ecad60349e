"""`manifest.json`: what an artifact is, where it came from, and the hash of each of its files."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from tensorsmith.adapters import AdapterRecord
from tensorsmith.artifact import FORMAT_VERSION, MANIFEST, TABLE_SUFFIX
from tensorsmith.decoder import DecoderRecord
from tensorsmith.errors import ArtifactError
from tensorsmith.gpu import GpuRecord
from tensorsmith.hashing import hash_file, hash_json
from tensorsmith.progress import Advance, ignore
from tensorsmith.signature import Axis, Signature, TensorSpec
from tensorsmith.split import Meeting, SplitRecord

REPAIR = "Copy the artifact again, or compile it again"


@dataclass(frozen=True)
class FileRecord:
    sha256: str
    bytes: int

    @classmethod
    def of(cls, path: Path, advance: Advance = ignore) -> FileRecord:
        return cls(hash_file(path, advance), path.stat().st_size)


@dataclass(frozen=True)
class TableRecord:
    """Where an embedding table lies in a model's data file, for a runtime that wants to hold it itself."""

    name: str
    dtype: str
    shape: list[int]
    offset: int


@dataclass(frozen=True)
class TableFileRecord:
    """A table in a file of its own, which lies beside the model."""

    name: str
    file: str
    bytes: int
    image_bytes: int
    """The start of the file, which is read at load: the header, the map, the keys and the pinned rows."""
    image_checksum: str
    """The file's identity. The image holds the keys of all the other checksums."""
    rows: int
    pinned_rows: int
    cached_rows: int
    staging_bytes: int
    resident_bytes: int
    """All that the open table adds to a process."""


@dataclass(frozen=True)
class HostRecord:
    """The lookups in a GPU target's tiered tables. Each output of their graph is an input of the GPU's."""

    graph: TargetRecord
    """As the `cpu` target builds it."""
    only_inputs: list[str]
    """The model's inputs that the GPU's graph does not take."""

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> HostRecord:
        return cls(TargetRecord.from_json(content["graph"]), content["only_inputs"])


@dataclass(frozen=True)
class TargetRecord:
    model: str
    """The file to load, relative to the artifact."""
    needs: dict[str, int]
    """The version of each operator set that the model uses. `tensorsmith` stands for our native kernels."""
    prepack: bool = True
    """Whether ONNX Runtime may keep its own repacked copy of float weights."""
    fold_constants: bool = True
    """Whether ONNX Runtime may fold constants at load."""
    checked_inputs: list[str] = field(default_factory=list)
    """Ids and offsets that the native kernel reads as they are and checks itself."""
    tables: list[TableRecord] = field(default_factory=list)
    table_files: list[TableFileRecord] = field(default_factory=list)
    """The model's lookups name them by their place in this list."""
    gpu: GpuRecord | None = None
    split: SplitRecord | None = None
    shards: list[TargetRecord] = field(default_factory=list)
    """With a split, each leg's graph for each place, in a folder of its rank's. `model` is then the first one's."""
    segments: list[TargetRecord] = field(default_factory=list)
    """Of a shard that is cut at its collectives: its graphs, in order. `model` is then the first one's."""
    meetings: list[Meeting] = field(default_factory=list)
    host: HostRecord | None = None

    def graphs(self) -> list[TargetRecord]:
        """The records that stand for one graph each."""
        return [each for part in (*self.shards, *self.segments) for each in part.graphs()] or [self]

    def hosts(self) -> list[TargetRecord]:
        """The graphs that the host runs for a GPU, which `graphs` leaves out."""
        return [each.host.graph for each in (self, *self.shards) if each.host]

    def models(self) -> list[str]:
        """Every graph, plan and table file that it names."""
        plans = [plan.file for plan in self.gpu.plans] if self.gpu else []
        return [
            self.model,
            *plans,
            *(str(PurePosixPath(self.model).with_name(table.file)) for table in self.table_files),
            *(self.host.graph.models() if self.host else ()),
            *(name for part in (*self.shards, *self.segments) for name in part.models()),
        ]

    def under(self, folder: str) -> TargetRecord:
        """The same record, for files that lie one folder further down."""
        gpu = self.gpu and replace(
            self.gpu, plans=[replace(plan, file=f"{folder}/{plan.file}") for plan in self.gpu.plans]
        )
        shards = [shard.under(folder) for shard in self.shards]
        segments = [segment.under(folder) for segment in self.segments]
        host = self.host and replace(self.host, graph=self.host.graph.under(folder))
        return replace(
            self, model=f"{folder}/{self.model}", gpu=gpu, shards=shards, segments=segments, host=host
        )

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> TargetRecord:
        return replace(
            cls(**content),
            tables=[TableRecord(**table) for table in content["tables"]],
            table_files=[TableFileRecord(**table) for table in content.get("table_files", ())],
            gpu=GpuRecord.from_json(content["gpu"]) if content.get("gpu") else None,
            split=SplitRecord.from_json(content["split"]) if content.get("split") else None,
            shards=[cls.from_json(shard) for shard in content.get("shards", ())],
            segments=[cls.from_json(segment) for segment in content.get("segments", ())],
            meetings=[Meeting(**meeting) for meeting in content.get("meetings", ())],
            host=HostRecord.from_json(content["host"]) if content.get("host") else None,
        )


@dataclass(frozen=True)
class Manifest:
    id: str
    name: str
    recipe: dict[str, Any]
    recipe_location: list[str]
    """The steps from the artifact to its recipe, for validating against the source on new data."""
    sources: dict[str, str]
    source: dict[str, Any]
    """The source's `framework`, its `weight_bytes`, and the `hashes` of its own files among `sources`."""
    versions: dict[str, str]
    signature: Signature
    passes: list[dict[str, Any]]
    lossy: bool
    notes: list[str]
    targets: dict[str, TargetRecord]
    files: dict[str, FileRecord] = field(default_factory=dict)
    incoming: dict[str, FileRecord] = field(default_factory=dict)
    """Files that are being rewritten, which are whole in this form as well as in that of `files`."""
    decoder: DecoderRecord | None = None
    adapters: AdapterRecord | None = None

    def to_json(self) -> dict[str, Any]:
        content = asdict(self)
        signature = content.pop("signature")
        content = {"format_version": FORMAT_VERSION, **content, **signature}
        return content | {"checksum": hash_json(content)}

    def files_of(self, target: str) -> list[str]:
        return [name for name in self.files if name.startswith(f"{target}/")]

    def files_of_shard(self, shard: TargetRecord) -> list[str]:
        return self.files_of(str(PurePosixPath(shard.model).parent))

    def files_to_run(self, target: str) -> list[str]:
        """What `load` reads itself. Shards are left to their ranks, and may lie on other hosts."""
        left = {name for shard in self.targets[target].shards for name in self.files_of_shard(shard)}
        own = [name for name in self.files_of(target) if name not in left]
        text = self.decoder.text_files if self.decoder else []
        return [*own, *text, *(self.adapters.files.values() if self.adapters else ())]

    def target_bytes(self, target: str) -> int:
        return sum(self.files[name].bytes for name in self.files_of(target))

    def verify(
        self, folder: Path, names: Iterable[str], *, hash_tables: bool = False, advance: Advance = ignore
    ) -> None:
        """Raises `ArtifactError` unless each of `names` is as it was written.

        Without `hash_tables`, only the size of a table file counts. Whoever reads one checks what it reads.
        """
        for name in names:
            path, expected = folder / name, self.files[name]
            try:
                if name.endswith(TABLE_SUFFIX) and not hash_tables:
                    found = replace(expected, bytes=path.stat().st_size)
                else:
                    found = FileRecord.of(path, advance)
            except OSError as error:
                problem = (
                    "is missing"
                    if isinstance(error, FileNotFoundError)
                    else f"cannot be read ({error.strerror})"
                )
                raise ArtifactError(f"{path} {problem}. {REPAIR}") from None
            if found in (expected, self.incoming.get(name)):
                continue
            if found.bytes < expected.bytes or found.sha256 == expected.sha256:
                problem = f"is cut short or altered: it has {found.bytes:,} bytes, and {expected.bytes:,} were written"
            else:
                problem = f"was altered: its sha256 hash is {found.sha256[:12]}…, not {expected.sha256[:12]}…"
            raise ArtifactError(f"{path} {problem}. {REPAIR}")


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        problem = (
            f"has no {MANIFEST}"
            if folder.is_dir()
            else "is not a folder"
            if folder.exists()
            else "does not exist"
        )
        raise ArtifactError(f"{folder} {problem}. Give the folder that `compile` wrote") from None
    except OSError as error:
        raise ArtifactError(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError):
        raise ArtifactError(f"{path} is not valid JSON, so it was cut short or altered. {REPAIR}") from None
    if not isinstance(content, dict) or "format_version" not in content:
        raise ArtifactError(f"{path} is not a tensorsmith manifest. Give the folder that `compile` wrote")
    if content["format_version"] != FORMAT_VERSION:
        raise ArtifactError(
            f"{folder} has format version {content['format_version']!r}, and this release reads version "
            f"{FORMAT_VERSION}. Upgrade tensorsmith"
        )
    if content.pop("checksum", None) != hash_json(content):
        raise ArtifactError(f"{path} was altered: it does not match its own checksum. {REPAIR}")
    try:
        return parse_manifest(content)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ArtifactError(f"{path} is malformed ({error!r}). {REPAIR}") from None


def parse_manifest(content: dict[str, Any]) -> Manifest:
    """From what `to_json` gives, less the checksum. It takes `content` apart."""

    def frozen(value: Any) -> Any:
        return tuple(value) if isinstance(value, list) else value

    def specs(key: str) -> tuple[TensorSpec, ...]:
        return tuple(
            TensorSpec(**{name: frozen(value) for name, value in spec.items()}) for spec in content.pop(key)
        )

    del content["format_version"]
    axes = {name: Axis(**axis) for name, axis in content.pop("axes").items()}
    content["signature"] = Signature(specs("inputs"), specs("outputs"), axes, content.pop("independent_rows"))
    content["targets"] = {name: TargetRecord.from_json(entry) for name, entry in content["targets"].items()}
    for key in ("files", "incoming"):
        content[key] = {name: FileRecord(**entry) for name, entry in content[key].items()}
    if content.get("decoder"):
        content["decoder"] = DecoderRecord.from_json(content["decoder"])
    if content.get("adapters"):
        content["adapters"] = AdapterRecord.from_json(content["adapters"])
    manifest = Manifest(**content)
    for name in manifest.files:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise ValueError(f"{name} lies outside the artifact")
    for name, target in manifest.targets.items():
        if unhashed := set(target.models()) - set(manifest.files_of(name)):
            raise ValueError(f"{min(unhashed)} has no hash")
        if unhashed := set(manifest.files_to_run(name)) - set(manifest.files):
            raise ValueError(f"{min(unhashed)} has no hash")
    return manifest
