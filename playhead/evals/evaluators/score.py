"""`playhead.RunScore`, which a Python evaluator returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RunScore:
    """What a Python evaluator thinks of a run. It needs `ok`, `value` or both."""

    ok: bool | None = None
    """Whether the run passed. If it is `None`, the evaluator's `pass_mark` decides, if it has one."""
    note: str = ""
    """The reason for the score."""
    value: float | None = None
    """A number, such as a rating."""
    step: int | None = None
    """The number of the step that the score points to, which is that step's `n`."""
    unsure: bool = False
    """Whether a person should review the run."""
