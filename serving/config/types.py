"""The kinds of value that only `serve.yaml` takes."""

from __future__ import annotations

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from tensorsmith.settings import values
from tensorsmith.settings.kinds import Text


def _not_empty(names: list[str]) -> list[str]:
    if not names:
        raise ValueError("is empty, which could mean all or none. Name some, or for all remove the key")
    return names


def _percent(value: object) -> float:
    return values.number(value.removesuffix("%") if isinstance(value, str) else value)


Optional = BeforeValidator(values.optional_section)
Target = Annotated[str, BeforeValidator(lambda value: values.text(value).lower())]
Names = Annotated[list[Text], BeforeValidator(values.names), AfterValidator(_not_empty)]
Percent = Annotated[float, Field(ge=0, le=100), BeforeValidator(_percent)]
Pause = Annotated[float, BeforeValidator(values.duration)]
Seconds = Annotated[float, Field(gt=0), BeforeValidator(values.duration)]
