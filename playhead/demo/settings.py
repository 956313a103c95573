"""The demo's home and its playhead.toml, in which every upstream is the scripted provider."""

import shutil

from playhead.demo.chat import DOWN, LARGE, SMALL
from playhead.journal.folder import try_lock
from playhead.schemas.config import BUILT_IN_UPSTREAMS
from playhead.schemas.errors import PlayheadError
from playhead.schemas.home import Home

_FIRST_LINE = "# `playhead demo` writes this file anew each time that it starts."


def demo_home(home: Home) -> Home:
    """Users are invited to point PLAYHEAD_HOME at it, and it must then not nest."""
    inner = Home(home.path / "demo")
    if _is_the_demos(home):
        return home
    if (inner.config.exists() or inner.store.exists()) and not _is_the_demos(inner):
        raise PlayheadError(f"{inner.path} holds data that is not the demo's. Move it, or set another PLAYHEAD_HOME.")
    return inner


def _is_the_demos(home: Home) -> bool:
    try:
        return _FIRST_LINE.encode() in home.config.read_bytes()
    except OSError:
        return False


def empty(home: Home) -> None:
    """Removes what a start that was interrupted has left, unless something is using it."""
    if not _is_the_demos(home):
        return
    locks = [try_lock(path) for path in (home.serve_lock, home.recorder_lock)]
    if all(locks):
        for folder in (home.journal, home.store, home.experiments):
            shutil.rmtree(folder, ignore_errors=True)
    for lock in filter(None, locks):
        lock.release()


def settings_text(provider_url: str) -> str:
    names = (*BUILT_IN_UPSTREAMS, "cloud-a", "cloud-b")
    upstreams = "".join(f'{name} = {{ url = "{provider_url}" }}\n' for name in names)
    return f"""{_FIRST_LINE}
[upstreams]
{upstreams}
[prices]
{LARGE} = {{ input = 3.0, output = 15.0 }}
{SMALL} = {{ input = 0.25, output = 1.25 }}

[tools.book_hotel]
side_effects = true

[models]
frankfurt = {{ upstream = "cloud-a", name = "{DOWN}", tags = {{ region = "eu" }} }}
virginia = {{ upstream = "cloud-a", name = "{LARGE}", tags = {{ region = "us" }} }}
dublin = {{ upstream = "cloud-b", name = "{LARGE}", tags = {{ region = "eu" }} }}

[[routes]]
name = "stay-in-eu"
when = {{ model = "{LARGE}", tags = {{ region = "eu" }} }}
require = {{ region = "eu" }}
candidates = ["frankfurt", "virginia", "dublin"]
backoff_seconds = 0.2

[limits]
run_steps = 12
"""
