"""Checking the shape of a source's JSON, with a message that names the key at fault."""

from typing import Annotated, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from drive_leo.errors import DriveLeoError
from drive_leo.tables import clean_text

Text = Annotated[str, AfterValidator(clean_text)]


class Record(BaseModel):
    """Keys that we don't use are ignored, and numbers are read as text where text is wanted."""

    model_config = ConfigDict(coerce_numbers_to_str=True)


Shape = TypeVar("Shape", bound=Record)


def parse_record(shape: type[Shape], value: object, layout: str) -> Shape:
    try:
        return shape.model_validate(value)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        reason = "expected an object" if problem["type"] == "model_type" else problem["msg"]
        raise DriveLeoError(f"{key and f'{key}: '}{reason}; it must be in {layout}'s layout.") from None
