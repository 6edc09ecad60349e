"""What differs between two manifests, besides their figures."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tensorsmith.artifact.manifest import Manifest
from tensorsmith.compiler.report.weights import weights_of

ABSENT = "none"


@dataclass(frozen=True)
class Change:
    kind: str
    name: str
    a: str
    b: str

    def describe(self) -> str:
        return f"{self.kind} {self.name} is {self.a} in A, and {self.b} in B"


def interface(a: Manifest, b: Manifest) -> list[Change]:
    """All that a caller can see."""
    return [
        *_between("input", _inputs(a), _inputs(b)),
        *_between("output", *({each.name: each.describe() for each in m.signature.outputs} for m in (a, b))),
        *_between(
            "adapter", *(dict.fromkeys(m.adapters.files if m.adapters else (), "there") for m in (a, b))
        ),
        *_between("decoder's", _decoder(a), _decoder(b)),
    ]


def recipe(a: Manifest, b: Manifest) -> list[Change]:
    first, second = (dict(_leaves(each.recipe, "")) for each in (a, b))
    return _between("recipe", first, second)


def contents(a: Manifest, b: Manifest) -> list[Change]:
    return [
        *_between("source", *({name: digest[:12] for name, digest in m.sources.items()} for m in (a, b))),
        *_between("version", a.versions, b.versions),
        *_between("precision", *({each.name: each.precision for each in weights_of(m)} for m in (a, b))),
    ]


def _between(kind: str, a: Mapping[str, str], b: Mapping[str, str]) -> list[Change]:
    pairs = ((name, a.get(name, ABSENT), b.get(name, ABSENT)) for name in {**a, **b})
    return [Change(kind, name, first, second) for name, first, second in pairs if first != second]


def _inputs(manifest: Manifest) -> dict[str, str]:
    return {
        spec.name: spec.describe() + (", ids {} to {}".format(*spec.id_range) if spec.id_range else "")
        for spec in manifest.signature.inputs
    }


def _decoder(manifest: Manifest) -> dict[str, str]:
    if (decoder := manifest.decoder) is None:
        return {}
    files = {name: manifest.files[name].sha256[:12] for name in decoder.text_files}
    return {"context": f"{decoder.context:,} tokens", **files}


def _leaves(content: object, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(content, dict):
        for name, value in content.items():
            yield from _leaves(value, f"{key}.{name}" if key else name)
    elif content not in (None, []):
        yield key, content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
