"""Reads YAML into dicts, lists and strings, and remembers the line of every entry.

A scalar stays the text that was written, and its key decides its type later. So `name: no`, a table called
`on` and the version `1.10` keep their spelling, and `1e-3` can be a number. Only `null` and `~` are None.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import yaml

Key = tuple[str | int, ...]

MAX_DEPTH = 32
MAX_ENTRIES = 100_000

_STANDARD = "tag:yaml.org,2002:"
_PLAIN_TAGS = {
    _STANDARD + name for name in ("str", "int", "float", "bool", "null", "timestamp", "value", "map", "seq")
}
_MERGE = _STANDARD + "merge"


class DocumentError(ValueError):
    """The text is not YAML that we read. The caller knows which file it came from."""

    def __init__(self, message: str, line: int) -> None:
        super().__init__(message)
        self.line = line


@dataclass(frozen=True)
class Document:
    content: Any
    lines: dict[Key, int]


def parse_document(text: str) -> Document:
    text = _with_plain_spaces(text)
    try:
        roots = [root for root in yaml.compose_all(text, _Loader) if root.value != ""]
    except yaml.MarkedYAMLError as error:
        raise _explain_syntax(error, text) from None
    except yaml.reader.ReaderError as error:
        raise DocumentError(
            f"the control character U+{ord(text[error.position]):04X} cannot stand in this file. Remove it",
            text.count("\n", 0, error.position) + 1,
        ) from None
    if not roots:
        return Document(None, {})
    if len(roots) > 1:
        raise DocumentError("a second YAML document starts here. Keep one in a file", _line(roots[1]))
    builder = _Builder()
    return Document(builder.build(roots[0], ()), builder.lines)


class _Loader(yaml.SafeLoader):
    """Stops at the limits while it parses, since PyYAML is recursive and slow."""

    depth = 0
    entries = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self.depth += 1
        self.entries += 1
        # A key and its value are two nodes.
        _check_limits(self.depth, self.entries // 2, self.line + 1)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def fetch_flow_collection_start(self, token_class: type[yaml.Token]) -> None:
        _check_limits(self.flow_level, 0, self.line + 1)
        super().fetch_flow_collection_start(token_class)


class _Builder:
    """Expands aliases and merge keys, and counts as it goes so that a bomb or a cycle ends early."""

    def __init__(self) -> None:
        self.lines: dict[Key, int] = {}
        self.entries = 0

    def build(self, node: yaml.Node, key: Key) -> Any:
        self._visit(node, len(key))
        self.lines.setdefault(key, _line(node))
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, (*key, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            content = {}
            for name, (line, value) in self._pairs(node, len(key)).items():
                self.lines[(*key, name)] = line
                content[name] = self.build(value, (*key, name))
            return content
        return None if node.tag == _STANDARD + "null" and node.value else node.value.strip()

    def _pairs(self, node: yaml.Node, depth: int) -> dict[str, tuple[int, yaml.Node]]:
        merged: dict[str, tuple[int, yaml.Node]] = {}
        own: dict[str, tuple[int, yaml.Node]] = {}
        for name, value in node.value:
            if name.tag == _MERGE:
                for other in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(other, yaml.MappingNode):
                        raise DocumentError("'<<' merges mappings only. Write '<<: *anchor'", _line(name))
                    self._visit(other, depth + 1, max(1, len(other.value)))
                    merged = self._pairs(other, depth + 1) | merged
                continue
            if not isinstance(name, yaml.ScalarNode):
                raise DocumentError(
                    "a key is a list or a mapping. Put it in quotes if it is a name or a glob", _line(name)
                )
            self._visit(name, depth, 0)
            if (text := name.value.strip()) in own:
                raise DocumentError(
                    f"the key {text!r} is repeated (first on line {own[text][0]}). Keep one of the two",
                    _line(name),
                )
            own[text] = (_line(name), value)
        return {name: pair for name, pair in merged.items() if name not in own} | own

    def _visit(self, node: yaml.Node, depth: int, entries: int = 1) -> None:
        self.entries += entries
        _check_limits(depth, self.entries, _line(node))
        if node.tag not in _PLAIN_TAGS:
            raise DocumentError(
                f"the tag {node.tag.replace(_STANDARD, '!!')} is not allowed: the file is plain data. "
                "Remove it, or put the value in quotes",
                _line(node),
            )


def _check_limits(depth: int, entries: int, line: int) -> None:
    if depth > MAX_DEPTH:
        raise DocumentError(
            f"the file is nested deeper than the limit of {MAX_DEPTH} levels. "
            "Check its brackets, and that no alias stands inside its own anchor",
            line,
        )
    if entries > MAX_ENTRIES:
        raise DocumentError(
            f"the file has more than the limit of {MAX_ENTRIES:,} entries once its aliases are expanded. "
            "Use globs rather than long lists or nested aliases",
            line,
        )


def _with_plain_spaces(text: str) -> str:
    """YAML forbids tabs in indentation, but a file that indents with nothing else has only one meaning."""
    lines = [
        re.sub(r"^[ \t\xa0]+|[:,-]\xa0+|(?<!\xa0)\xa0+(?=#|$)", lambda gap: gap[0].replace("\xa0", " "), line)
        for line in text.split("\n")
    ]
    first: dict[str, int] = {}
    for number, line in enumerate(lines, 1):
        body = line.lstrip(" \t")
        if body and not body.startswith("#"):
            for character in set(line[: len(line) - len(body)]):
                first.setdefault(character, number)
    if len(first) == 2:
        raise DocumentError(
            f"this line is indented with a tab and line {first[' ']} with spaces, so its depth is unclear. "
            "Indent with spaces only",
            first["\t"],
        )
    return "\n".join(lines).replace("\t", "  ")


def _explain_syntax(error: yaml.MarkedYAMLError, text: str) -> DocumentError:
    mark = error.problem_mark or error.context_mark
    line = mark.line + 1 if mark else 1
    said = f"{error.context or ''} {error.problem or ''}".strip()
    if "alias" in said:
        return DocumentError(
            "YAML reads a leading * as an alias, and there is no anchor of this name. "
            'Put a glob in quotes, as in "*.attention"',
            line,
        )
    fix = "Check the indentation, and that a colon and a space follow each key"
    if "escape" in said:
        fix = "Write a path with / or in single quotes"
    elif "flow" in said or "quoted" in said:
        fix = "Close every bracket and quote, and put names that hold [ ] { } , ? or : in quotes"
    elif "cannot start any token" in said:
        fix = "Put the value in quotes"
    if error.context_mark and ("flow" in said or "quoted" in said or "simple key" in said):
        line = error.context_mark.line + 1
    return DocumentError(f"not valid YAML: {said}. {fix}", min(line, text.rstrip().count("\n") + 1))


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
