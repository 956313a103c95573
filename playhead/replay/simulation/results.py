"""Reads the results of tool calls from recordings, to show a simulator how the tools behave."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from playhead.formats.recording import Recording
from playhead.schemas import jsontext
from playhead.schemas.exchange import Request
from playhead.schemas.runs import Run
from playhead.schemas.steps import Step


class ToolRequest(NamedTuple):
    """A call of a tool, or a request that a tool sends to an HTTP service."""

    names: frozenset[str]
    """Every name that the tool goes by, or the service's name."""
    text: str
    """The call, as the simulator reads it. Equal calls have the same text."""
    is_http: bool = False

    @classmethod
    def of_call(cls, name: str, arguments: Any, other_names: frozenset[str] = frozenset()) -> "ToolRequest":
        return cls(other_names | {name}, f"{name}({jsontext.canonical(arguments)})")

    @classmethod
    def of_http(cls, service: str, request: Request) -> "ToolRequest":
        text = f"{request.method} {request.path}\n{request.body.decode('utf-8', 'replace')}"
        return cls(frozenset({service}), text.rstrip(), is_http=True)

    def has_same_tool(self, other: "ToolRequest") -> bool:
        return self.is_http == other.is_http and not self.names.isdisjoint(other.names)


class AnsweredRequest(NamedTuple):
    """A tool call with its result."""

    request: ToolRequest
    result: str
    is_error: bool = False
    """Whether the result was flagged as an error. That of an HTTP service then starts with its status."""
    has_failed: bool = False
    """Whether it is an error, flagged or not."""


def read_results(run: Run, recording: Recording) -> list[AnsweredRequest]:
    """Return the run's tool calls that have a result, in order, whoever answered them."""
    return [answered for step in run.steps for answered in _results_of(step, recording)]


def read_real_results(run: Run, recording: Recording) -> list[AnsweredRequest]:
    """Return the results that a tool certainly gave itself, in order."""
    real_steps = [step for step in run.steps if _is_real(step, run)]
    return [answered for step in real_steps for answered in _results_of(step, recording)]


def _is_real(step: Step, run: Run) -> bool:
    if step.tool and not step.tool.exchanges:  # a replay's history does not show whether a mock gave the result
        return not run.replay_of
    return not step.replayed


def _results_of(step: Step, recording: Recording) -> Iterator[AnsweredRequest]:
    tool = step.tool
    if step.kind == "http" and not step.rpc:
        yield from _http_results([step.id], recording)
    if not tool:
        return
    if tool.seen == "http":
        yield from _http_results(list(tool.exchanges), recording)
    if tool.state == "returned" and tool.result is not None:
        request = ToolRequest.of_call(tool.name, tool.arguments)
        has_failed = step.error is not None
        yield AnsweredRequest(request, tool.result, has_failed and not tool.guess, has_failed)


def _http_results(exchange_ids: list[str], recording: Recording) -> Iterator[AnsweredRequest]:
    for exchange, body in filter(None, map(recording.call, exchange_ids)):
        response = exchange.response
        if not response or response.encoded or exchange.has_proxy_error:
            continue
        sent = Request(exchange.request.method, exchange.request.path, (), body.join())
        text = response.body.decode("utf-8", "replace")
        has_failed = response.status >= 400
        if has_failed:
            text = f"{response.status} {text}"
        yield AnsweredRequest(ToolRequest.of_http(exchange.upstream, sent), text, has_failed, has_failed)
