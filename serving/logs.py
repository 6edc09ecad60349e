"""Logs as one JSON object a line. Nothing that a request holds is ever a field, nor a message that quotes it."""

from __future__ import annotations

import json
import logging
import traceback
from datetime import UTC, datetime
from typing import TextIO

from tensorsmith.errors import ArtifactError

LOGGER = logging.getLogger("tensorsmith.serving")


def log(event: str, level: int = logging.INFO, **fields: object) -> None:
    LOGGER.log(level, event, extra={"fields": fields})


def describe(error: BaseException) -> dict[str, object]:
    """For an error met in a request, whose message may quote its values."""
    if isinstance(error, ArtifactError):
        return {"error": type(error).__name__, "cause": str(error)}
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    return {"error": type(error).__name__, "at": [f"{frame.filename}:{frame.lineno}" for frame in frames]}


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            # asyncio's messages show the arguments and results of whatever failed.
            "event": "event loop fault" if record.name == "asyncio" else record.getMessage().strip(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info and (error := record.exc_info[1]):
            line |= describe(error)
        return json.dumps(line, default=str)


def write_logs(stream: TextIO) -> None:
    """Ours from INFO up, and the warnings of all libraries."""
    handler = logging.StreamHandler(stream)
    handler.setFormatter(JsonLines())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    LOGGER.setLevel(logging.INFO)
