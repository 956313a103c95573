"""What Playhead keeps after it has read an exchange: the step, and the facts from which its run is analyzed.

The facts are internal. They are small, so that a run can be analyzed again without loading its requests. They are
stored as JSON that the SQL views read, so their field names cannot change.
"""

from typing import Any, Literal

from msgspec import Struct

from playhead.schemas.runs import FindingClass
from playhead.schemas.steps import Step

DEFAULT_LOOP_COUNT = 3


class StepFinding(Struct, frozen=True, omit_defaults=True):
    """A finding that is visible in a single exchange. Whether the run recovered from it is decided later."""

    kind: str
    class_: FindingClass
    message: str
    evidence: str
    pattern: str = ""
    """The text from which the finding's signature is computed."""
    call: int | None = None
    """The index, in the response, of the tool call that the finding is about."""
    meant: str | None = None
    """For a call to an unknown tool: the offered tool with the most similar name."""
    guess: bool = False
    coercible: bool = False
    """Whether the arguments only have a wrong type that many frameworks convert, such as "2" for 2."""
    cost_usd: float | None = None


class CommandFact(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """The state of a shell's command. With neither field, the command succeeded."""

    error: str | None = None
    """A one-line description of the error, if the command failed."""
    running_job: str | None = None
    """Set if the command is not known to have ended: the id by which a later call can ask about it, or else ""."""

    @property
    def has_succeeded(self) -> bool:
        return not self.error and self.running_job is None


class ResultFact(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """The result of a tool call, as a later request reports it to the model."""

    call: int | None = None
    """The index of the call in the parent step's response. None if no recorded response contains the call."""
    call_id: str | None = None
    """The call's id. Like `name` and `arguments`, it is set only when `call` is None."""
    name: str | None = None
    arguments: Any = None
    text: str | None = None
    """The result. None if the request only shows that the call is over."""
    digest: str = ""
    piece: str | None = None
    """If `text` is only the start of the result: the hash of the stored piece that has all of it."""
    error: str | None = None
    """A one-line description of the error, if the call failed."""
    guess: bool = False
    """Whether the failure is inferred from the result's text."""
    simulated: bool = False
    """Whether a simulator made up the result."""
    commands: tuple[CommandFact, ...] = ()
    """For a shell tool: each command whose state the result shows."""
    outcome: str = ""
    """If the result has parts that always vary, such as a command's duration: a digest of the rest."""

    @property
    def is_waiting(self) -> bool:
        """Whether the result only says that a command is still running, and how to ask about it later."""
        return not self.error and any(command.running_job for command in self.commands)


class WireFacts(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """Facts about a tool's own traffic, which pair it with a model's tool call. Any plain HTTP call may be a tool's."""

    seen: Literal["mcp", "http", "hook"]
    """How the call was recorded."""
    words: str
    """The words of the tool's name, or for plain HTTP those of the upstream's name and the path."""
    values: tuple[str, ...] = ()
    """Digests of the argument values."""
    resumes: bool = False
    """Whether this call continues an MCP call for which the server needed more input."""
    pauses: bool = False
    """Whether the server asked for more input instead of returning a result."""
    side_effects: bool = False
    """Whether the tool is known to have side effects."""
    read_only: bool = False
    """Whether the settings say that the tool has none."""
    is_clipped: bool = False
    """Whether the step holds only the start of the result."""


class StepFacts(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """Everything besides the step itself that the analysis of a run needs to know about one exchange."""

    asked: str = ""
    """A digest of the request's history."""
    heard: str = ""
    """A digest of the request's last message, without its volatile parts."""
    quotes_the_last: bool = False
    """Whether that message repeats the run's latest response."""
    goes_on: bool = False
    """Whether the request asks the model to continue its last response."""
    new: tuple[tuple[str, str], ...] = ()
    """For the SQL views: the role and the hash prefix of each piece that the parent's request does not have."""
    results: tuple[ResultFact, ...] = ()
    """The tool results that this request reports."""
    ended_jobs: dict[str, CommandFact] = {}
    """The commands in the background that this request reports as ended, by their ids."""
    skipped: tuple[int, ...] = ()
    """The indexes of the parent's tool calls that this request leaves without a result."""
    answers: tuple[int, ...] = ()
    """The indexes of the response's tool calls that deliver the final answer, for which no result is expected."""
    endings: tuple[int, ...] = ()
    """The indexes of the response's calls to tools that end a run, such as a transfer to a person."""
    side_effects: tuple[int, ...] = ()
    """The indexes of the response's calls to tools that have side effects."""
    read_only: tuple[int, ...] = ()
    """The indexes of the response's calls to tools of which the settings say that they have none."""
    may_answer: bool = False
    """Whether any call may be the final answer: the model had to call a tool, and none is known to be for answering."""
    spoken_to: bool = False
    """Whether a user's message follows the tool results."""
    complaint: str | None = None
    """The text in which the agent tells the model that it could not parse the last response."""
    timed_out: bool = False
    """Whether the client left at the timeout that it had announced."""
    labelled: bool = False
    """Whether the call itself named its run."""
    key: str | None = None
    """The name of the Playhead key that made the call."""
    is_budgeted: bool = False
    """Whether the proxy counted the call towards the budgets."""
    user_labelled: bool = False
    """Whether the step's user comes from a label."""
    session_labelled: bool = False
    """Whether the step's session comes from a label."""
    topic: str = ""
    """The request's first user message that is more than small talk, if it is new here and is not the step's task."""
    opening: str = ""
    """A digest of all that the user has asked so far, if the step has a task or a topic that holds only part of it."""
    is_side_call: bool = False
    """Whether a coding agent made the call for its own ends, so that its message is not the user's task."""
    title: str = ""
    """The start of the system prompt, for a step that has no module."""
    loop_count: int = DEFAULT_LOOP_COUNT
    """How many repetitions count as a loop."""
    advice: tuple[str, ...] = ()
    """The kinds of finding that the settings reduce to advice, so that they do not change the run's status."""
    notes: tuple[StepFinding, ...] = ()
    """The findings that are visible in this exchange alone."""
    wire: WireFacts | None = None
    """Set if the exchange is, or may be, a tool's own traffic."""
    is_pending: bool = False
    """Whether the call's result will arrive in the response to a later request."""
    is_compaction: bool = False
    """Whether this is a compaction call, which is stored as plain HTTP but has a history like a model call."""
    has_special_rates: bool = False
    """Whether the cost depends on more than the token counts."""
    background: bool = False
    """Whether this is an MCP client's open stream or housekeeping message, which does not keep a run `running`."""


class Reading(Struct, frozen=True):
    """The result of reading one exchange."""

    step: Step
    facts: StepFacts = StepFacts()


def tool_step_id(model_step_id: str, call_index: int) -> str:
    """Return the id of the tool step for one of the tool calls in a model's response."""
    return f"{model_step_id}~{call_index + 1}"


def late_step_id(reporting_step_id: str, result_index: int) -> str:
    """Return the id of the tool step for a call that is known only from the request that reports its result."""
    return f"{reporting_step_id}~r{result_index + 1}"


def get_exchange_id(step_id: str) -> str:
    """Return the id of the exchange from which a step was read. An exchange's own id never contains '~'."""
    return step_id.partition("~")[0]
