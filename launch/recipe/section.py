"""The base class of a recipe's sections, and the types of their values."""

import re
from typing import Annotated, Any, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
)

from yafsdp.checkpoint.location import is_url, locate

MAX_BATCH = 2**24


def _whole(value: Any) -> Any:
    """Lets a count be written as 1e5."""
    try:
        return float(value) if isinstance(value, str) and "e" in value.lower() else value
    except ValueError:
        return value


def listed(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str | dict) else value


def _folder(text: str) -> str:
    if re.match(r"[A-Za-z][\w+.-]*:/", text):
        raise ValueError(
            "should be a folder, not a URL. To keep a run in a bucket, set "
            "checkpoint.dir=s3://bucket/prefix"
        )
    return text


def or_auto(number: Any) -> PlainValidator:
    """Checks a value as `number` unless it is `auto`. A union would report two errors."""
    check = TypeAdapter(number).validate_python
    return PlainValidator(lambda value: "auto" if str(value).lower() == "auto" else check(value))


def folder_or_bucket(text: str) -> str:
    return str(locate(text)) if is_url(text) else _folder(text)


Count = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_whole)]
Size = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_whole)]
Bytes = Annotated[ByteSize, Field(ge=0, lt=2**63)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
Folder = Annotated[Text, AfterValidator(_folder)]
Scale = Annotated[float, Field(ge=0)]
NULL_IS_EMPTY = BeforeValidator(lambda value: {} if value is None else value)
ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def section_type(annotation: Any) -> type[Section] | None:
    """The section that a field holds, alone, optionally or in a list."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(section_type, get_args(annotation))), None)
