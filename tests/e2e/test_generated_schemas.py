"""Schemas as pydantic writes them are accepted, and pydantic accepts the answers."""

from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest
from wire import complete


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"
    barks: bool = True


SHORT = pydantic.Field(max_length=6)


@pytest.mark.parametrize(
    "kind",
    [
        Annotated[Path, pydantic.Field(json_schema_extra={"maxLength": 6})],
        Annotated[bytes, pydantic.Field(json_schema_extra={"maxLength": 6})],
        Annotated[pydantic.SecretStr, SHORT],
        pydantic.UUID4,
        dict[Literal["a", "b"], bool],
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    ],
)
def test_an_answer_is_a_value_of_its_pydantic_type(tiny, kind):
    adapter = pydantic.TypeAdapter(kind)
    fields = {"json_schema": adapter.json_schema(), "n": 4, "temperature": 1, "seed": 1}
    for choice in complete(tiny, "x = ", max_tokens=200, **fields)["choices"]:
        adapter.validate_json(choice["text"])
