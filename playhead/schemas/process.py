"""The two events that frame a command under `run` or `replay`."""

from typing import ClassVar

from msgspec import field

from playhead.schemas.events import EventData

TRIAL_VARIABLES = ("PLAYHEAD_TASK", "PLAYHEAD_SEED", "PLAYHEAD_VARIANT", "PLAYHEAD_TRIAL")


class Started(EventData, frozen=True):
    KIND: ClassVar[str] = "start"

    command: list[str]  # empty for a replay with no agent
    tags: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)  # the upstream's name for each --via variable
    keys: list[str] = field(default_factory=list)  # the names of the key variables that were set
    dotenv_keys: list[str] = field(default_factory=list)  # and of those in a .env file, which it may not have loaded
    replay_of: str | None = None
    trial: dict[str, str] = field(default_factory=dict)  # those of TRIAL_VARIABLES, which a replay sets again
    inherited_tags: dict[str, str] = field(default_factory=dict)  # of the run that it replays; they only choose routes

    @property
    def route_tags(self) -> dict[str, str]:
        return self.inherited_tags | self.tags


class Exited(EventData, frozen=True):
    KIND: ClassVar[str] = "exit"

    code: int | None  # 128 + N after signal N; None when Playhead itself was killed first
    stderr: str = ""
