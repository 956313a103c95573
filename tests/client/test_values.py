"""Encoding and restoring a hooked function's results and exceptions."""

import dataclasses
import datetime
import decimal
import enum
import json
import pathlib
import subprocess
import sys
import uuid
from collections import namedtuple
from typing import Any, Generic, TypeVar

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from playhead.client.call_body import RecordedOutcome
from playhead.client.values.decode import UnrestorableError, restore_value
from playhead.client.values.encode import encode_value
from playhead.client.values.exceptions import encode_exception, restore_exception
from playhead.schemas.marks import REDACTED

T = TypeVar("T")
Point = namedtuple("Point", "x y")


class Class(enum.StrEnum):
    SUITE = "suite"


@dataclasses.dataclass(frozen=True, slots=True)
class Room:
    kind: Class
    beds: tuple = ()


@dataclasses.dataclass
class Price:
    cents: int

    def __post_init__(self):
        self.cents *= 100
        self.shown = f"{self.cents} cents"


class Hotel(pydantic.BaseModel, extra="allow"):
    name: str = pydantic.Field(alias="hotelName")
    rooms: list[Room] = []
    about: Any = None
    _rank: int = 0

    @pydantic.field_validator("name")
    @classmethod
    def grand(cls, name):
        return f"Grand {name}"


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


class Site(pydantic.BaseModel):
    url: pydantic.HttpUrl
    visits: int = 0


def round_trip(value):
    plain, recipe, lost = encode_value(value)
    assert lost is None
    return restore_value(*json.loads(json.dumps([plain, recipe], allow_nan=False)))


SCALARS = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text(), st.binary(), st.dates()),
    *(st.datetimes(), st.decimals(allow_nan=False), st.uuids(), st.just(Class.SUITE)),
)


@given(
    st.recursive(
        SCALARS,
        lambda inner: st.one_of(
            st.lists(inner), st.tuples(inner, inner), st.dictionaries(SCALARS, inner), st.builds(Room, inner)
        ),
        max_leaves=8,
    )
)
def test_a_value_comes_back_equal_and_of_the_same_types(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        Hotel(hotelName="Roma", rooms=[Room(Class.SUITE)], about=Point(1, {2}), stars=4),
        Page[Hotel](items=[Hotel(hotelName="Roma")]),
        pydantic.RootModel[list[int]]([1]),
        Site(url="https://example.com/a"),
        Price(3),
        [Price(1), None, Price(2), (bytearray(b"a"), pathlib.PureWindowsPath("C:/a"))],
        [decimal.Decimal("1.50"), uuid.UUID(int=5), pathlib.Path("a/b"), datetime.timedelta(days=1, microseconds=3)],
        datetime.datetime(2026, 12, 24, 18, tzinfo=datetime.UTC),
    ],
    ids=lambda value: type(value).__name__,
)
def test_restoring_runs_no_validator_or_constructor_again(value):
    restored = round_trip(value)
    assert restored == value
    assert repr(restored) == repr(value)
    assert getattr(restored, "__dict__", 0) == getattr(value, "__dict__", 0)


def test_a_model_keeps_what_was_set_and_its_private_attributes():
    hotel = Hotel(hotelName="Roma")
    hotel._rank = 2
    assert round_trip(hotel).model_dump(exclude_unset=True) == {"name": "Grand Roma"}
    assert round_trip(hotel)._rank == 2


def test_a_model_that_its_own_json_would_change_is_reported_as_lost():
    class Login(pydantic.BaseModel):
        word: pydantic.SecretStr

    encoded = encode_value(Login(word="open sesame"))
    assert "SecretStr" in encoded.lost.description
    assert "sesame" not in repr(encoded)
    assert round_trip(Site(url="https://example.com")).model_fields_set == {"url"}


def test_a_generic_model_that_is_not_loaded_is_derived_from_its_origin():
    plain, recipe, _ = encode_value(Page[int](items=[1]))
    restored = restore_value(plain, recipe | {"class": f"{__name__}:Page[Unseen]"})
    assert isinstance(restored, Page)
    assert repr(restored) == "Page[Unseen](items=[1])"


