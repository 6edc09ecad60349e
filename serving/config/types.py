"""The kinds of value that `serve.yaml` takes."""

from __future__ import annotations

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from tensorsmith.settings import values


def _not_empty(names: list[str]) -> list[str]:
    if not names:
        raise ValueError("is empty, which could mean all or none. Name some, or for all remove the key")
    return names


def _percent(value: object) -> float:
    return values.number(value.removesuffix("%") if isinstance(value, str) else value)


Optional = BeforeValidator(values.optional_section)
Text = Annotated[str, BeforeValidator(values.text)]
Target = Annotated[str, BeforeValidator(lambda value: values.text(value).lower())]
Names = Annotated[list[Text], BeforeValidator(values.names), AfterValidator(_not_empty)]
Switch = Annotated[bool, BeforeValidator(values.switch)]
Size = Annotated[int, Field(ge=0), BeforeValidator(values.whole_number)]
Count = Annotated[int, Field(ge=1), BeforeValidator(values.whole_number)]
Bytes = Annotated[int, Field(ge=1), BeforeValidator(values.byte_size)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(values.number)]
Percent = Annotated[float, Field(ge=0, le=100), BeforeValidator(_percent)]
Pause = Annotated[float, BeforeValidator(values.duration)]
Seconds = Annotated[float, Field(gt=0), BeforeValidator(values.duration)]
