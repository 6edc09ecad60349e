"""A mapping of known keys, which is frozen once it is read."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from tensorsmith.settings import values


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, validate_by_name=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _leave_out_nulls(cls, written: Any) -> Any:
        """`null` asks for the default. An unknown key stays, so that it is refused whatever its value."""
        if not isinstance(written, dict):
            return values.mapping(written)
        known = {field.alias or name for name, field in cls.model_fields.items()}
        return {key: value for key, value in written.items() if value is not None or key not in known}
