import sys

import pytest


@pytest.fixture(autouse=True)
def own_search_path(monkeypatch):
    """The command adds the current folder to it."""
    monkeypatch.setattr(sys, "path", list(sys.path))
