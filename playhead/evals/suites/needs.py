"""Finds what a user must supply before a new test can pass, without running anything."""

from collections.abc import Collection, Sequence

from msgspec import Struct

from playhead.analysis.formatting import format_list
from playhead.evals.suites.file import NEEDS_COMMAND
from playhead.formats.recording import Recording
from playhead.replay.advice import spell_option
from playhead.replay.bindings import find_service_urls
from playhead.replay.matching.calls import RecordedCalls
from playhead.replay.recordings import with_recorded_rules
from playhead.replay.unrecorded_tools import UnrecordedTools
from playhead.schemas.events import Started
from playhead.schemas.settings import Config, Rules


class CaseNeeds(Struct, frozen=True):
    """What a new case lacks, because its tape cannot supply it or only the user can decide it."""

    lacks_command: bool
    """Whether the agent's command is unknown."""
    tools: list[str]
    """The tools with side effects that would really run. The case does not start until `allow_tools` names them."""
    services: list[str]
    """The HTTP services on the tape for which it is not known which variable leads the agent to them."""
    warnings: list[str]
    """What really happens in each test, such as tools that run again."""
    sandbox_tools: list[str] = []
    """Those of `tools` that `sandbox = true` lets run without changing the real folder."""

    def describe(self) -> list[str]:
        """Say in a sentence or two each what to supply."""
        sentences = [NEEDS_COMMAND] if self.lacks_command else []
        if self.tools:
            sentences.append(
                f"The tape cannot answer for {format_list(self.tools)}, which would really run, with side effects. "
                f"If that is safe, add {spell_option('suite', 'allow_tools', self.tools)}. "
                "Otherwise record the run again with the hook playhead.tool or `playhead mcp` on each."
            )
        if self.sandbox_tools:
            names = format_list(self.sandbox_tools)
            sentences.append(f"To run {names} without changing your folder, add sandbox = true to the case instead.")
        return sentences + self.describe_services()

    def describe_services(self) -> list[str]:
        return [
            f"The agent calls the service {name}. Run the test with the variable that holds its URL set, "
            f"or add {spell_option('suite', 'via', [f'VAR={name}'])}."
            for name in self.services
        ]


def find_needs(
    recording: Recording, config: Config, has_command: bool, allowed: Collection[str] = (), has_sandbox: bool = False
) -> CaseNeeds:
    """Find what a case for this recording lacks. `allowed` are the tools that the case already allows."""
    tape = RecordedCalls(recording, ())
    rules = with_recorded_rules(config, recording).rules or Rules()
    services: Sequence[str] = ()
    if not Started.find_latest(recording.events):  # only `playhead run` records the variables
        services = list(find_service_urls(tape.all))
    tools = UnrecordedTools(tape, (), caller="suite")
    shell_and_edit_tools = tools.find_shell_and_edit_tools(rules)
    if has_sandbox:
        allowed = [*allowed, *shell_and_edit_tools]
    forbidden = tools.find_forbidden(rules, allowed)
    sandbox_tools = [name for name in shell_and_edit_tools if name in forbidden]
    return CaseNeeds(not has_command, forbidden, list(services), tools.warnings(), sandbox_tools)
