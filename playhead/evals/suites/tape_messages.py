"""The short texts that a test runner shows: why a request is not on its tape, and what a new tape changed."""

import itertools
from collections.abc import Iterable

from playhead.analysis.conversation import read_conversation
from playhead.analysis.formatting import format_call, format_count, shorten
from playhead.analysis.word_diff import word_diff
from playhead.formats.recording import Recording
from playhead.replay.advice import ReplayCaller
from playhead.replay.answers import UserTurn, split_user_turns
from playhead.replay.matching.misses import (
    MISS_HINTS,
    Difference,
    Miss,
    abbreviate,
    changed_lines,
    format_remedy,
    summarize_miss,
)
from playhead.replay.recordings import read_ended_run
from playhead.schemas.settings import Config

UPDATE_COMMANDS: dict[ReplayCaller, str] = {
    "pytest": "pytest --playhead-update",
    "vitest": "PLAYHEAD_RECORD=update npx vitest run",
}
"""The command with which each test runner records the tapes that are missing or failing."""

_MAX_QUOTED_LENGTH = 40
_MAX_QUESTION_LENGTH = 80
_MAX_OTHER_PATHS = 3
_MAX_ANSWERS = 5


def advise_update(caller: ReplayCaller) -> str:
    """Say how to record a tape again."""
    return f"If the change is intended, record the tape again: {UPDATE_COMMANDS[caller]}"


def explain_test_miss(miss: Miss, caller: ReplayCaller) -> str:
    """Describe a miss in a few lines: the changed words, the lines that hold them, and one remedy."""
    details = []
    if miss.kind == "differs":
        details = changed_lines(miss.recorded, miss.received)
    if miss.past_the_end:
        details = [line for line in details if line.startswith("+")]
    elif miss.other_paths:
        details.append(f"also different: {', '.join(abbreviate(miss.other_paths, _MAX_OTHER_PATHS))}")
    return _join_lines([_headline(miss), *_indent(details), _remedy(miss, caller)])


def _headline(miss: Miss) -> str:
    if miss.kind != "differs" or miss.past_the_end:
        return summarize_miss(miss)
    change = _describe_changed_words(miss.recorded, miss.received)
    if not change:
        return summarize_miss(miss)
    step = f"step {miss.step}"
    if miss.tool:
        step += f", {miss.tool}"
    return f"{change} in {miss.path} ({step})"


def _describe_changed_words(old: str, new: str) -> str | None:
    """Quote the first words that differ. Returns None if only whitespace does."""
    spans = word_diff(old, new)
    groups = itertools.groupby(spans, lambda span: span.change == "same")
    edits = [list(group) for is_same, group in groups if not is_same]
    if not edits:
        return None
    removed = "".join(span.text for span in edits[0] if span.change == "removed").strip()
    added = "".join(span.text for span in edits[0] if span.change == "added").strip()
    if removed == added:
        return None

    if not removed:
        change = f"{_quote(added)} was added"
    elif not added:
        change = f"{_quote(removed)} was removed"
    else:
        change = f"{_quote(removed)} became {_quote(added)}"
    if len(edits) > 1:
        change += f", with {format_count(len(edits) - 1, 'more change')},"
    return change


def _quote(words: str) -> str:
    return f'"{shorten(words, _MAX_QUOTED_LENGTH)}"'


def _remedy(miss: Miss, caller: ReplayCaller) -> str:
    """Choose one remedy. A new tape would not cure a value that differs in every run, such as a time."""
    if option := format_remedy(miss, MISS_HINTS[caller]):
        return f"If this value varies between runs, add {option}."
    return advise_update(caller)


def describe_changed_answers(old_tape: Recording, new_tape: Recording, config: Config) -> str:
    """Say how many of the agent's answers differ between two tapes, and show them and the tool calls that differ."""
    old_turns, old_calls = _read_turns_and_calls(old_tape, config)
    new_turns, new_calls = _read_turns_and_calls(new_tape, config)
    pairs = list(itertools.zip_longest(old_turns, new_turns, fillvalue=UserTurn()))
    changed = [(old, new) for old, new in pairs if old.answer != new.answer]

    headline = "the answers are the same"
    if changed:
        headline = f"{format_count(len(changed), 'answer')} changed"
    details = []
    for old, new in changed[:_MAX_ANSWERS]:
        if len(pairs) > 1:
            details.append(f'to "{shorten(new.question or old.question, _MAX_QUESTION_LENGTH)}":')
        details += changed_lines(*Difference("", old.answer, new.answer).excerpts())
    if len(changed) > _MAX_ANSWERS:
        details.append(f"and {len(changed) - _MAX_ANSWERS} more")
    if old_calls != new_calls:
        details.append("the tool calls changed:")
        details += changed_lines("\n".join(old_calls), "\n".join(new_calls))
    return _join_lines([headline, *_indent(details)])


def _read_turns_and_calls(tape: Recording, config: Config) -> tuple[list[UserTurn], list[str]]:
    run = read_ended_run(tape, config)
    calls = [format_call(step.tool.name, step.tool.arguments) for step in run.steps if step.tool]
    return split_user_turns(read_conversation(run, tape)), calls


def _indent(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _join_lines(lines: Iterable[str]) -> str:
    """Join lines, and escape what is not printable. A terminal would obey an escape sequence that is on a tape."""
    return "\n".join("".join(map(_escape, line)) for line in lines)


def _escape(character: str) -> str:
    if character.isprintable():
        return character
    return ascii(character).strip("'")
