"""The kinds of value that `serve.yaml` takes."""

from __future__ import annotations

from typing import Annotated

from pydantic import BeforeValidator, Field

from tensorsmith.settings import values

Text = Annotated[str, BeforeValidator(values.text)]
Names = Annotated[list[Text], BeforeValidator(values.names)]
Switch = Annotated[bool, BeforeValidator(values.switch)]
Size = Annotated[int, Field(ge=0), BeforeValidator(values.whole_number)]
Count = Annotated[int, Field(ge=1), BeforeValidator(values.whole_number)]
Bytes = Annotated[int, Field(ge=1), BeforeValidator(values.byte_size)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(values.number)]
Pause = Annotated[float, BeforeValidator(values.duration)]
Seconds = Annotated[float, Field(gt=0), BeforeValidator(values.duration)]
