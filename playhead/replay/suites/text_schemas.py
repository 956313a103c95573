"""A JSON Schema that an answer must fit."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.files import read_lines

if TYPE_CHECKING:
    import jsonschema_rs

_DEEPEST = 100


def schema_from(given: str | dict[str, Any] | None, folder: Path) -> dict[str, Any] | None:
    """A table as it is, and a name as that file's content."""
    if not isinstance(given, str):
        return given
    if not isinstance(schema := jsontext.loads_or_none("".join(read_lines(folder / given))), dict):
        raise PlayheadError(f"{folder / given} is not a JSON object. Save the schema there as JSON.")
    if not jsontext.is_shallow(schema, _DEEPEST):
        raise PlayheadError(f"{folder / given} is nested more than {_DEEPEST} levels deep. Flatten it with $defs.")
    return schema


def validator_of(schema: Any) -> "jsonschema_rs.Validator":
    """Raises ValueError for what is no schema. One that names a URL is refused, since a test is offline."""
    import jsonschema_rs

    def refuse(address: str) -> Any:
        raise ValueError(f"it refers to {address}, and only references within it are followed")

    return jsonschema_rs.validator_for(schema, retriever=refuse)


def misfit(schema: Any, text: str) -> str | None:
    try:
        value = jsontext.loads(jsontext.encodable(text))
    except ValueError:
        return "is not JSON"
    for error in validator_of(schema).iter_errors(value):
        place = "".join(f"/{part}" for part in error.instance_path)
        return f"does not fit its schema{f' at {place}' * bool(place)}: {error.message[:300]}"
    return None
