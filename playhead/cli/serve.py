"""`playhead serve`."""

import os
from typing import TYPE_CHECKING

from playhead.cli.options import AllowHost, ConfigFile, DashboardPort, Host, NoAuth, Port, Upstreams
from playhead.cli.terminal import out

if TYPE_CHECKING:
    from playhead.cli.serving import Addresses


def serve(
    host: Host = "127.0.0.1",
    port: Port = 7410,
    dashboard_port: DashboardPort = 7411,
    config_file: ConfigFile = None,
    upstream: Upstreams = None,
    no_auth: NoAuth = False,
    allow_host: AllowHost = None,
) -> None:
    """Start the proxy, the recorder and the dashboard."""
    from playhead.cli.reloading import Reloader
    from playhead.cli.serving import Listening, serve_until_stopped
    from playhead.proxy.guard import Access
    from playhead.schemas.config_file import config_files, load_config, parse_upstream_flags
    from playhead.schemas.home import Home

    home, moved = Home.find(os.environ), parse_upstream_flags(upstream or [])
    settings = Reloader(config_files(home, config_file), lambda: load_config(home, os.environ, config_file, moved))
    listening = Listening(host, port, dashboard_port, Access.of(os.environ, host, no_auth, allow_host or ()))
    serve_until_stopped(home, settings, listening, lambda at: out(_banner(at, str(home.path))))


def _banner(at: "Addresses", data: str) -> str:
    from playhead.proxy.variables import SDKS

    others = [url for name, url in at.base_urls.items() if name not in SDKS]
    return "\n".join(
        [
            f"Playhead is recording. See the runs at {at.dashboard}",
            "",
            "Point an SDK at it:",
            *(f"  export {sdk.urls[0]}={at.base_urls[name]}" for name, sdk in SDKS.items()),
            "Other base URLs:",
            *(f"  {url}" for url in others),
            "",
            *at.notes,
            f"Data is in {data}. Ctrl-C stops it.",
        ]
    )
