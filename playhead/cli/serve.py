"""`playhead serve`."""

import os
from typing import TYPE_CHECKING

from playhead.cli.options import ListenFlags, SettingsFlags
from playhead.render.terminal import out

if TYPE_CHECKING:
    from playhead.cli.server import Addresses


def serve(listen: ListenFlags, settings: SettingsFlags) -> None:
    """Start the proxy, the recorder and the dashboard."""
    from playhead.cli.server import Listening, Reloader, serve_until_stopped
    from playhead.config.home import Home
    from playhead.config.load import config_files

    home = Home.find(os.environ)
    reloader = Reloader(config_files(home, settings.config_file), lambda: settings.load(home))
    serve_until_stopped(home, reloader, Listening.of(listen), lambda at: out(_banner(at, str(home.path))))


def _banner(at: "Addresses", data: str) -> str:
    from playhead.session.environment import SDKS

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