def test_json_has_no_recipe_and_a_local_class_is_found():
    @dataclasses.dataclass
    class Local:
        a: int

    assert encode_value({"a": [1, None, "é"]}) == ({"a": [1, None, "é"]}, None, None)
    assert round_trip(Local(1)) == Local(1)


def test_a_value_that_cannot_be_encoded_is_named_and_never_restored():
    graph = [[] for _ in range(30)]
    for node in graph:
        node += graph
    assert "holds itself" in encode_value(graph).lost.description
    plain, recipe, lost = encode_value({"rows": [object()]})
    assert plain == {"rows": ["<object>"]}
    assert "of type object" in lost.description
    with pytest.raises(UnrestorableError, match="it held a value of type object, which is not JSON"):
        restore_value(plain, recipe)


@pytest.mark.parametrize(
    ("plain", "name", "expected_text"),
    [
        ({}, f"{__name__}:Room", "Room has gained the field kind"),
        ({"kind": 1, "view": 2}, f"{__name__}:Room", "Room has lost the field view"),
        ({"args": "true"}, "subprocess:Popen", "its class subprocess:Popen is gone"),
        ({}, "this:Zen", "its class this:Zen is gone"),
        (7, f"{__name__}:Room", "does not fit its type"),
    ],
)
def test_only_dataclasses_that_are_loaded_and_still_fit_are_restored(plain, name, expected_text):
    with pytest.raises(UnrestorableError, match=expected_text):
        restore_value(plain, {"type": "dataclass", "class": name})
    assert "this" not in sys.modules


class FullError(Exception):
    def __init__(self, city, *, response=None):
        super().__init__(f"{city} is full")
        self.city = city
        self.response = response


def invalid_site():
    with pytest.raises(pydantic.ValidationError) as raised:
        Site(url="nowhere", visits="many")
    return raised.value


def refuse(why):
    raise LookupError(why)


def round_trip_exception(error):
    return restore_exception(*json.loads(json.dumps(encode_exception(error))), refuse)


@pytest.mark.parametrize(
    "error",
    [
        KeyError("Rome"),
        TimeoutError(),
        FileNotFoundError(2, "No such file", "rooms.csv"),
        FullError("Rome"),
        SystemExit(3),
        invalid_site(),
        subprocess.CalledProcessError(1, ["book"], b"out"),
        json.JSONDecodeError("Expecting value", "x", 0),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_exception_comes_back_as_itself(error):
    restored = round_trip_exception(error)
    assert type(restored) is type(error)
    assert str(restored) == str(error)
    assert restored.args == error.args
    assert vars(restored) == vars(error)
    assert [getattr(restored, name, 0) for name in ("errno", "code")] == [
        getattr(error, name, 0) for name in ("errno", "code")
    ]


def test_a_stand_in_keeps_the_exceptions_name_text_and_bases():
    group = ExceptionGroup("both failed", [KeyError("a"), FullError("Rome")])
    assert [type(one) for one in round_trip_exception(group).exceptions] == [KeyError, FullError]
    undecodable = UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad")
    for error, base in [
        (group, ExceptionGroup),
        (undecodable, UnicodeDecodeError),
        (ValueError(object()), ValueError),
    ]:
        restored = round_trip_exception(error)
        assert type(restored).__name__ == type(error).__name__
        assert str(restored) == str(error)
        assert repr(restored) == repr(error)
        assert isinstance(restored, base)

    restored = round_trip_exception(FullError("Rome", response=object()))
    assert isinstance(restored, FullError)
    assert restored.city == "Rome"
    with pytest.raises(LookupError, match="the attribute 'response' of its FullError could not be kept"):
        _ = restored.response

    foreign = restore_exception({"type": "RangeError", "message": "too far"}, {}, refuse)
    assert type(foreign).__name__ == "RangeError"
    assert str(foreign) == "too far"


def test_a_result_that_redaction_has_damaged_is_explained():
    outcome = {"result": REDACTED, "restore": {"value": {"type": "uuid"}}}
    with pytest.raises(LookupError, match="taken for a credential"):
        RecordedOutcome("tool", json.dumps(outcome).encode()).play(refuse)

    outcome["restore"]["value"] = {"type": "lost", "what": "a value that does not fit"}
    with pytest.raises(LookupError, match="it held a value"):
        RecordedOutcome("tool", json.dumps(outcome).encode()).play(refuse)
