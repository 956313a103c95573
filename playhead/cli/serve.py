"""`playhead serve`. This process is the proxy; it starts a second one for the recorder and the dashboard."""

import os
import signal
from typing import Annotated

import typer

from playhead.cli.options import ConfigFile, Upstreams
from playhead.cli.terminal import out, say
from playhead.schemas.errors import PlayheadError

_GRACE_SECONDS = 20


def serve(
    host: Annotated[str, typer.Option(metavar="H", help="A loopback address.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="P", help="The proxy's port.")] = 7410,
    dashboard_port: Annotated[int, typer.Option(min=0, max=65535, metavar="P", help="The dashboard's port.")] = 7411,
    config_file: ConfigFile = None,
    upstream: Upstreams = None,
) -> None:
    """Start the proxy, the recorder and the dashboard."""
    from playhead.dashboard.launch import RecorderProcess
    from playhead.journal.folder import try_lock
    from playhead.journal.writer import JournalWriter
    from playhead.proxy.live import Live
    from playhead.proxy.neighbour import announced
    from playhead.proxy.relay import Relay
    from playhead.proxy.server import Server, listen, url_of
    from playhead.schemas.config_file import load_config, parse_upstream_flags
    from playhead.schemas.home import Home
    from playhead.store.engines import check_available

    home = Home.find(os.environ)
    config = load_config(home, os.environ, config_file, parse_upstream_flags(upstream or []))
    check_available(home, config)
    if port == dashboard_port != 0:
        raise PlayheadError(f"the proxy and the dashboard cannot both have port {port}. Change --dashboard-port.")
    proxy, dashboard = listen(host, port), listen(host, dashboard_port, "--dashboard-port")
    base_urls = {name: f"{url_of(proxy)}/{name}" for name in config.upstreams}
    banner = _banner(url_of(dashboard), base_urls, str(home.path))
    home.create()
    if not (only_one := try_lock(home.serve_lock)):
        raise PlayheadError(f"another `playhead serve` is using {home.path}. Stop it, or set another PLAYHEAD_HOME.")
    with JournalWriter(home) as journal, announced(home, proxy.getsockname()[1]) as neighbour:
        live = Live()
        server = Server(Relay(config, live, journal, announced=neighbour), _GRACE_SECONDS)

        def stop(number: int, _: object) -> None:
            if server.should_exit and number == signal.SIGINT:
                server.force_exit = True
                recorder.kill()
            elif not server.should_exit:
                server.should_exit = True
                say("playhead: finishing calls in flight and storing the journal; Ctrl-C again stops at once")

        recorder = RecorderProcess(str(home.path), config, base_urls, dashboard)
        for name in ("SIGINT", "SIGTERM", "SIGHUP"):
            if hasattr(signal, name) and (name != "SIGHUP" or signal.getsignal(signal.SIGHUP) != signal.SIG_IGN):
                signal.signal(signal.Signals[name], stop)
        out(banner)
        server.run_on(proxy, live.close)
    dashboard.close()
    recorder.stop()
    only_one.release()


def _banner(dashboard_url: str, base_urls: dict[str, str], data: str) -> str:
    from playhead.proxy.variables import SDKS

    others = [url for name, url in base_urls.items() if name not in SDKS]
    return "\n".join(
        [
            f"Playhead is recording. See the runs at {dashboard_url}",
            "",
            "Point an SDK at it:",
            *(f"  export {sdk.urls[0]}={base_urls[name]}" for name, sdk in SDKS.items()),
            "Other base URLs:",
            *(f"  {url}" for url in others),
            "",
            f"Data is in {data}. Ctrl-C stops it.",
        ]
    )
