import pytest

from support.bench import Bench


@pytest.fixture
def bench(workspace, upstream, monkeypatch):
    monkeypatch.chdir(workspace.folder)
    return Bench(workspace, upstream)
