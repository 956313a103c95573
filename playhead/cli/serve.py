"""`playhead serve`: runs the proxy, the recorder and the dashboard until it is stopped."""

import os
from typing import TYPE_CHECKING

from playhead.cli.options import ListenFlags, SettingsFlags
from playhead.render.terminal import print_result

if TYPE_CHECKING:
    from playhead.cli.server import Addresses


def serve(listen: ListenFlags, settings: SettingsFlags) -> None:
    """Start the proxy, the recorder and the dashboard.

    One `serve` may run for each home. It reloads the settings when their file changes.

    Ctrl-C or SIGTERM gives calls in flight `grace_seconds` to finish, and then stores the journal. A second Ctrl-C
    stops it at once, and leaves the journal for the next start.
    """
    from playhead.cli.server import ListenOptions, SettingsReloader, serve_until_stopped
    from playhead.config.home import Home
    from playhead.config.load import config_files

    home = Home.find(os.environ)
    reloader = SettingsReloader(config_files(home, settings.config_file), lambda: settings.load(home))

    def print_banner(addresses: "Addresses") -> None:
        print_result(_format_banner(addresses, str(home.path)))

    options = ListenOptions.from_flags(listen, has_sign_on=reloader.config.sign_on is not None)
    serve_until_stopped(home, reloader, options, print_banner)


def _format_banner(addresses: "Addresses", data_folder: str) -> str:
    from playhead.session.environment import SDKS

    lines = [f"Playhead is recording. See the runs at {addresses.dashboard}", "", "Point an SDK at it:"]
    for name, sdk in SDKS.items():
        lines.append(f"  export {sdk.urls[0]}={addresses.base_urls[name]}")
    lines.append("Other base URLs:")
    lines += [f"  {url}" for name, url in addresses.base_urls.items() if name not in SDKS]
    lines += ["", *addresses.notes, f"Data is in {data_folder}. Ctrl-C stops it."]
    return "\n".join(lines)
