"""What lets an unfinished comparison, proof or experiment resume: its progress file, and fingerprints of its settings.

A progress file holds one JSON value per line, and only its owner can read it.

Fingerprints are stored in progress files and in their names. If a fingerprint changes, work that an earlier version of
Playhead began no longer resumes. So each fingerprint is built from a fixed list of names and values, and never from a
class's own name or list of fields. Names such as `Plan` and `Target` below are part of that stored format. A new
setting may join a fingerprint only when the user has set it, as a price's `search` does.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from playhead.analysis.digests import short_hash
from playhead.replay.mocks import Mock, Mocks, ProviderFault
from playhead.replay.options import ReplayOptions
from playhead.replay.swap_targets import SwapTarget
from playhead.schemas import jsontext
from playhead.schemas.settings import BUILT_IN_UPSTREAMS, Config, EvaluatorSettings, Price, Upstream

_LineT = TypeVar("_LineT")

_ALWAYS_FINGERPRINTED = ("openai", "anthropic", "gemini", "deepseek", "dashscope", "openrouter")


def read_progress(path: Path, line_type: type[_LineT]) -> Iterator[_LineT]:
    """Read the lines of a progress file, if it exists.

    Unreadable lines are skipped. A crash may have truncated a line, and deleting a run blanks that run's lines.
    """
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, msgspec.ValidationError):
                yield jsontext.decode(line, line_type)


def upstreams_to_fingerprint(config: Config) -> dict[str, Upstream]:
    """Return the upstreams that a fingerprint covers. A newer built-in one joins only when the user has changed it."""
    upstreams = {}
    for name, upstream in config.upstreams.items():
        is_unchanged = name in BUILT_IN_UPSTREAMS and upstream == Upstream(BUILT_IN_UPSTREAMS[name])
        if name in _ALWAYS_FINGERPRINTED or not is_unchanged:
            upstreams[name] = upstream
    return upstreams


def find_comparison_progress(
    folder: Path,
    options: ReplayOptions,
    selection: Sequence[object],
    check: Sequence[str],
    config: Config,
    evaluators: Sequence[str] = (),
) -> Path:
    """Return a comparison's progress file. Its name is a fingerprint of what is replayed, how, and where."""
    upstreams = {name: _upstream_fields(upstream) for name, upstream in upstreams_to_fingerprint(config).items()}

    def path_for(fields: Mapping[str, object]) -> Path:
        inputs = msgspec.to_builtins([fields, list(selection), list(check), upstreams, config.models])
        return folder / f"{short_hash(jsontext.canonical(inputs))}.jsonl"

    fields = _comparison_fields(options)
    if evaluators:
        fields["evaluators"] = {name: _evaluator_fields(config.evaluators[name]) for name in evaluators}
    # Earlier versions also hashed the default mode, if the user had typed it.
    with_mode = path_for(fields | {"mode": options.mode})
    if with_mode.exists():
        return with_mode
    return path_for(fields)


def fingerprint_replay(run_id: str, options: ReplayOptions) -> str:
    """Identify one way of replaying one run."""
    return short_hash(jsontext.canonical(msgspec.to_builtins([run_id, _comparison_fields(options)])))


def _comparison_fields(options: ReplayOptions) -> dict[str, object]:
    optional = {
        "model": options.model,
        "only": options.only,
        "system": options.system,
        "replacements": options.replacements,
        "parameters": options.parameters,
        "ignore": options.ignore,
        "ignore_paths": options.ignore_paths,
        "command": options.command,
        "via": options.via,
        "allow_unverified": options.allow_unverified,
        "allow_tools": options.allow_tools,
        "sandbox": options.sandbox,
        "live_tools": options.live_tools,
        "live_from": options.live_from,
        "descriptions": options.descriptions,
        "simulate": options.simulate,
        "simulator": options.simulator,
    }
    fields: dict[str, object] = {name: value for name, value in optional.items() if value}
    fields["mocks"] = options.mocks
    if options.mode != "loop":
        fields["mode"] = options.mode
    return fields


