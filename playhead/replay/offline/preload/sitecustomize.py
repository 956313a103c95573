"""Python imports this at its start. It installs the network guard, and then the sitecustomize that it hides."""

import importlib
import os
import sys


def _start() -> None:
    guard = importlib.import_module("playhead_network_guard")
    guard.enforce(guard.NetworkPolicy.from_json(os.environ.get("PLAYHEAD_OFFLINE", "")))
    here = os.path.dirname(__file__)  # noqa: PTH120 - pathlib would slow every start
    sys.path[:] = [folder for folder in sys.path if folder != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError as error:
        sys.modules["sitecustomize"] = ours
        if error.name != "sitecustomize":
            raise


if __name__ == "sitecustomize":
    _start()
