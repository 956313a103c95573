"""Opens the store for a command that reads it."""

import os
from contextlib import AbstractContextManager

from playhead.recorder.on_demand import current_store
from playhead.schemas.config_file import load_config
from playhead.schemas.home import Home
from playhead.store.database import Database


def open_store() -> AbstractContextManager[Database]:
    home = Home.find(os.environ)
    return current_store(home, load_config(home, os.environ))
