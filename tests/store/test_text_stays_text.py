"""A command on another machine chooses the arguments of the store's queries. None of its text may become SQL."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator, Sequence
from typing import get_type_hints

import pytest

from playhead.operations.catalog import PERMISSIONS
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import now
from playhead.schemas.runs import RunPage
from playhead.store.database import Database
from playhead.store.user_sql import run_query
from support.journals import write
from support.site import failed_booking
from support.store import database, drain, engine, home  # noqa: F401

pytestmark = pytest.mark.slow

MARK = "o'brien"
TEXTS = [MARK, f"tag:{MARK}", f"{MARK}={MARK}", f"model={MARK}", f"1-{MARK}", f"@{MARK}:x"]
USUAL = {"limit": 5, "since": now(), "page": RunPage([], None), "verify": False, "with_replays": True}


class Spy:
    def __init__(self, inner):
        self.inner, self.statements = inner, []

    def query(self, sql, parameters=None, filters=None):
        self.statements.append(f"{sql} {filters}")
        return self.inner.query(sql, parameters, filters)


def usual_value(name, kind):
    if dataclasses.is_dataclass(kind):
        return kind()
    if kind is str:
        return "trip"
    return USUAL.get(name, ["trip"])


def marked_values(kind):
    """Yield values of a type, each with the mark in one of its texts."""
    if kind in (str, str | None):
        yield from TEXTS
    elif kind in (list[str], Sequence[str]) or "Collection[str]" in str(kind):
        yield from ([text] for text in TEXTS)
    elif dataclasses.is_dataclass(kind):
        for field, field_kind in get_type_hints(kind).items():
            yield from (kind(**{field: value}) for value in marked_values(field_kind))


def is_query_with_text(operation):
    kinds = get_type_hints(operation)
    del kinds["return"]
    takes_text = any(list(marked_values(kind)) for kind in kinds.values())
    return kinds.get("database") is Database and takes_text and operation is not run_query  # that one takes SQL


QUERIES = list(filter(is_query_with_text, PERMISSIONS))


@pytest.mark.parametrize("operation", QUERIES, ids=lambda operation: operation.__name__)
def test_no_argument_reaches_a_statement_as_it_was_given(home, database, drain, operation):  # noqa: F811
    story = failed_booking("trip")
    write(home, *story.exchanges)
    drain()
    kinds = get_type_hints(operation)
    _, *parameters = inspect.signature(operation).parameters.values()
    usual = {each.name: usual_value(each.name, kinds[each.name]) for each in parameters if each.default is each.empty}

    spy = Spy(database)
    for parameter in parameters:
        for value in marked_values(kinds[parameter.name]):
            with contextlib.suppress(PlayheadError):  # to refuse the text is fine
                result = operation(spy, **usual | {parameter.name: value})
                if isinstance(result, Iterator):
                    list(result)
    assert spy.statements
    assert [statement for statement in spy.statements if "brien" in statement] == []
