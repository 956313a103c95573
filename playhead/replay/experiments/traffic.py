"""What one trial's calls show beside its outcome: its modules, its models, and what it asked them."""

import functools
import re
from collections import Counter

from msgspec import Struct, field

from playhead.analysis.digests import label
from playhead.analysis.signatures import without_the_clock
from playhead.analysis.wording import clipped, error_text
from playhead.replay.experiments.figures import tidy
from playhead.schemas import jsontext
from playhead.schemas.apis import converses
from playhead.schemas.exchange import HALTS, LEFT, Exchange
from playhead.schemas.pieces import SplitBody
from playhead.schemas.recording import Recording
from playhead.schemas.runs import Run, Step
from playhead.wire.prompts import PromptReader

_UNLABELLED = "(no system prompt)"

# What a provider, a client or an agent makes up anew for each call or run.
_MADE_UP = re.compile(
    r'"(?:id|\w{1,30}_id|user|conversation|signature|thought_?[sS]ignature|encrypted_content|prompt_cache_key)"'
    r': ?"[^"]*"'
    r"|(?<![0-9a-f])[0-9a-f]{16,64}(?![0-9a-f])|/tmp/[\w.-]+|\btmp\w{8}\b"
)
_TOO_LONG = re.compile(r"(?i)context.{0,20}(?:length|window|size)|(?:prompt|input) is too long|input token count")


class TrialUsage(Struct, frozen=True, omit_defaults=True, kw_only=True):
    modules: dict[str, int] = field(default_factory=dict)  # model calls
    models: list[tuple[str, str]] = field(default_factory=list)  # as asked for, and as the reply named it
    setups: list[str] = field(default_factory=list)  # hashes of each module's prompt, tools and model
    calls: list[tuple[str, str]] = field(default_factory=list)  # hashes of each answered request, and of its reply
    cut_calls: int = 0  # whose tokens are not known, since they did not end
    size: int = 0  # of those requests, in bytes
    attempts: int = 0  # model calls, answered or not
    unused: list[str] = field(default_factory=list)  # the variant's mocks and replacements that found nothing


def traffic_of(run: Run, recording: Recording, edits: str, unused: list[str]) -> TrialUsage:
    """`edits` stands for what Playhead changed in the requests, which are recorded as the agent sent them."""
    steps = [step for step in run.steps if step.kind == "model"]
    reader, steady, titles = PromptReader(is_bounded=False), functools.cache(_steady), dict[str | None, str]()
    modules, models, setups, calls = Counter[str](), set[tuple[str, str]](), set[str](), list[tuple[str, str]]()
    size = 0
    for step in steps:
        if not (step.api and (call := recording.call(step.id))) or (step.error and not step.mocked):
            continue
        (exchange, body), asked = call, _asked_model(step, call[0])
        if not step.module and step.version not in titles:
            titles[step.version] = _title(reader, step, exchange, body)
        modules[step.module or titles[step.version]] += 1
        models |= {(asked, step.model)} if step.model and not step.mocked else set()
        way = label(exchange.sent_to or exchange.url, exchange.request.path, asked, edits)
        setups.add(label(step.module, step.version, way))
        size += sum(map(len, (*body.gaps, *body.pieces)))
        request = label(way, *map(steady, (*body.gaps, *body.pieces)))
        calls.append(
            (request, label(step.text, jsontext.canonical([[one.name, one.arguments] for one in step.tool_calls])))
        )
    return TrialUsage(
        modules=dict(modules),
        models=sorted(models),
        setups=sorted(setups),
        calls=sorted(calls),
        cut_calls=sum(map(_is_cut, steps)),
        size=size,
        attempts=len(steps),
        unused=unused,
    )


def provider_error_of(run: Run) -> str | None:
    """Of its last model call. A context that is too long is the agent's own doing."""
    last = next((step for step in reversed(run.steps) if step.kind == "model"), None)
    if not (last and last.error) or last.mocked or last.error.kind in (*LEFT, *HALTS):
        return None
    return None if _TOO_LONG.search(last.error.message) else error_text(last.status, last.error.message)


def spending_of(run: Run) -> tuple[int | None, float | None]:
    """Tokens and dollars. A call that was cut adds what is known of it; leaving out its trial would hide a dear one."""
    paid = [step for step in run.steps if step.is_billed and not step.mocked]
    whole = [step for step in paid if not _is_cut(step)]
    is_counted = all(step.usage.input_tokens is not None for step in whole)
    tokens = sum((step.usage.input_tokens or 0) + (step.usage.output_tokens or 0) for step in paid)
    cost = tidy(sum(step.cost_usd or 0.0 for step in paid))
    return tokens if is_counted else None, cost if all(step.cost_usd is not None for step in whole) else None


def _is_cut(step: Step) -> bool:
    return bool(step.error and (step.status or 0) < 300 and not step.mocked and step.usage.output_tokens is None)


def _asked_model(step: Step, exchange: Exchange) -> str:
    return (exchange.attempts[-1].model if exchange.attempts else None) or step.requested_model or ""


def _title(reader: PromptReader, step: Step, exchange: Exchange, body: SplitBody) -> str:
    if not converses(step.api):
        return "(embeddings)"
    first = reader.read(step.api, exchange.request, body).messages[:1]
    return (
        f"“{clipped(without_the_clock(first[0].text[:200]), 40)}”"
        if first and first[0].role == "system"
        else _UNLABELLED
    )


def _steady(part: bytes) -> str:
    return label(_MADE_UP.sub("", without_the_clock(part.decode("utf-8", "replace"))))
