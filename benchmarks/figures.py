"""A measured figure, and how it is printed."""

from dataclasses import dataclass


@dataclass
class Figure:
    """One row of the benchmarks' table."""

    work: str
    measured: str
    target: str = ""
    meets_target: bool = True

    def __str__(self) -> str:
        target = self.target if self.meets_target else f"{self.target}, **missed**"
        return f"| {self.work} | {self.measured} | {target} |"


def at_least(work: str, value: float, limit: float, unit: str, digits: int = 2, detail: str = "") -> Figure:
    """Build a figure whose target is a lower limit."""
    return Figure(work, _format_value(value, unit, digits, detail), f"at least {limit:g}{unit}", value >= limit)


def at_most(work: str, value: float, limit: float, unit: str, digits: int = 2, detail: str = "") -> Figure:
    """Build a figure whose target is an upper limit."""
    return Figure(work, _format_value(value, unit, digits, detail), f"at most {limit:g}{unit}", value <= limit)


def _format_value(value: float, unit: str, digits: int, detail: str) -> str:
    measured = f"{value:.{digits}f}{unit}"
    if detail:
        measured += f" ({detail})"
    return measured
