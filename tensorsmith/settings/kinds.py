"""The kinds of value that a recipe and `serve.yaml` both take."""

from __future__ import annotations

from typing import Annotated

from pydantic import BeforeValidator, Field

from tensorsmith.settings import values

Text = Annotated[str, BeforeValidator(values.text)]
Switch = Annotated[bool, BeforeValidator(values.switch)]
Size = Annotated[int, Field(ge=0), BeforeValidator(values.whole_number)]
Count = Annotated[int, Field(ge=1), BeforeValidator(values.whole_number)]
Bytes = Annotated[int, Field(ge=1), BeforeValidator(values.byte_size, json_schema_input_type=int | str)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(values.number)]
