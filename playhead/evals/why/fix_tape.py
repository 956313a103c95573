"""Saves a replay that passed with a change as a test, which fails until the agent has that change.

The replay's own recording would not do as the tape. Its earlier steps are without the change, and a command's requests
are recorded before they are edited. So each request is rewritten to what the changed agent will send.
"""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from playhead.analysis.formatting import shorten
from playhead.analysis.runs import step_numbers
from playhead.analysis.why.answers import as_sentence
from playhead.evals.suites.file import (
    CaseExtras,
    SuiteEditor,
    build_test_zip,
    clean_for_suite,
    format_test_command,
    tape_name,
)
from playhead.evals.suites.needs import find_needs
from playhead.evals.why.fix_change import is_selected, read_bodies
from playhead.evals.why.fix_report import FixReport
from playhead.evals.why.fix_traffic import MadeUpCall, restore_traffic
from playhead.formats.files import check_writable
from playhead.formats.recording import Recording
from playhead.formats.tape import write_tape
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.replay.engine.turns import RecordedTurn, read_turns
from playhead.replay.matching.matcher import is_from_engine
from playhead.replay.options import ReplayContext, ReplayOptions
from playhead.replay.recordings import apply_redaction, check_playable, read_ended_run, with_recorded_rules
from playhead.replay.swap import Rewriter
from playhead.replay.swap_targets import resolve_target
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Request
from playhead.schemas.runs import Run
from playhead.schemas.settings import Config
from playhead.schemas.steps import Step, steps_by_id
from playhead.wire.options import retarget_body
from playhead.wire.providers.registry import get_provider, get_translation, is_conversational
from playhead.wire.translation.cache import HistoryCache
from playhead.wire.values import Json, as_dict

_RECORD_AGAIN = "`playhead test --update` records the tape again with live calls"


class FixTest:
    """A tape and a case for a change. `replay` is the recording of `report.test`, and `failed` that of the failed run.

    The constructor writes nothing, and raises PlayheadError if there is no such test.
    """

    def __init__(
        self, report: FixReport, replay: Recording, failed: Recording, change: ReplayOptions, context: ReplayContext
    ) -> None:
        if report.test is None:
            raise PlayheadError("there is no test to save, because no replay passed with the change, or it does harm.")
        check_playable(replay)
        self._change = change
        self._context = context
        self._evaluators = report.evaluators
        self._config = with_recorded_rules(context.config(), failed)
        failed = apply_redaction(failed, self._config.redact)
        failed_run = read_ended_run(failed, self._config)
        self.command = list(change.command or failed_run.command or ())
        """The agent's command, or nothing if it is not known."""

        tape = _ChangedRequests(change, failed, failed_run, self._config).apply(replay)
        made_up: Sequence[MadeUpCall] = ()
        if is_from_engine(replay):
            tape, made_up = restore_traffic(tape, failed, self._config)
        redact = replace(self._config.redact, keys=True)
        self._tape = clean_for_suite(tape, redact, context.environment)
        self._run = read_ended_run(self._tape, self._config)

        described = Scrubber(redactor=Redactor.from_settings(redact)).scrub_text("; ".join(report.change))
        self.notes = [as_sentence(f"The test fails until your agent has this change: {described}")]
        """What the user should know about the test. The suite has the same as comments."""
        if report.verdict != "helps":
            self.notes.append("It is not established that the change helps. The tape is one replay that passed.")
        if report.test.simulated:
            self.notes.append("The tape has simulated steps: a model made up a tool's result or a user's turn.")
        self.notes += dict.fromkeys(map(_describe_made_up_call, made_up))
        self.notes += self._find_caveats(replay)

    def _find_caveats(self, replay: Recording) -> list[str]:
        """Say what else is not real on the tape, or might fail the test once the agent has the change."""
        caveats = []
        if any(exchange.mocked for exchange, _ in replay.calls()):
            caveats.append("A mock or a simulator made up some responses, which the tape gives in the tools' place.")

        first_turns = [step for step in self._run.steps if step.kind == "model" and step.task and not step.parent]
        if is_from_engine(replay) and len(first_turns) > 1:
            caveats.append(
                "The run has separate conversations, and each was replayed on its recorded input. If your agent passes "
                f"one's answer to the next, {_RECORD_AGAIN}."
            )
        said = jsontext.dumps([(step.text, step.tool_calls) for step in self._run.steps]).decode()
        for old, _ in self._change.replacements:
            if old in said:
                caveats.append(
                    f"The model itself wrote “{shorten(old, 80)}”, and --replace changed that in the history too. "
                    f"If your agent does not, {_RECORD_AGAIN}."
                )
        return caveats

    def save(self, suite_path: Path) -> Path:
        """Add the case to a suite, which may not exist yet, and return the path of its tape."""
        check_writable(suite_path)
        suite = SuiteEditor(suite_path)
        tape = suite_path.parent / "tapes" / f"{tape_name(self._tape.run)}.jsonl"
        if suite.uses_tape(tape):
            raise PlayheadError(f"{suite_path} already has this test. Run it with: playhead test {suite_path}")
        tape.parent.mkdir(exist_ok=True)
        write_tape(self._tape, step_numbers(self._tape), tape)
        extras = self._extras(self._find_free_evaluators())
        suite.add_case(self._run, tape, self.command, is_explicit=bool(self._change.command), extras=extras)
        suite.save()
        self.notes += self._find_needs(bool(self.command) or suite.has_command, suite.allowed_tools)
        return tape

    def build_zip(self) -> tuple[str, bytes]:
        """Return the name and the content of a zip with the tape and a suite for it."""
        return build_test_zip(self._tape, self.command, self._config.redact, self._context.environment, self._extras())

    def describe_download(self) -> list[str]:
        """Return the notes on the zip, what the user must supply, and the command that runs it."""
        how_to_run = f"Run it where you start your agent: `{format_test_command(self._tape.run)}`"
        return [*self.notes, *self._find_needs(bool(self.command)), how_to_run]

    def _find_needs(self, has_command: bool, allowed: Sequence[str] = ()) -> list[str]:
        allowed = [*allowed, *self._change.allow_tools]
        return find_needs(self._tape, self._config, has_command, allowed, self._change.sandbox).describe()

    def _find_free_evaluators(self) -> list[str]:
        """Return the evaluators that the case can name, so that a tape which is recorded again must pass them too.

        A judge would cost money in every test, and `playhead test` would not find the settings of `--config`.
        """
        if self._context.config_file:
            return []
        return [name for name in self._evaluators if not self._config.evaluators[name].judge]

    def _extras(self, evaluators: Sequence[str] = ()) -> CaseExtras:
        change = self._change
        lists = {
            "ignore": change.ignore,
            "ignore_paths": change.ignore_paths,
            "via": change.via,
            "allow_tools": change.allow_tools,
            "evaluators": evaluators,
        }
        keys: dict[str, bool | list[str]] = {name: list(values) for name, values in lists.items() if values}
        if change.sandbox:
            keys["sandbox"] = True
        return CaseExtras(self.notes, keys)


