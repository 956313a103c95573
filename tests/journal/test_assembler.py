"""Rebuilding exchanges from journal entries."""

import pytest

from playhead.journal.entries import UNRECORDED, EndEntry, ExchangeAssembler, ResponseEntry
from playhead.schemas.exchange import Response
from support.builders import exchange


@pytest.fixture
def assembler():
    return ExchangeAssembler()


@pytest.fixture
def call_id(assembler):
    return assembler.open(exchange(b""), "context").exchange.id


def test_a_call_stays_open_until_its_end_entry(assembler, call_id):
    call = assembler.apply(ResponseEntry(call_id, 1.0, Response(200, body=b"done"), final=False))
    assert not call.is_finished
    assert assembler.open_ids == [call_id]

    call = assembler.apply(EndEntry(call_id))
    assert call.is_finished
    assert call.exchange.response.body == b"done"
    assert call.context == "context"
    assert assembler.get(call_id) is None


def test_a_later_entry_continues_the_body(assembler, call_id):
    assembler.apply(ResponseEntry(call_id, 1.0, Response(200, body=b"ab"), final=False))
    call = assembler.apply(ResponseEntry(call_id, 2.0, Response(200, body=b"cd"), offset=2))
    assert call.is_finished
    assert call.exchange.response.body == b"abcd"


def test_a_body_whose_start_was_lost_is_marked_as_unrecorded(assembler, call_id):
    call = assembler.apply(ResponseEntry(call_id, 2.0, Response(200, body=b"cd"), offset=2))
    assert call.exchange.response is None
    assert call.exchange.fault == UNRECORDED


def test_an_entry_of_an_unknown_call_is_ignored(assembler):
    assert assembler.apply(EndEntry("unknown")) is None
