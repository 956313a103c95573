"""Rows as aligned columns."""

import shutil
from collections.abc import Sequence
from datetime import datetime

from rich.cells import cell_len, set_cell_size

from playhead.cli.terminal import harmless

_NARROWEST_LAST = 30


def table(rows: Sequence[Sequence[str]]) -> str:
    """The last column gets the room that is left."""
    lines = [[harmless(" ".join(cell.split())) for cell in row] for row in rows]
    widths = [max(cell_len(line[column]) for line in lines) for column in range(len(lines[0]) - 1)]
    room = max(_NARROWEST_LAST, shutil.get_terminal_size((140, 0)).columns - sum(widths) - 2 * len(widths))
    return "\n".join(
        "  ".join([*map(set_cell_size, cells, widths), _fitted(last, room)]).rstrip() for *cells, last in lines
    )


def _fitted(text: str, room: int) -> str:
    return text if cell_len(text) <= room else set_cell_size(text, room - 1) + "…"


def local_time(moment: datetime) -> str:
    return moment.astimezone().strftime("%m-%d %H:%M")
