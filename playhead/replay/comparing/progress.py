"""What an unfinished comparison has done and spent, so that the same command goes on where it was interrupted."""

from pathlib import Path

from msgspec import Struct

from playhead.replay.comparing.report import ComparisonTrial
from playhead.replay.progress_file import append_line, lines_in
from playhead.schemas.exchange import new_id


class _CompareProgressLine(Struct, omit_defaults=True):
    id: str = ""
    spent: float = 0.0
    unknown: int = 0
    run: str = ""
    is_control: bool = False
    trial: ComparisonTrial | None = None


class CompareProgress:
    def __init__(self, path: Path, is_fresh: bool) -> None:
        self._path = path
        lines = [] if is_fresh else list(lines_in(path, _CompareProgressLine))
        self.id = next((line.id for line in lines if line.id), None) or new_id()
        self.spent = sum(line.spent for line in lines)
        self.unknown = sum(line.unknown for line in lines)  # calls
        self.done = {(line.run, line.is_control): line.trial for line in lines if line.trial}

    def begin(self) -> None:
        if not (self.done or self.spent or self.unknown):
            self.remove()
        append_line(self._path, _CompareProgressLine(id=self.id))

    def note_spending(self, amount: float, unknown: int) -> None:
        self.spent, self.unknown = self.spent + amount, self.unknown + unknown
        append_line(self._path, _CompareProgressLine(spent=amount, unknown=unknown))

    def note_trial(self, run: str, is_control: bool, trial: ComparisonTrial) -> None:
        append_line(self._path, _CompareProgressLine(run=run, is_control=is_control, trial=trial))

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
