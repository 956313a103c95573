"""The long-lived objects that the dashboard's routes work with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from fastapi import Request

from playhead.dashboard.alerts.monitor import AlertMonitor
from playhead.dashboard.jobs import JobRunner, VisibleJobs
from playhead.dashboard.launch import ProxyStatus
from playhead.dashboard.permissions import find_caller
from playhead.formats.recording import Recording
from playhead.journal.folder import Drops
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.proxy.access import Access
from playhead.recorder.service import RecorderService
from playhead.replay.fork import UpstreamOption, list_upstream_options
from playhead.replay.options import ReplayContext
from playhead.schemas.callers import Caller
from playhead.schemas.exchange import now
from playhead.schemas.settings import Config
from playhead.schemas.spending import CHARGE_TO_VARIABLE
from playhead.store.confinement import confine
from playhead.store.database import Database
from playhead.store.runs import get_served_models, list_projects


@dataclass
class LatestStatus:
    """What the proxy, which runs in another process, last reported about itself."""

    listens_on_all_addresses: bool
    base_urls: Mapping[str, str] = field(default_factory=dict)
    """The proxy's URL for each upstream."""
    status: ProxyStatus = field(default_factory=ProxyStatus)

    def base_urls_for(self, request: Request) -> Mapping[str, str]:
        """Return the base URLs as the sender of a request can reach them.

        A proxy that listens on all addresses is reachable under the same host name as the dashboard.
        """
        host = request.url.hostname
        if not (self.listens_on_all_addresses and host):
            return self.base_urls
        if ":" in host:
            host = f"[{host}]"
        return {upstream: _replace_host(url, host) for upstream, url in self.base_urls.items()}


def _replace_host(url: str, host: str) -> str:
    parts = urlsplit(url)
    return f"http://{host}:{parts.port}{parts.path}"


@dataclass(frozen=True, kw_only=True)
class _ServerContext(ReplayContext):
    """A context with the settings that the server runs on, which its own options may have changed from the files'."""

    settings: Config

    def config(self, urls: Mapping[str, str] | None = None) -> Config:
        return self.settings


@dataclass(frozen=True)
class Services:
    """Everything that a route can use. It is built once, and each request gets a copy that names its caller."""

    recorder: RecorderService
    job_runner: JobRunner
    """The jobs of all projects. A route uses `jobs`."""
    proxy: LatestStatus
    access: Access
    environment: Mapping[str, str]
    """Where replays get their API keys."""
    is_demo: bool
    alerts: AlertMonitor = field(default_factory=AlertMonitor)
    known_caller: Caller | None = None
    """Who sent the request. None on the few paths that need no login, which cannot read the store."""

    @property
    def caller(self) -> Caller:
        """Who sent the request."""
        if self.known_caller is None:
            raise RuntimeError("this request has no caller, so it may not read anything")
        return self.known_caller

    @property
    def jobs(self) -> VisibleJobs:
        """The jobs that the caller may see."""
        return VisibleJobs(self.job_runner, self.caller, self._find_spent_budget)

    def _find_spent_budget(self, project: str) -> str | None:
        budgets = self.recorder.budgets
        if not budgets.has_budgets(project):
            return None
        database = self.database()
        self.recorder.sync_budgets()
        return budgets.find_spent_budget(database, self.caller, project)

    def database(self) -> Database:
        """Return the store as the caller may see it, after giving the recorder a moment to catch up."""
        return confine(self.recorder.current_database(), self.caller.project)

    def projects_to_tell_apart(self) -> list[str]:
        """Return the projects that the caller can see, if there are several. Otherwise no page mentions projects."""
        if self.caller.project is not None:
            return []
        projects = list_projects(self.database())
        if len(projects) == 1:
            return []
        return projects

    def replay_context(self, other_runs: Sequence[Recording] = ()) -> ReplayContext:
        """Return where the server's replays, judges and simulators get their settings and keys."""
        environment = {**self.environment, "PLAYHEAD_HOME": str(self.recorder.home.path)}
        if self.recorder.budgets.has_key_budget(self.caller):
            environment[CHARGE_TO_VARIABLE] = self.caller.name
        return _ServerContext(environment, other_runs=other_runs, settings=self.recorder.config)

    def upstream_options(self) -> list[UpstreamOption]:
        """Return the upstreams and models that a form can offer for replays."""
        return list_upstream_options(self.recorder.config, self.environment, get_served_models(self.database()))

    def stored_id(self, label: str) -> str:
        """Return the id of a user or a session as it is stored, once the [redact] settings have applied."""
        if not label:
            return label
        return Scrubber(redactor=Redactor.from_settings(self.recorder.config.redact)).scrub_name(label)

    def drops(self) -> Drops:
        """Return the calls that could not be recorded, including those that are counted only in the proxy's memory."""
        on_disk = self.recorder.folder.drops()
        in_memory = self.proxy.status.unfiled_drops
        if in_memory:
            return Drops(on_disk.count + in_memory, now(), "the disk is full")
        return on_disk


def get_services(request: Request) -> Services:
    """Return the services of the app that handles a request, confined to what the request's caller may see."""
    services: Services = request.app.state.services
    if caller := find_caller(request):
        return replace(services, known_caller=caller)
    return services
