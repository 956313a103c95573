"""What a replay cannot keep from really running, worked out before it starts."""

from collections.abc import Collection
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from playhead.analysis.linking.likeness import name_fit, words_of
from playhead.analysis.wording import clipped, listed
from playhead.replay.takes import Take, Takes
from playhead.schemas.config import Rules
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import header
from playhead.schemas.runs import Step
from playhead.wire import mcp

_READS = ("GET", "HEAD")


@dataclass
class Exposure:
    running: dict[str, None] = field(default_factory=dict)  # the tools that the tape cannot answer for
    half_taped: dict[str, bool] = field(default_factory=dict)  # plain HTTP: whether a write of theirs is on the tape
    unled: Collection[str] = ()  # the upstreams to which no variable leads
    redirects: dict[str, None] = field(default_factory=dict)

    def warnings(self) -> list[str]:
        half = [name for name in self.half_taped if name not in self.running]
        said = (
            (self.running, "the tape cannot answer for these tools, so they really run again: %s"),
            (half, "these tools' own code runs again, and their recorded HTTP calls are answered from the tape: %s"),
            (self.unled, "no variable leads to %s, so the command may reach the real service. Add --via VAR=NAME."),
            (self.redirects, "the tape redirects to %s, and a client that follows that leaves the replay"),
        )
        return [text % ", ".join(clipped(name, 100) for name in names) for names, text in said if names]

    def check(self, rules: Rules, allowed: Collection[str]) -> None:
        exposed = [*self.running, *(name for name, writes in self.half_taped.items() if not writes)]
        if acting := [name for name in dict.fromkeys(exposed) if _acts(name, rules, allowed)]:
            flags = " ".join(f"--allow-tool {clipped(name, 100)}" for name in acting)
            raise PlayheadError(
                f"the replay was not started: {listed(acting)} would really run again, and side_effects is set for "
                f"that. Record the run again with @playhead.tool or `playhead mcp` on it, or add {flags}."
            )


def _acts(name: str, rules: Rules, allowed: Collection[str]) -> bool:
    """A setting also holds under a framework's prefix, unless the whole name has one of its own."""
    if name in allowed or rules.tool(name).side_effects is False:
        return False
    marked = (key for key, settings in rules.tools.items() if settings.side_effects and key not in allowed)
    return any(key == name or name_fit(words_of(name), words_of(key)) > 1 for key in marked)


def exposure_of(takes: Takes, unled: Collection[str]) -> Exposure:
    exposure = Exposure(unled=unled)
    redirected = {take: place for take in takes.all if (place := _redirect(take))}
    exposure.redirects = dict.fromkeys(redirected.values())
    answered = _answered_names(takes, unled)
    for step in takes.steps:
        if not step.tool or ((asker := takes.by_id.get(step.parent or "")) and asker.inside):
            continue
        name, carriers = step.tool.name, [takes.by_id[id] for id in step.tool.exchanges]
        if any(take.inside for take in carriers):
            continue
        if any(take in redirected or take.exchange.upstream in unled for take in carriers):
            exposure.running[name] = None
        elif step.tool.seen == "http":
            exposure.half_taped[name] = exposure.half_taped.get(name, True) and step.method not in _READS
        elif not carriers and not (_never_ran(step) and any(name_fit(words_of(name), one) > 1 for one in answered)):
            exposure.running[name] = None
    return exposure


def _never_ran(step: Step) -> bool:
    """A framework turns bad arguments down before they reach the tool."""
    return step.error is not None or (step.tool is not None and step.tool.state != "returned")


def _answered_names(takes: Takes, unled: Collection[str]) -> set[str]:
    """The words of the tools that a hook or a recorded server stands before."""
    names = {step.tool.name for step in takes.steps if step.tool and step.tool.seen in ("mcp", "hook")}
    for take in takes.all:
        response = take.exchange.response
        if response and take.rpc and take.rpc.method == mcp.LIST and take.exchange.upstream not in unled:
            names.update(tool.name for tool in mcp.tools_in(response.body))
    return set(map(words_of, names))


def _redirect(take: Take) -> str | None:
    response = take.exchange.response
    try:
        return (
            urlsplit(header(response.headers, "location") or "").netloc
            if response and response.status // 100 == 3
            else None
        )
    except ValueError:
        return None
