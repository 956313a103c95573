"""The snapshots by which a replay tells two objects apart."""

import collections
import fractions
import io
import logging
import re
import threading
import types

import numpy
import openai
import pydantic
import pytest

from playhead.client.call_body import CallBody
from playhead.schemas.jsontext import loads


class Box:
    def __init__(self, **fields):
        vars(self).update(fields)


class Model(pydantic.BaseModel, arbitrary_types_allowed=True):
    box: Box


@pytest.fixture(autouse=True)
def under_playhead(monkeypatch):
    monkeypatch.setenv("PLAYHEAD_URL", "http://127.0.0.1:1")


def request_for(value):
    return loads(CallBody("tool", {"x": value}, {}, ()).json)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: Box(items=[Box(price=n)]),
        lambda n: [Box(price=n)],
        lambda n: Model(box=Box(price=n)),
        lambda n: Box(by_pair={(1, n): "x"}, tags={n, 7}),
        lambda n: types.SimpleNamespace(price=n),
        lambda n: collections.deque([n]),
        lambda n: fractions.Fraction(n, 3),
        lambda n: re.compile(str(n)),
        lambda n: numpy.full(100, n),
        lambda n: Box(key=f"row {n}"),
        lambda n: Box(secretary=str(n)),
        lambda n: Box(body=io.BytesIO(b"%d" % n)),
        lambda n: Box(action=type(f"Action{n}", (), {})()),
        lambda n: Box(documents="word " * 100_000 + str(n)),
        lambda n: type("Account", (), {"owner": str(n)})(),
    ],
)
def test_two_objects_are_told_apart_by_their_data(make):
    assert request_for(make(1)) == request_for(make(1)) != request_for(make(2))
    assert "uncompared" not in request_for(make(1))


def test_clients_credentials_and_cycles_inside_an_object_are_left_out():
    with openai.OpenAI(api_key="dummy", base_url="http://127.0.0.1:1") as client:
        box = Box(client=client, log=logging.getLogger(), lock=threading.Lock(), password="x", key="7c1f0b9e4d2a6835")
        box.itself = box
        box.url = "http://127.0.0.1:1/weather"
        names = {"client": "<OpenAI>", "log": "<RootLogger>", "lock": "<lock>", "itself": "<Box>"}
        assert request_for(box)["objects"]["x"] == {"__class__": "Box", "url": "$PLAYHEAD_URL/weather"} | names


def test_the_items_of_a_methods_own_dict_are_compared():
    account = type("Account", (dict,), {})(owner="Alice")
    assert loads(CallBody("pay", {}, {"self": account}, ()).json)["objects"]["self"]["__items__"] == {"owner": "Alice"}


def test_a_long_attribute_is_sent_as_a_digest():
    assert request_for(Box(documents="word " * 100_000))["objects"]["x"]["documents"].startswith("sha256:")


def test_an_attribute_that_is_too_large_is_listed_as_uncompared():
    assert request_for(Box(rows=[Box(n=n) for n in range(10_000)], name="x"))["uncompared"] == ["x.rows"]


def test_a_frameworks_config_needs_no_ignore():
    assert request_for({"callbacks": Box(run=object()), "configurable": {}}).keys() == {"name", "arguments"}
