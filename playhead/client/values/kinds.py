"""The types that a recipe can name. These names are on users' tapes: add to them, and change none."""

import base64
import datetime
import decimal
import pathlib
import sys
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

Recipe = dict[str, Any]


class _Scalar(NamedTuple):
    type: type
    write: Callable[[Any], Any]
    read: Callable[[Any], Any]


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


COLLECTIONS: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
SCALARS = {
    # A datetime is a date too, so it comes first.
    "datetime": _Scalar(datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": _Scalar(datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": _Scalar(datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "timedelta": _Scalar(datetime.timedelta, datetime.timedelta.total_seconds, lambda s: datetime.timedelta(seconds=s)),
    "decimal": _Scalar(decimal.Decimal, str, decimal.Decimal),
    "uuid": _Scalar(uuid.UUID, str, uuid.UUID),
    "path": _Scalar(pathlib.Path, str, pathlib.Path),
    "posix_path": _Scalar(pathlib.PurePosixPath, str, pathlib.PurePosixPath),
    "windows_path": _Scalar(pathlib.PureWindowsPath, str, pathlib.PureWindowsPath),
    "bytearray": _Scalar(bytearray, _base64, lambda text: bytearray(base64.b64decode(text))),
    "bytes": _Scalar(bytes, _base64, base64.b64decode),
    "float": _Scalar(float, float.__repr__, float),  # only those that JSON lacks, such as nan
}


def is_model(cls: type) -> bool:
    """Of pydantic 2, which is never imported for this."""
    base = getattr(sys.modules.get("pydantic.main"), "BaseModel", None)
    return base is not None and hasattr(base, "model_construct") and issubclass(cls, base)
