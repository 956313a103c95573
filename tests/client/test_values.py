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

from playhead.client.values.decode import UnrestorableError, restore_value
from playhead.client.values.encode import encode_value
from playhead.client.values.exceptions import encode_exception, restore_exception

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


def again(value):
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
    assert repr(again(value)) == repr(value)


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
def test_no_validator_or_constructor_does_its_work_twice(value):
    made = again(value)
    assert (made, repr(made), getattr(made, "__dict__", 0)) == (value, repr(value), getattr(value, "__dict__", 0))


def test_a_model_keeps_what_was_set_and_its_private_attributes():
    hotel = Hotel(hotelName="Roma")
    hotel._rank = 2
    assert (again(hotel).model_dump(exclude_unset=True), again(hotel)._rank) == ({"name": "Grand Roma"}, 2)


def test_a_model_that_its_own_json_would_change_is_not_kept():
    class Login(pydantic.BaseModel):
        word: pydantic.SecretStr

    kept = encode_value(Login(word="open sesame"))
    assert ("SecretStr" in kept.lost.description, "sesame" in repr(kept)) == (True, False)
    assert again(Site(url="https://example.com")).model_fields_set == {"url"}


def test_a_generic_model_that_only_the_tool_names_is_made_of_its_origin():
    plain, recipe, _ = encode_value(Page[int](items=[1]))
    made = restore_value(plain, recipe | {"class": f"{__name__}:Page[Unseen]"})
    assert (isinstance(made, Page), repr(made)) == (True, "Page[Unseen](items=[1])")


def test_json_has_no_recipe_and_a_local_class_is_found():
    @dataclasses.dataclass
    class Local:
        a: int

    assert encode_value({"a": [1, None, "é"]}) == ({"a": [1, None, "é"]}, None, None)
    assert again(Local(1)) == Local(1)


def test_what_cannot_be_kept_is_named_and_never_made_up():
    graph = [[] for _ in range(30)]
    for node in graph:
        node += graph
    assert "holds itself" in encode_value(graph).lost.description
    plain, recipe, lost = encode_value({"rows": [object()]})
    assert (plain, "of type object" in lost.description) == ({"rows": ["<object>"]}, True)
    with pytest.raises(UnrestorableError, match="it held a value of type object, which is not JSON"):
        restore_value(plain, recipe)


@pytest.mark.parametrize(
    ("plain", "name", "said"),
    [
        ({}, f"{__name__}:Room", "Room has gained the field kind"),
        ({"kind": 1, "view": 2}, f"{__name__}:Room", "Room has lost the field view"),
        ({"args": "true"}, "subprocess:Popen", "its class subprocess:Popen is gone"),
        ({}, "this:Zen", "its class this:Zen is gone"),
        (7, f"{__name__}:Room", "does not fit its type"),
    ],
)
def test_a_tape_makes_only_dataclasses_that_are_loaded_and_still_fit(plain, name, said):
    with pytest.raises(UnrestorableError, match=said):
        restore_value(plain, {"type": "dataclass", "class": name})
    assert "this" not in sys.modules


class FullError(Exception):
    def __init__(self, city, *, response=None):
        super().__init__(f"{city} is full")
        self.city, self.response = city, response


def invalid_site():
    with pytest.raises(pydantic.ValidationError) as raised:
        Site(url="nowhere", visits="many")
    return raised.value


def refuse(why):
    raise LookupError(why)


def raised_again(error):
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
    made = raised_again(error)
    assert (type(made), str(made), made.args, vars(made)) == (type(error), str(error), error.args, vars(error))
    assert [getattr(made, name, 0) for name in ("errno", "code")] == [
        getattr(error, name, 0) for name in ("errno", "code")
    ]


def test_an_exception_that_cannot_be_made_again_keeps_its_name_its_text_and_its_bases():
    group = ExceptionGroup("both failed", [KeyError("a"), FullError("Rome")])
    assert [type(one) for one in raised_again(group).exceptions] == [KeyError, FullError]
    undecodable = UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad")
    for error, base in [
        (group, ExceptionGroup),
        (undecodable, UnicodeDecodeError),
        (ValueError(object()), ValueError),
    ]:
        made = raised_again(error)
        assert (type(made).__name__, str(made), repr(made)) == (type(error).__name__, str(error), repr(error))
        assert isinstance(made, base)

    made = raised_again(FullError("Rome", response=object()))
    assert (isinstance(made, FullError), made.city) == (True, "Rome")
    with pytest.raises(LookupError, match="the attribute 'response' of its FullError could not be kept"):
        _ = made.response

    foreign = restore_exception({"type": "RangeError", "message": "too far"}, {}, refuse)
    assert (type(foreign).__name__, str(foreign)) == ("RangeError", "too far")
