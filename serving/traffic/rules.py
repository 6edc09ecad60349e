"""Which of an artifact's targets serves a request."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsmith.serving.config.sections import Rule


def choose(rules: Sequence[Rule], rows: int, scene: str | None, adapter: str | None) -> str | None:
    """That of the first rule whose conditions all hold."""
    for rule in rules:
        if (
            rule.min_rows <= rows <= (rule.max_rows or rows)
            and (rule.scenes is None or scene in rule.scenes)
            and (rule.adapters is None or adapter in rule.adapters)
        ):
            return rule.target
    return None
