"""A miss: a request that the tape cannot answer. Its words go to the terminal, and into the SDK's error."""

import difflib
import re
from typing import Literal, NamedTuple

from msgspec import Struct

_MOST_LINES = 12


class Miss(Struct, frozen=True, kw_only=True):
    kind: Literal["differs", "already_used", "nothing_like_it"]
    step: int | None = None  # the `n` of the nearest recording
    tool: str | None = None
    path: str
    recorded: str
    received: str
    other_paths: tuple[str, ...] = ()  # where else the two differ
    ignore: str | None = None  # an --ignore that would make them match
    past_the_end: bool = False  # it only adds to the history of the tape's last call


class MissHints(NamedTuple):
    """How to get past a miss, where the user stands."""

    ignore: str
    on: str
    anew: str


_BY_FLAGS = MissHints(
    "--ignore '%s'",
    "to go on live, add --live-from miss",
    "record the tape again, or add --live-from miss to go on live",
)
IN_A_SUITE = MissHints("ignore = ['%s']", "to record it again, add --update", "add --update to record it again")
IN_A_MARK = MissHints(
    "ignore=[r'%s']", "to record it again, add --playhead-record", "add --playhead-record to record it again"
)


def headline(miss: Miss) -> str:
    step = f"step {miss.step}" + (f" ({miss.tool})" if miss.tool else "")
    if miss.kind == "already_used":
        return f"{step} was played already: the tape has this request {miss.recorded}, and it came again"
    if miss.kind == "nothing_like_it":
        return f"the tape has nothing like this call to {miss.received}; it has calls to {miss.recorded}"
    if miss.past_the_end:
        return f"the tape ends with the call of {step}, and the agent went on: {miss.path} is new"
    return f"{step} is not on the tape as it was sent: {miss.path} differs"


def explain_miss(miss: Miss, ways: MissHints = _BY_FLAGS) -> str:
    lines = [headline(miss)]
    if miss.kind == "differs":
        changed = changed_lines(miss.recorded, miss.received)
        lines += [f"  {line}" for line in changed if line.startswith("+") or not miss.past_the_end]
    if miss.other_paths:
        others = ", ".join(miss.other_paths[:3]) + ", …" * (len(miss.other_paths) > 3)
        lines.append(f"  also {'new' if miss.past_the_end else 'different'}: {others}")
    if miss.tool and miss.path.startswith("objects."):
        attribute = re.sub(r"\[\d+\]", "", miss.path.removeprefix("objects."))
        advice = f'If this does not matter to the tool, add ignore=["{attribute}"] to its @playhead.tool; {ways.on}.'
    elif miss.ignore:
        advice = f"If this is expected, add {ways.ignore % miss.ignore}; {ways.on}."
    elif miss.kind == "differs" and not miss.past_the_end:
        advice = f"If this text varies, blank it with {ways.ignore % 'REGEX'}; {ways.on}."
    else:
        advice = f"If the change is intended, {ways.anew}."
    outcome = "The tool was not run" if miss.tool else "Nothing was sent upstream"
    return "\n".join([*lines, f"{outcome}. {advice}"])


def changed_lines(recorded: str, received: str) -> list[str]:
    if recorded.split() == received.split():  # only quotes show whitespace
        return [f"- {recorded!r}", f"+ {received!r}"]
    diff = difflib.unified_diff(recorded.split("\n"), received.split("\n"), n=0, lineterm="")
    changed = [f"{line[0]} {line[1:]}" for line in list(diff)[2:] if not line.startswith("@@")]
    return changed[:_MOST_LINES] + ["…"] * (len(changed) > _MOST_LINES)
