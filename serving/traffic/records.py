"""A user's features as they lie in the store. Others write there too, so no record is used unchecked."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import orjson

from tensorsmith.errors import InputError
from tensorsmith.serving.calls import Refusal
from tensorsmith.serving.traffic.rows import Rows
from tensorsmith.signature import Batch

MOST_BYTES = 1 << 20
LATEST_TIME = 1e11
"""In seconds. A later one is in milliseconds by mistake, and would pass for fresh for ever."""
REMEMBERED, REMEMBERED_BYTES = 2048, 4096
"""Checking a record costs more than the rest of a cache hit, so the latest small ones are known by their bytes."""


class Record(NamedTuple):
    features: Batch
    """Shared between requests, and never changed."""
    time: float | None


class Records:
    """For one artifact."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._recall = lru_cache(REMEMBERED)(self._check)

    def write(self, written: Mapping[str, object], when: float) -> bytes:
        self._rows.read(written)
        if len(stored := orjson.dumps({"time": when, "inputs": written})) > MOST_BYTES:
            raise Refusal(413, f"a user's features take at most {MOST_BYTES >> 20} MiB as JSON. Send fewer")
        # Now, so that the user's next request need not wait for it.
        self.read(stored)
        return stored

    def read(self, stored: bytes) -> Record | None:
        """None for one that does not fit the model."""
        return self._recall(stored) if len(stored) <= REMEMBERED_BYTES else self._check(stored)

    def _check(self, stored: bytes) -> Record | None:
        try:
            record = orjson.loads(stored) if len(stored) <= MOST_BYTES else None
            if not isinstance(record, dict) or not isinstance(record.get("inputs"), dict):
                return None
            when = record.get("time")
            if when is not None and (type(when) not in (int, float) or not 0 <= when <= LATEST_TIME):
                return None
            return Record(self._rows.read(record["inputs"]), when)
        except (orjson.JSONDecodeError, InputError):
            return None
