import pytest

from support.lab import Lab


@pytest.fixture
def lab(workspace, upstream, monkeypatch):
    monkeypatch.chdir(workspace.folder)
    return Lab(workspace, upstream)
