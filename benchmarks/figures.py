"""A row of the table."""

from typing import NamedTuple


class Figure(NamedTuple):
    work: str
    measured: str
    target: str = ""
    holds: bool = True

    def __str__(self) -> str:
        return f"| {self.work} | {self.measured} | {self.target}{', **missed**' * (not self.holds)} |"


def at_most(work: str, value: float, most: float, unit: str, digits: int = 2, beside: str = "") -> Figure:
    measured = f"{value:.{digits}f}{unit}" + f" ({beside})" * bool(beside)
    return Figure(work, measured, f"at most {most:g}{unit}", value <= most)
