"""Formats what `playhead versions` prints. The dashboard describes a version's measures with the same words."""

from collections.abc import Iterable, Iterator

from playhead.analysis import formatting
from playhead.analysis.version_measures import AMOUNTS
from playhead.render.terminal import format_local_time, format_table
from playhead.schemas.versions import MeasuredValue, MeasureName, Version, VersionDetail, VersionMeasure, VersionVerdict

MEASURE_LABELS: dict[MeasureName, str] = {
    "failure_rate": "failure rate",
    "pass_rate": "pass rate",
    "tool_error_rate": "tool errors",
    "malformed_rate": "malformed tool calls",
    "cost_usd": "cost per run",
    "latency_ms": "latency per call",
}
VERSION_VERDICT_LABELS: dict[VersionVerdict, str] = {
    "worse": "worse",
    "maybe_worse": "may be worse",
    "better": "better",
    "unclear": "no clear change",
    "unknown": formatting.UNKNOWN,
}
_COUNTED_NOUNS: dict[MeasureName, str] = {
    "failure_rate": "run",
    "pass_rate": "scored run",
    "tool_error_rate": "tool result",
    "malformed_rate": "tool call",
    "cost_usd": "run",
    "latency_ms": "call",
}
_MAX_MODULES_LENGTH = 40


# Measures


def format_measure_value(name: MeasureName, value: float | None) -> str:
    """Format a rate, a cost or a latency, depending on the measure."""
    if value is None:
        return formatting.UNKNOWN
    if name == "cost_usd":
        return formatting.format_cost(value)
    if name == "latency_ms":
        return formatting.format_duration(value)
    return formatting.format_percent(value).replace(".0%", "%")


def format_measure_interval(name: MeasureName, measured: MeasuredValue) -> str:
    """Format a value's interval, as in "12% to 48%"."""
    if not measured.interval:
        return ""
    low, high = measured.interval
    return f"{format_measure_value(name, low)} to {format_measure_value(name, high)}"


def format_measure_count(name: MeasureName, measured: MeasuredValue) -> str:
    """Say what was measured, as in "21 tool calls"."""
    return formatting.format_count(measured.count, _COUNTED_NOUNS[name])


def format_measure_change(measure: VersionMeasure) -> str:
    """Format how much a measure changed, with its interval, as in "+30 points (+4 to +61)"."""
    if not (measure.difference and measure.before):
        return ""
    assert measure.before.value is not None
    assert measure.after.value is not None
    changes = (measure.after.value - measure.before.value, *measure.difference)
    change, low, high = (_format_signed(measure.name, amount) for amount in changes)
    unit = "" if measure.name in AMOUNTS else " points"
    return f"{change}{unit} ({low} to {high})"


def _format_signed(name: MeasureName, amount: float) -> str:
    sign = "-" if amount < 0 else "+"
    if name in AMOUNTS:
        return sign + format_measure_value(name, abs(amount))
    return sign + f"{100 * abs(amount):.1f}".removesuffix(".0")


def format_version_reasons(version: Version) -> str:
    """Name the measures behind a version's verdict, as in "failure rate 5% → 40%". Empty if nothing changed clearly."""
    if version.verdict in ("unclear", "unknown"):
        return ""
    reasons = []
    for measure in version.measures:
        if measure.verdict == version.verdict and measure.before:
            before = format_measure_value(measure.name, measure.before.value)
            after = format_measure_value(measure.name, measure.after.value)
            reasons.append(f"{MEASURE_LABELS[measure.name]} {before} → {after}")
    return ", ".join(reasons)


def format_version_conclusion(version: Version) -> str:
    """Say in a sentence or two how a version did against the previous one."""
    if not version.deployed:
        return "No real run has used this prompt. It was only tried in a replay or an experiment, or used by a judge."
    if not version.previous:
        return "No earlier version is similar to it."
    reasons = format_version_reasons(version)
    match version.verdict:
        case "worse":
            return f"It did worse than the previous version: {reasons}."
        case "maybe_worse":
            return f"It may be worse than the previous version: {reasons}. There are too few runs to rule out chance."
        case "better":
            return f"It did better than the previous version: {reasons}."
        case "unclear":
            return "Its runs show no clear change from the previous version. The intervals show what is still possible."
    return "It cannot be compared with the previous version, because one of the two has no runs here."


# The terminal


def format_version_table(versions: Iterable[Version]) -> str:
    """Return a table of prompt versions. The last column has what changed, or the start of a new prompt."""
    headings = ["VERSION", "FIRST SEEN", "RUNS", "RUNS PASSED", "MODULE", "PREVIOUS", "RESULT", "CHANGE OR PROMPT"]
    return format_table([headings, *map(_version_cells, versions)])


def _version_cells(version: Version) -> list[str]:
    previous = version.previous or ""
    if previous and version.guess:
        previous += " (guess)"
    return [
        version.id,
        format_local_time(version.first_seen),
        f"{version.runs:,}",
        formatting.format_share(version.pass_rate.passed, version.pass_rate.scored),
        ", ".join(version.modules)[:_MAX_MODULES_LENGTH],
        previous,
        VERSION_VERDICT_LABELS[version.verdict] if version.previous else "",
        "; ".join(version.changes) or version.title,
    ]


def format_version(version: VersionDetail) -> str:
    """Describe one version: its measures, and its diff from the previous version or else its whole text."""
    paragraphs = [f"{_format_use(version)}\n{format_version_conclusion(version)}"]
    if version.measures:
        paragraphs.append(format_table(list(_measure_rows(version))))

    if version.previous:
        previous = version.previous
        if version.guess:
            previous += ", the latest similar version"
        paragraphs += [f"Compared with {previous}: {'; '.join(version.changes)}", version.diff]
    else:
        tools = "\n".join(f"tool {tool.name}: {tool.description}" for tool in version.tools)
        paragraphs += [version.system, tools]
    return "\n\n".join(filter(None, paragraphs))


def _format_use(version: Version) -> str:
    title = f"Version {version.id}"
    if version.modules:
        title += f" of {', '.join(version.modules)}"
    first_use = f"at {format_local_time(version.first_seen)} in step {version.first_step}"
    if not version.deployed:
        return f"{title} was first tried {first_use}."
    calls = formatting.format_count(version.calls, "call")
    return f"{title} was used in {calls} of {formatting.format_count(version.runs, 'run')}, first {first_use}."


def _measure_rows(version: Version) -> Iterator[list[str]]:
    if not version.previous:
        yield ["MEASURE", "VALUE", "95% INTERVAL"]
        for measure in version.measures:
            value = _format_measured(measure.name, measure.after)
            yield [MEASURE_LABELS[measure.name], value, format_measure_interval(measure.name, measure.after)]
        return

    yield ["MEASURE", "BEFORE", "AFTER", "RESULT", "CHANGE (95% INTERVAL)"]
    for measure in version.measures:
        assert measure.before
        values = [_format_measured(measure.name, measured) for measured in (measure.before, measure.after)]
        yield [
            MEASURE_LABELS[measure.name],
            *values,
            VERSION_VERDICT_LABELS[measure.verdict],
            format_measure_change(measure),
        ]


def _format_measured(name: MeasureName, measured: MeasuredValue) -> str:
    value = format_measure_value(name, measured.value)
    if not measured.count:
        return value
    if name not in AMOUNTS:
        return f"{value} ({measured.total:,.0f}/{measured.count:,})"
    if measured.unknown:
        return f"{value} ({format_measure_count(name, measured)}, {measured.unknown:,} unknown)"
    return f"{value} ({format_measure_count(name, measured)})"
