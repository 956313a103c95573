"""What is kept of an exchange once it is read: its step, and the facts from which its run is judged.

The facts are private. They are small, so that a run can be judged again without its requests.
"""

from typing import Any, Literal

from msgspec import Struct

from playhead.schemas.runs import Class, Step

LOOP_COUNT = 3


class StepFinding(Struct, frozen=True, omit_defaults=True):
    """A finding that one exchange shows by itself. Whether the run got over it is settled later."""

    kind: str
    class_: Class
    message: str
    evidence: str
    pattern: str = ""  # what the signature is made of
    call: int | None = None  # the place in the reply of the call that it is about
    meant: str | None = None  # the offered tool whose name is nearest
    guess: bool = False
    coercible: bool = False  # the arguments are wrong only as "2" is for 2, which many frameworks mend
    cost_usd: float | None = None


class ResultFact(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """How a tool call ended, as a later request tells the model."""

    call: int | None = None  # its place in the parent's reply; None for a call that no reply showed
    call_id: str | None = None  # these three only for such a call
    name: str | None = None
    arguments: Any = None
    text: str | None = None  # None if the request says only that the call is over
    digest: str = ""
    piece: str | None = None  # if `text` is only the start: the hash of the piece that has the whole
    error: str | None = None  # one line, if it failed
    guess: bool = False


class WireFacts(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """Of an exchange that is a tool's call, or as plain HTTP may be one."""

    seen: Literal["mcp", "http", "hook"]
    words: str  # of the tool's name, or of the upstream's and the path
    values: tuple[str, ...] = ()  # digests
    resumes: bool = False
    pauses: bool = False
    side_effects: bool = False
    is_clipped: bool = False  # its step has only the start of the result


class StepFacts(Struct, frozen=True, omit_defaults=True, kw_only=True):
    asked: str = ""  # a digest of the history
    heard: str = ""  # and of its last message, less what is volatile
    quotes_the_last: bool = False  # that message repeats the run's latest reply
    goes_on: bool = False  # it asks the model to go on with its last reply, and not for something else
    new: tuple[
        tuple[str, str], ...
    ] = ()  # for SQL: the role and the start of the hash of each piece that its parent lacks
    results: tuple[ResultFact, ...] = ()
    skipped: tuple[int, ...] = ()  # the parent's calls that this request leaves without a result
    answers: tuple[int, ...] = ()  # the reply's calls that are its answer, so that nothing waits for them
    side_effects: tuple[int, ...] = ()  # and those to a tool that has any
    may_answer: bool = False  # the model could reply only with a call, and no tool is known as its way to answer
    spoken_to: bool = False  # a user's words follow the results
    complaint: str | None = None  # the agent tells the model that it could not parse the last reply
    timed_out: bool = False  # the client left at the time limit that it had announced
    labelled: bool = False  # the call itself named its run
    title: str = ""  # the start of its system prompt, if it has no module
    loop_count: int = LOOP_COUNT
    advice: tuple[str, ...] = ()  # the kinds that are to change no status
    notes: tuple[StepFinding, ...] = ()
    wire: WireFacts | None = None
    is_pending: bool = False  # its result is to come on a later request
    is_compaction: bool = False  # it is plain HTTP, and has a history as a Responses call does
    has_special_rates: bool = False  # its cost follows from more than its usage
    background: bool = False  # an MCP client's stream or chatter, for which a run does not wait


class Reading(Struct, frozen=True):
    step: Step
    facts: StepFacts = StepFacts()


def tool_step_id(asker: str, call: int) -> str:
    return f"{asker}~{call + 1}"


def late_step_id(teller: str, result: int) -> str:
    """For a call that is known only from the request that has its result."""
    return f"{teller}~r{result + 1}"


def exchange_of(step: str) -> str:
    """The id of the exchange that a step was read from. No exchange has '~' in its own."""
    return step.partition("~")[0]
