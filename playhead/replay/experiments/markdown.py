"""An experiment's report as Markdown, for a pull request. Users' text stays text."""

import html
import re
from collections.abc import Iterable, Iterator, Sequence

from playhead.analysis.wording import clipped, counted
from playhead.replay.experiments import tables
from playhead.replay.experiments.report import ExperimentReport, VariantMetrics, VariantReport

_LONGEST_LISTS = 40_000  # characters in all; GitHub takes a comment of 65,536


def markdown_of(report: ExperimentReport) -> str:
    variants = report.variants
    parts = [f"## Experiment: {_text(report.name)}", _text(report.description)]
    parts.append(f"{', '.join(tables.facts_of(report))}. {_text(tables.reading_of(report))}")
    parts.append(_figures(report, variants.items()))
    parts.append("\n".join(_advice(report)))
    if report.warnings:
        parts.append("\n".join(["> [!WARNING]", *(f"> - {_text(one.message)}" for one in report.warnings)]))
    for tier in variants[report.baseline].tiers:
        parts.append(
            _folded(f"Tier {tier}", _figures(report, ((name, one.tiers[tier]) for name, one in variants.items())))
        )
    if modules := tables.modules_of(report):
        rows = ([_text(name), *calls] for name, calls in modules)
        parts.append(_folded("Calls in a trial, by module", _table(["Module", *map(_text, variants)], rows)))
    for name, one in variants.items():
        if one.helped or one.hurt:
            title = f"{name} helped {counted(len(one.helped), 'task')} and hurt {len(one.hurt):,}"
            parts.append(_folded(title, "\n".join(_flips(one, _LONGEST_LISTS // len(variants) // 2))))
    parts.append(f"[The experiment's page]({report.url}) · {_text(', '.join(tables.versions_of(report)))}")
    return "\n\n".join(filter(None, parts)) + "\n"


def _advice(report: ExperimentReport) -> Iterator[str]:
    for name, one in report.variants.items():
        if name != report.baseline:
            label, reason = tables.label_of(name, report.baseline, one.verdict), one.advice.partition(": ")[2]
            yield f"- **{_text(label)}:** {_text(reason)}"


def _figures(report: ExperimentReport, rows: Iterable[tuple[str, VariantMetrics]]) -> str:
    def shown(cell: tables.Cell) -> str:
        against = f"**{cell.against}**" if cell.direction else cell.against
        return _text(cell.value) + f"<br>{against}" * bool(against)

    lines = (
        [_text(name), *map(shown, tables.cells_of(one)), _text(tables.label_of(name, report.baseline, one.verdict))]
        for name, one in rows
    )
    return _table(["Variant", *tables.heads_of(report), "Advice"], lines)


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows))


def _flips(variant: VariantReport, room: int) -> Iterator[str]:
    for word, flips in (("helped", variant.helped), ("hurt", variant.hurt)):
        used = 0
        for place, flip in enumerate(flips):
            line = f"- {word} [{_text(clipped(flip.task, 40))}]({flip.url}): {_text(clipped(flip.title, 80))}"
            if (used := used + len(line)) > room:
                yield f"- {word} {len(flips) - place:,} more, which the page lists"
                break
            yield line


def _folded(title: str, body: str) -> str:
    return f"<details><summary>{_unlinked(html.escape(_one_line(title)))}</summary>\n\n{body}\n\n</details>"


def _text(text: str) -> str:
    line = re.sub(r"[\\`*_\[\]<>|&~$!]|^[#+=-]", r"\\\g<0>", _one_line(text))
    return _unlinked(line)


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", "\ufffd", " ".join(text.split()))


def _unlinked(text: str) -> str:
    """A word joiner keeps GitHub from calling a person, an issue or an address."""
    return re.sub(r"@|#(?=\d)|:(?=//)|\bwww(?=\.)", "\\g<0>\u2060", text)
