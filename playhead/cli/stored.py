"""Opens the store for a command."""

import os
from contextlib import AbstractContextManager

from playhead.config.home import Home
from playhead.config.load import load_config
from playhead.recorder.on_demand import current_store
from playhead.schemas.settings import Config
from playhead.store.database import Database


def home_and_config() -> tuple[Home, Config]:
    home = Home.find(os.environ)
    return home, load_config(home, os.environ)


def open_store() -> AbstractContextManager[Database]:
    return current_store(*home_and_config())
