import pytest

from support.http import Upstream
from support.processes import Workspace
from support.provider import model


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """One `serve` for a module's tests, with the scripted model behind it."""
    with Workspace(tmp_path_factory.mktemp("served")) as workspace, Upstream(model) as provider:
        urls = {"openai": f"{provider.url}/v1", "anthropic": provider.url, "gemini": provider.url}
        yield workspace.serve(*(f"--upstream={name}={url}" for name, url in urls.items()))