def _describe_made_up_call(call: MadeUpCall) -> str:
    # The call is from before the tape was cleaned, so its arguments and its result stay out of the suite.
    text = f"A mock or a simulator made up a result of {shorten(call.tool.name, 100)}"
    if call.is_on_tape:
        return f"{text}, which the tape gives in the tool's place."
    return f"{text}. That tool has no hook, so it runs in the test. If its result differs, {_RECORD_AGAIN}."


class _ChangedRequests:
    """Rewrites the model requests of a replay to what the agent will send once it has a change."""

    def __init__(self, change: ReplayOptions, failed: Recording, failed_run: Run, config: Config) -> None:
        self._change = change
        self._config = config
        self._rewriter = Rewriter(change, HistoryCache())
        self._target = resolve_target(change.model, config)
        self._recorded_settings = self._read_settings(read_turns(failed, failed_run.steps, change))

    def _read_settings(self, turns: Sequence[RecordedTurn]) -> list[Json]:
        """Return each different request that the engine could have built on, edited and without its history."""
        different = {}
        for turn, body in read_bodies(turns):
            if is_selected(self._change, turn):
                body = self._rewriter.apply_text_edits(turn.api, body)
            body = turn.translation.with_history(body, [])
            different[jsontext.canonical(body)] = body
        return list(different.values())

    def apply(self, replay: Recording) -> Recording:
        """Return a copy of the replay in which each request has the change."""
        steps = steps_by_id(read_ended_run(replay, self._config).steps)
        was_engine = is_from_engine(replay)
        changed = Recording(replay.run)
        changed.events = list(replay.events)
        for exchange in replay.exchanges():
            step = steps.get(exchange.id)
            if step and self._gets_change(step) and not exchange.request.encoded:
                was_sent_by_engine = was_engine and not exchange.replayed
                exchange = replace(exchange, request=self._rewrite(exchange.request, step, was_sent_by_engine))
            changed.add(exchange)
        return changed

    def _gets_change(self, step: Step) -> bool:
        return is_conversational(step.api) and self._change.selects(step.requested_model, step.model, step.module)

    def _rewrite(self, request: Request, step: Step, was_sent_by_engine: bool) -> Request:
        assert step.api
        body = _parse(request.body)
        if was_sent_by_engine:
            body = self._with_recorded_settings(body, step)
        else:
            body = self._rewriter.apply_text_edits(step.api, body)
        if self._change.parameters:
            request, body = self._rewriter.apply_parameters(step.api, request, body)
        request = replace(request, body=jsontext.dumps(body))
        if self._target is None:
            return request
        provider = get_provider(step.api)
        model = self._target.model
        path = provider.retarget_path(request.path, model, self._config.upstreams[self._target.upstream].url)
        return replace(request, path=path, body=retarget_body(request.body, model, None, provider.has_model_in_body))

    def _with_recorded_settings(self, body: Json, step: Step) -> Json:
        """Undo what the engine did to a live request besides the edits, such as a budget's limit on the output."""
        assert step.api
        translation = get_translation(step.api)

        def count_differences(settings: Json) -> int:
            return sum(settings.get(name) != body.get(name) for name in {*settings, *body})

        closest = min(self._recorded_settings, key=count_differences)
        return translation.with_history(closest, translation.get_history(body))


def _parse(body: bytes) -> Json:
    return as_dict(jsontext.loads_or_none(body))
