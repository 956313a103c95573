"""What the routes work with."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from fastapi import Request

from playhead.dashboard.launch import ProxyStatus
from playhead.journal.folder import Drops
from playhead.proxy.access import Access
from playhead.recorder.service import RecorderService
from playhead.replay.fork import ForkJobs
from playhead.schemas.exchange import now


@dataclass
class LatestStatus:
    """The latest that the proxy has told."""

    is_everywhere: bool
    base_urls: Mapping[str, str] = field(default_factory=dict)  # by upstream
    pulse: ProxyStatus = field(default_factory=ProxyStatus)

    def base_urls_for(self, request: Request) -> Mapping[str, str]:
        """A proxy that listens on all addresses is where the dashboard was found."""
        if not (self.is_everywhere and (name := request.url.hostname)):
            return self.base_urls
        host = f"[{name}]" if ":" in name else name
        urls = ((upstream, urlsplit(url)) for upstream, url in self.base_urls.items())
        return {upstream: f"http://{host}:{url.port}{url.path}" for upstream, url in urls}


@dataclass(frozen=True)
class Services:
    recorder: RecorderService
    replays: ForkJobs
    proxy: LatestStatus
    access: Access
    environment: Mapping[str, str]  # where a replay's keys come from
    is_demo: bool

    def drops(self) -> Drops:
        filed, unfiled = self.recorder.folder.drops(), self.proxy.pulse.unfiled_drops
        return Drops(filed.count + unfiled, now(), "the disk is full") if unfiled else filed