def _evaluator_fields(settings: EvaluatorSettings) -> list[object]:
    return [settings.judge, settings.model, settings.python, settings.command, settings.pass_mark]


def _upstream_fields(upstream: Upstream) -> dict[str, object]:
    return {
        "url": upstream.url,
        "stream_usage": upstream.stream_usage,
        "api": upstream.api,
        "api_key_env": upstream.api_key_env,
        "api_key_header": upstream.api_key_header,
        "max_concurrent": upstream.max_concurrent,
        "max_queue": upstream.max_queue,
        "queue_seconds": upstream.queue_seconds,
    }


class _Record:
    """Named values whose `repr` is `Name(field=value, ...)`, the form in which experiments hash their settings."""

    def __init__(self, name: str, /, **fields: object) -> None:
        self.name = name
        self.fields = fields

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.fields.items())
        return f"{self.name}({fields})"


def fingerprint_variant(
    options: ReplayOptions, variables: Mapping[str, str], targets: Mapping[str | None, SwapTarget]
) -> str:
    """Identify what an experiment's variant does: its options, its own variables and the models that it calls."""
    options_record = _Record(
        "Plan",
        command=options.command,
        model=options.model,
        only=options.only,
        mode=options.mode,
        live_from=options.live_from,
        system=options.system,
        replacements=options.replacements,
        parameters=options.parameters,
        mocks=_mocks_record(options.mocks),
        ignore=options.ignore,
        via=options.via,
        allow_tools=options.allow_tools,
        live_tools=options.live_tools,
    )
    target_records = {call: _target_record(target) for call, target in targets.items()}
    return short_hash(repr(options_record), repr(dict(sorted(variables.items()))), repr(target_records))


def _mocks_record(mocks: Mocks) -> _Record:
    return _Record("Mocks", mock=tuple(map(_mock_record, mocks.mock)), fault=tuple(map(_fault_record, mocks.fault)))


def _mock_record(mock: Mock) -> _Record:
    return _Record(
        "Mock",
        result=mock.result,
        error=mock.error,
        raises=mock.raises,
        python=mock.python,
        delay_ms=mock.delay_ms,
        tool=mock.tool,
        when=mock.when,
        nth=mock.nth,
        sequence=mock.sequence,
    )


def _fault_record(fault: ProviderFault) -> _Record:
    return _Record(
        "ProviderFault",
        status=fault.status,
        cut=fault.cut,
        message=fault.message,
        model=fault.model,
        module=fault.module,
        nth=fault.nth,
        delay_ms=fault.delay_ms,
    )


def _target_record(target: SwapTarget) -> _Record:
    return _Record(
        "Target",
        label=target.label,
        upstream=target.upstream,
        model=target.model,
        max_output=target.max_output,
        is_recorded=target.is_recorded,
    )


def fingerprint_limits_and_prices(config: Config) -> str:
    """Identify the settings that decide when a trial is cut off and what it costs."""
    limits = _Record(
        "Limits",
        run_steps=config.limits.run_steps,
        run_tokens=config.limits.run_tokens,
        run_cost_usd=config.limits.run_cost_usd,
        run_seconds=config.limits.run_seconds,
    )
    prices = {model: _price_record(price) for model, price in config.prices.items()}
    return short_hash(repr(limits), repr(prices))


def _price_record(price: Price) -> _Record:
    record = _Record(
        "Price", input=price.input, output=price.output, cached=price.cached, cache_write=price.cache_write
    )
    if price.search is not None:
        record.fields["search"] = price.search
    return record


def fingerprint_edits(
    system: str | None, replacements: Sequence[tuple[str, str]], parameters: Mapping[str, object]
) -> str:
    """Identify the edits that Playhead made to a trial's requests. The hashes of those requests include this text."""
    return repr((system, list(replacements), dict(parameters)))
