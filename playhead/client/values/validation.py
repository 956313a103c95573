"""pydantic's ValidationError, which tools often raise, and which only its own factory can make."""

import json
import sys
from typing import Any

NAME = "pydantic_core._pydantic_core:ValidationError"


def keep_validation(error: Any) -> dict[str, Any]:
    return {"title": error.title, "errors": json.loads(error.json(include_url=False))}


def make_validation(cls: Any, kept: dict[str, Any]) -> BaseException:
    lines = []
    for line in kept["errors"]:
        context = line.get("ctx", {})
        context |= {"error": ValueError(context["error"])} if line["type"] == "value_error" and context else {}
        made = {"type": line["type"], "loc": tuple(line["loc"]), "input": line.get("input"), "ctx": context}
        try:
            cls.from_exception_data("", [made])
        except (KeyError, TypeError):  # a type of the tool's own
            made["type"] = sys.modules["pydantic_core"].PydanticCustomError(line["type"], line["msg"])
        lines.append(made)
    error: BaseException = cls.from_exception_data(kept["title"], lines)
    error.args = ()  # as when a model raises it
    return error
