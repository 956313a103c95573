"""Holds a replay to the checks of its case."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from playhead.analysis.wording import call_text, clipped, dollars
from playhead.replay.functions import call, load_function
from playhead.replay.mocks.book import is_within
from playhead.replay.suites.file import Case, WantedCall
from playhead.replay.suites.text_schemas import misfit
from playhead.replay.views import Replay, ToolCall
from playhead.schemas.exchange import REDACTED
from playhead.schemas.policy import each
from playhead.wire.values import as_text, obj


class CheckFailure(NamedTuple):
    text: str
    is_certain: bool = True  # otherwise the check could not be made


def flaws_of(case: Case, replay: Replay) -> Iterator[CheckFailure]:
    wanted = (one for one in (*case.calls, *case.calls_in_order, *case.never_calls) if not isinstance(one, str))
    if hidden := next((one for one in wanted if any(_is_hidden(one, call) for call in replay.calls)), None):
        yield CheckFailure(
            f"{_text(hidden)} cannot be checked, since the tape has that argument redacted", is_certain=False
        )
    else:
        yield from map(CheckFailure, _of_the_calls(case, replay.calls))
    yield from (
        CheckFailure(f'{flaw}; it is "{clipped(replay.text, 300)}"') for flaw in _of_the_text(case, replay.text)
    )
    steps = sum(step.kind != "http" for step in replay.steps)
    for name, used in (("max_steps", steps), ("max_tokens", replay.tokens), ("max_cost_usd", replay.cost_usd)):
        if (most := getattr(case, name)) is not None and used is None:
            yield CheckFailure(f"{name} cannot be checked, since a call has no usage or no price", is_certain=False)
        elif most is not None and used is not None and round(used, 12) > most:
            yield CheckFailure(
                f"{name} is {most:g}, and the run took {dollars(used) if name == 'max_cost_usd' else used}"
            )
    if case.exit_code and replay.exit_code is None:
        yield CheckFailure("exit_code cannot be checked without a command", is_certain=False)
    elif None not in (case.exit_code, replay.exit_code) and replay.exit_code != case.exit_code:
        yield CheckFailure(f"the command exited with {replay.exit_code}, and exit_code is {case.exit_code}")
    if case.python:
        yield from _by_function(case.python, replay)


def _of_the_calls(case: Case, calls: Sequence[ToolCall]) -> Iterator[str]:
    made = clipped(", ".join(call_text(one.name, one.arguments) for one in calls), 500) or "none"
    for wanted in case.calls:
        if not any(_fits(wanted, one) for one in calls):
            yield f"{_text(wanted)} was not called; the calls were: {made}"
    rest = iter(calls)
    if late := next((wanted for wanted in case.calls_in_order if not any(_fits(wanted, one) for one in rest)), None):
        yield f"{_text(late)} was not called in its turn; the calls were: {made}"
    for wanted in case.never_calls:
        if found := next((one for one in calls if _fits(wanted, one)), None):
            yield f"{call_text(found.name, found.arguments)} was called, and never_calls has it"


def _fits(wanted: str | WantedCall, call: ToolCall) -> bool:
    if isinstance(wanted, str):
        return call.name == wanted
    return call.name == wanted.tool and (not wanted.arguments or is_within(wanted.arguments, call.arguments))


def _is_hidden(wanted: WantedCall, call: ToolCall) -> bool:
    given = {name: value for name, value in obj(call.arguments).items() if name in wanted.arguments}
    return call.name == wanted.tool and REDACTED in as_text(given) and not _fits(wanted, call)


def _text(wanted: str | WantedCall) -> str:
    return wanted if isinstance(wanted, str) else call_text(wanted.tool, wanted.arguments)


def _of_the_text(case: Case, text: str) -> Iterator[str]:
    yield from (f"the answer does not contain '{part}'" for part in each(case.text_contains) if part not in text)
    yield from (f"the answer does not match '{one}'" for one in each(case.text_matches) if not re.search(one, text))
    if case.text_schema is not None and (problem := misfit(case.text_schema, text)):
        yield f"the answer {problem}"


def _by_function(name: str, replay: Replay) -> Iterator[CheckFailure]:
    function = name.rpartition(":")[2]
    try:
        said = call(load_function(name), replay)
    except AssertionError as error:
        yield CheckFailure(f"{function} failed: {clipped(str(error), 500) or 'an assertion did not hold'}")
    except (Exception, SystemExit) as error:
        yield CheckFailure(f"{function} raised {type(error).__name__}: {clipped(str(error), 500)}")
    else:
        if said is not None and said is not True:
            yield CheckFailure(f"{function} returned {clipped(repr(said), 500)}, and only True or nothing passes")
