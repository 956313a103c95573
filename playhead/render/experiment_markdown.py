"""An experiment's report as Markdown, for a pull request.

Names, tasks and errors are untrusted, so they are escaped. They cannot add markup, links or mentions.
"""

import html
import re
from collections.abc import Iterable, Mapping, Sequence

from playhead.analysis.formatting import shorten
from playhead.evals.experiments.report import ChangedTask, ExperimentReport, VariantMetrics
from playhead.render import experiment_text

# For all the lists of tasks together. A comment on GitHub may have 65,536 characters.
_MAX_LIST_CHARACTERS = 40_000

_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$!]|^[#+=-]")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_AUTOLINK = re.compile(r"@|#(?=\d)|:(?=//)|\bwww(?=\.)")
_WORD_JOINER = "\u2060"


def format_markdown(report: ExperimentReport) -> str:
    """Return the whole report, with its details in sections that start folded."""
    blocks = [
        f"## Experiment: {_escape(report.name)}",
        _escape(report.description),
        f"{', '.join(experiment_text.summary_facts(report))}. {_escape(experiment_text.table_legend(report))}",
        _metrics_table(report, report.variants),
        _advice_list(report),
    ]
    if report.warnings:
        warnings = [f"> - {_escape(warning.message)}" for warning in report.warnings]
        blocks.append("\n".join(["> [!WARNING]", *warnings]))

    for tier, metrics in experiment_text.tier_rows(report).items():
        blocks.append(_folded(f"Tier {tier}", _metrics_table(report, metrics)))
    if modules := experiment_text.module_rows(report):
        headings = ["Module", *map(_escape, report.variants)]
        rows = [[_escape(module), *calls] for module, calls in modules]
        blocks.append(_folded("Model calls per trial, by module", _table(headings, rows)))

    room_per_list = _MAX_LIST_CHARACTERS // len(report.variants) // 2
    for name, variant in report.variants.items():
        lines = _task_list("helped", variant.helped, room_per_list) + _task_list("hurt", variant.hurt, room_per_list)
        if lines:
            blocks.append(_folded(experiment_text.format_changed_counts(name, variant), "\n".join(lines)))

    blocks.append(
        f"[The experiment's page]({report.url}) · {_escape(', '.join(experiment_text.version_facts(report)))}"
    )
    return "\n\n".join(filter(None, blocks)) + "\n"


def _advice_list(report: ExperimentReport) -> str:
    lines = []
    for name, variant in report.variants.items():
        if name != report.baseline:
            label = experiment_text.verdict_label(name, report.baseline, variant.verdict)
            lines.append(f"- **{_escape(label)}:** {_escape(variant.explanation)}")
    return "\n".join(lines)


def _metrics_table(report: ExperimentReport, metrics_by_variant: Mapping[str, VariantMetrics]) -> str:
    rows = []
    for name, metrics in metrics_by_variant.items():
        label = experiment_text.verdict_label(name, report.baseline, metrics.verdict)
        rows.append([_escape(name), *map(_format_cell, experiment_text.metric_cells(metrics)), _escape(label)])
    return _table(["Variant", *experiment_text.column_headings(report), "Advice"], rows)


def _format_cell(cell: experiment_text.Cell) -> str:
    value = _escape(cell.value)
    if cell.direction:
        return f"{value}<br>**{cell.change_with_span}**"
    if cell.change:
        return f"{value}<br>{cell.change_with_span}"
    return value


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---"] * len(headings)
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, rule, *rows))


def _task_list(verb: str, tasks: Sequence[ChangedTask], max_characters: int) -> list[str]:
    lines: list[str] = []
    length = 0
    for task in tasks:
        line = f"- {verb} [{_escape(shorten(task.task, 40))}]({task.url}): {_escape(shorten(task.title, 80))}"
        length += len(line)
        if length > max_characters:
            return [*lines, f"- {verb} {len(tasks) - len(lines):,} more, which the experiment's page lists"]
        lines.append(line)
    return lines


def _folded(title: str, body: str) -> str:
    summary = _break_autolinks(html.escape(_one_line(title)))
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def _escape(text: str) -> str:
    return _break_autolinks(_MARKUP.sub(r"\\\g<0>", _one_line(text)))


def _one_line(text: str) -> str:
    return _CONTROL_CHARACTER.sub("\ufffd", " ".join(text.split()))


def _break_autolinks(text: str) -> str:
    """Insert an invisible character where GitHub would mention a person, or link to an issue or an address."""
    return _AUTOLINK.sub(rf"\g<0>{_WORD_JOINER}", text)
