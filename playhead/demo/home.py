"""The demo's own data folder, and its settings, in which every upstream is the scripted provider."""

import shutil
import tomllib

import msgspec

from playhead.config.home import Home
from playhead.demo.chat import LARGE_MODEL, OVERLOADED_MODEL, SMALL_MODEL
from playhead.journal.folder import try_lock
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import BUILT_IN_UPSTREAMS, Config

# This line in playhead.toml marks a home as the demo's. Existing demo homes have it, so it must not change.
_MARKER_LINE = "# `playhead demo` writes this file anew each time that it starts."


def find_demo_home(home: Home) -> Home:
    """Return the demo's home, inside the user's. If PLAYHEAD_HOME already points to the demo's, return that."""
    if _is_demo_home(home):
        return home
    demo_home = Home(home.path / "demo")
    has_data = demo_home.config.exists() or demo_home.store.exists()
    if has_data and not _is_demo_home(demo_home):
        raise PlayheadError(
            f"{demo_home.path} holds data that is not the demo's. Move it, or set another PLAYHEAD_HOME."
        )
    return demo_home


def _is_demo_home(home: Home) -> bool:
    try:
        return _MARKER_LINE.encode() in home.config.read_bytes()
    except OSError:
        return False


def clear_demo_data(home: Home) -> None:
    """Remove the data that an interrupted demo left behind, unless another process is using it."""
    if not _is_demo_home(home):
        return
    locks = [try_lock(home.serve_lock), try_lock(home.recorder_lock)]
    if all(locks):
        for folder in (home.journal, home.store, home.experiments):
            shutil.rmtree(folder, ignore_errors=True)
    for lock in filter(None, locks):
        lock.release()


def demo_config(provider_url: str) -> Config:
    """Return the demo's settings, with nothing from the user's files or environment."""
    return msgspec.convert(tomllib.loads(demo_settings_text(provider_url)), Config)


def demo_settings_text(provider_url: str) -> str:
    """Return the text of the demo's playhead.toml."""
    names = (*BUILT_IN_UPSTREAMS, "cloud-a", "cloud-b")
    upstreams = "".join(f'{name} = {{ url = "{provider_url}" }}\n' for name in names)
    return f"""{_MARKER_LINE}
[upstreams]
{upstreams}
[prices]
{LARGE_MODEL} = {{ input = 3.0, output = 15.0 }}
{SMALL_MODEL} = {{ input = 0.25, output = 1.25 }}

[tools.book_hotel]
side_effects = true

[models]
frankfurt = {{ upstream = "cloud-a", name = "{OVERLOADED_MODEL}", tags = {{ region = "eu" }} }}
virginia = {{ upstream = "cloud-a", name = "{LARGE_MODEL}", tags = {{ region = "us" }} }}
dublin = {{ upstream = "cloud-b", name = "{LARGE_MODEL}", tags = {{ region = "eu" }} }}

[[routes]]
name = "stay-in-eu"
when = {{ model = "{LARGE_MODEL}", tags = {{ region = "eu" }} }}
require = {{ region = "eu" }}
candidates = ["frankfurt", "virginia", "dublin"]
backoff_seconds = 0.2

[limits]
run_steps = 12
"""
