"""Installs the network guard when a replayed Python starts, and then runs the user's own `sitecustomize`."""

import importlib
import os
import sys


def _install_guard() -> None:
    guard = importlib.import_module("playhead_network_guard")
    guard.enforce(guard.NetworkPolicy.from_json(os.environ.get("PLAYHEAD_OFFLINE", "")))


def _import_hidden_sitecustomize() -> None:
    """Import the user's own `sitecustomize`. This module hides it, since Python imports only the first on the path."""
    this_folder = os.path.dirname(__file__)  # noqa: PTH120 - importing pathlib would slow every start
    sys.path[:] = [folder for folder in sys.path if folder != this_folder]
    this_module = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError as error:
        sys.modules["sitecustomize"] = this_module
        if error.name != "sitecustomize":  # the user's module exists, but one of its imports failed
            raise


if __name__ == "sitecustomize":
    _install_guard()
    _import_hidden_sitecustomize()
