"""The change that the trial of a fix tries, and the step from which it is tried."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from playhead.analysis.formatting import shorten
from playhead.analysis.reading.responses import final_destination
from playhead.config.validate import suggest_name
from playhead.replay.engine.turns import RecordedTurn
from playhead.replay.options import RECORDED, ReplayOptions
from playhead.replay.swap import Rewriter
from playhead.replay.swap_targets import resolve_target
from playhead.schemas.errors import PlayheadError
from playhead.schemas.runs import Run
from playhead.schemas.settings import Config
from playhead.schemas.steps import steps_by_id
from playhead.schemas.why import Explanation
from playhead.wire.neutral import RequestChanges
from playhead.wire.requests import PromptReader
from playhead.wire.translation.cache import HistoryCache, UnknownHistoryError
from playhead.wire.values import Json, to_text

_MAX_SHOWN_LENGTH = 80


class FixStart(NamedTuple):
    """The model call at which the replays go live."""

    n: int
    reason: str
    """Why there, as the end of a sentence."""


def find_start(run: Run, turns: Sequence[RecordedTurn], explanation: Explanation) -> FixStart:
    """Choose where to try a change: at the model call that made the deciding step, or else at the first one."""
    numbers = [turn.step.n for turn in turns]
    if not numbers:
        raise PlayheadError(f"run {run.id} has no model call, so there is no prompt or model to change.")
    step = steps_by_id(run.steps).get(explanation.step or "")
    if step is None and explanation.missing_tool:
        return FixStart(numbers[0], f"the start, because no one step left out the call to {explanation.missing_tool}")
    if step is None:
        return FixStart(numbers[0], "the start, because no deciding step is known")

    name = "the step that the judge suspects" if explanation.basis == "judge" else "the deciding step"
    if step.kind == "model" and step.n <= numbers[-1]:
        # A call that failed and was retried is not among the turns. Its last attempt is.
        return FixStart(next(n for n in numbers if n >= step.n), name)
    for turn in turns:
        if turn.step.id == step.parent:
            return FixStart(turn.step.n, f"the model call that asked for step {step.n}, {name}")
    earlier = [n for n in numbers if n < step.n]
    if earlier:
        return FixStart(earlier[-1], f"the last model call before step {step.n}, {name}")
    return FixStart(numbers[0], f"the first model call after step {step.n}, {name}")


def is_change(options: ReplayOptions) -> bool:
    """Return whether the options change a prompt, a tool's description, a parameter or the model."""
    return options.has_edits or options.swaps_model


def without_change(options: ReplayOptions) -> ReplayOptions:
    """Return the same replay, with the same mocks and simulator, on the recorded model and with no edit."""
    return replace(options, model=RECORDED, system=None, replacements=(), descriptions={}, parameters={})


def describe_change(options: ReplayOptions) -> tuple[str, ...]:
    """Put each part of a change into words."""
    parts = []
    if options.swaps_model:
        parts.append(f"the model is {options.model}")
    if options.system is not None:
        parts.append(f"the system prompt is {_quote(options.system)}")
    parts += [f"{_quote(old)} becomes {_quote(new)}" for old, new in options.replacements]
    parts += [f"the description of {tool} is {_quote(text)}" for tool, text in options.descriptions.items()]
    parts += [f"{name} is {shorten(to_text(value), _MAX_SHOWN_LENGTH)}" for name, value in options.parameters.items()]
    return tuple(parts)


def _quote(text: str) -> str:
    return f"“{shorten(text, _MAX_SHOWN_LENGTH)}”"


class ChangeReach:
    """Which parts of a change reach some recorded turns. It tries the change on them, and sends nothing."""

    def __init__(self, options: ReplayOptions, turns: Sequence[RecordedTurn], config: Config) -> None:
        self._options = options
        self._tools: set[str] = set()
        self.changes_anything = False

        selected = [turn for turn in turns if is_selected(options, turn)]
        rewriter = Rewriter(options, HistoryCache())
        reader = PromptReader()
        for turn, body in read_bodies(selected):
            self._tools |= {tool.name for tool in reader.read(turn.api, turn.exchange.request, turn.body).tools}
            _, edited = rewriter.apply_parameters(turn.api, turn.exchange.request, body)
            if rewriter.apply_text_edits(turn.api, body) != body or edited != turn.translation.normalize(body):
                self.changes_anything = True
        self._unfound_texts = rewriter.unmatched_replacements()

        target = resolve_target(options.model, config)
        recorded_models = {final_destination(turn.exchange, turn.step.requested_model) for turn in selected}
        if target and recorded_models - {(target.upstream, target.model)}:
            self.changes_anything = True

    def check(self, first_step: int) -> None:
        """Raise PlayheadError unless every part of the change reaches a turn. The turns start at `first_step`."""
        place = f"from step {first_step} on"
        for old, new in self._options.replacements:
            if old == new:
                raise PlayheadError(f"--replace puts {_quote(old)} in its own place. Give a new text after the =.")
            if old in self._unfound_texts:
                raise PlayheadError(f"--replace: no request {place} has {_quote(old)}. Check its spelling and case.")
        for tool in self._options.descriptions:
            if tool not in self._tools:
                suggestion = suggest_name(tool, sorted(self._tools), "tools")
                raise PlayheadError(f"--describe: no request {place} offers a tool '{tool[:100]}'. {suggestion}")
        if not self.changes_anything:
            raise PlayheadError(
                f"the change alters no request {place}, because the run already had that prompt, description, "
                "parameter or model. Give one that differs, and check any --only."
            )

    def reaching_options(self) -> ReplayOptions:
        """Return the options without the texts and the tools that the turns do not have."""
        options = self._options
        return replace(
            options,
            replacements=tuple(pair for pair in options.replacements if pair[0] not in self._unfound_texts),
            descriptions={tool: text for tool, text in options.descriptions.items() if tool in self._tools},
        )


def is_selected(options: ReplayOptions, turn: RecordedTurn) -> bool:
    """Return whether `--only` lets the change apply to a turn."""
    return options.selects(turn.step.requested_model, turn.step.model, turn.step.module)


def read_bodies(turns: Sequence[RecordedTurn]) -> Iterator[tuple[RecordedTurn, Json]]:
    """Yield each turn with its request, whose history is whole."""
    for turn in turns:
        with contextlib.suppress(UnknownHistoryError):  # such a turn cannot be sent either
            yield turn, turn.full_body(RequestChanges())
