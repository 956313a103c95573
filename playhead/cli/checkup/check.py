"""One line of the doctor's report."""

from typing import Literal

from msgspec import Struct


class Check(Struct, frozen=True):
    topic: str
    state: Literal["ok", "warning", "problem"]
    message: str
