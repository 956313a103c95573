"""Tells whether a request may follow a step that another recorder has not yet written to a shared store."""

from typing import Literal, NamedTuple

from playhead.analysis.linking import clues
from playhead.analysis.linking.history import turn_messages
from playhead.analysis.linking.index import (
    LinkIndex,
    LinkRecord,
)
from playhead.analysis.linking.linker import ParentSearch, ParsedRequest, find_tool_step, run_from_headers
from playhead.schemas.exchange import Exchange, get_header
from playhead.schemas.readings import WireFacts


class MissingParent(NamedTuple):
    """Why a request may follow a step that another recorder has not stored yet.

    `turn` means that the request follows an unknown step. `doubt` means that the parent that was found may be wrong.
    `origin` means that the request looks new, but an unknown tool call may have started it.
    """

    kind: Literal["turn", "doubt", "origin"]
    parent_input: bytes | None = None  # the `last_input` of the request that it follows; None if it could be any
    last_input: bytes | None = None  # its own `HistoryDigest.last_input`


def find_missing_parent(index: LinkIndex, request: ParsedRequest) -> MissingParent | None:
    """Tell whether a step that is still on its way to a shared store could change a model call's placement."""
    exchange, prompt, digest, _ = request
    search = ParentSearch(index, request, run_from_headers(index, exchange))
    placement = search.find_placement()
    if index.get(exchange.id) or (placement and placement.retry_of):
        return None
    if (
        get_header(exchange.request.headers, "x-stainless-retry-count") or "0"
    ) != "0":  # the SDK says that it is a retry
        return MissingParent("turn", digest.last_input, digest.last_input)

    turns = digest.completed_turns
    parent_input = None
    if turns and not digest.state_keys and not search.found_appended_text:
        parent_input = turns[0].last_input
    missing = MissingParent("turn", parent_input, digest.last_input)
    if search.skipped_latest_turn:
        return missing
    if placement and (parent := index.get(placement.parent)):
        is_weak_link = placement.linked_by in ("reply", "handoff") or search.found_appended_text
        return missing._replace(kind="doubt") if _is_in_doubt(index, request, parent, is_weak_link) else None
    if prompt.continues or turns:
        return missing
    if placement or not prompt.messages:
        return None
    return missing._replace(kind="origin")


def _is_in_doubt(index: LinkIndex, request: ParsedRequest, parent: LinkRecord, is_weak_link: bool) -> bool:
    id_keys: set[bytes] = set()
    if request.digest.turns:
        id_keys = clues.find_id_keys(turn_messages(request.prompt, request.digest.turns[0]))
    if id_keys and parent.unique_keys:  # ids settle it either way
        return id_keys.isdisjoint(parent.unique_keys)
    return is_weak_link or bool(request.digest.conversation) or index.is_followed(parent, request.exchange.started_at)


def find_missing_call(index: LinkIndex, exchange: Exchange, wire: WireFacts | None) -> MissingParent | None:
    """Tell whether a step that is still on its way to a shared store could have asked for this tool traffic."""
    if not wire or run_from_headers(index, exchange) or find_tool_step(index, exchange, wire):
        return None
    return MissingParent("origin")
