"""What the routes work with."""

from collections.abc import Mapping
from dataclasses import dataclass

from playhead.recorder.service import RecorderService
from playhead.replay.from_here.running import Running


@dataclass(frozen=True)
class Services:
    recorder: RecorderService
    replays: Running
    base_urls: Mapping[str, str]  # the proxy's, by upstream; it follows a reload
    environment: Mapping[str, str]  # where a replay's keys come from
    is_demo: bool
