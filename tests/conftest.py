import contextlib
import os
import re

import pytest
from hypothesis import settings

from support.clickhouse_server import store_url
from support.http import Upstream
from support.npm_clients import find_npm_clients
from support.processes import Workspace
from support.provider import Stalling
from support.site import site_in

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile("seeded")

# The SDKs that run in this process must not find the developer's keys, base URLs or proxies.
for name in list(os.environ):
    if re.match(
        r"(AWS|OLLAMA|OPENAI|ANTHROPIC|GOOGLE|GEMINI|AZURE|OTEL|PLAYHEAD(?!_TEST))_|.*_proxy$", name, re.IGNORECASE
    ):
        del os.environ[name]
os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull, AWS_EC2_METADATA_DISABLED="true")


@pytest.fixture
def upstream():
    """Starts a loopback server that answers with `answer(request)`."""
    with contextlib.ExitStack() as stack:
        yield lambda answer, tls=None: stack.enter_context(Upstream(answer, tls))


@pytest.fixture
def stalling():
    with contextlib.ExitStack() as stack:

        def make(*opening):
            stack.callback((answer := Stalling(*opening)).let_go)
            return answer

        yield make


@pytest.fixture
def workspace(tmp_path):
    with Workspace(tmp_path) as workspace:
        yield workspace


@pytest.fixture(scope="session")
def npm_clients():
    return find_npm_clients()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """One `serve` for a module's tests, with the scripted model behind it."""
    with site_in(tmp_path_factory.mktemp("site")) as site:
        yield site


@pytest.fixture(scope="module")
def served(site):
    return site.serve


@pytest.fixture
def server_url(tmp_path):
    with store_url(tmp_path) as url:
        yield url
