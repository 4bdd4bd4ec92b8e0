import json
import sys
from pathlib import Path

import pytest

from sb3_ac_family.compare.provenance import modules


@pytest.fixture(autouse=True)
def own_search_path(monkeypatch):
    """The command adds the current folder to it."""
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def releases_of_format_1(monkeypatch):
    """The releases that the stored folder was written with, as if they were installed. A test may change them."""
    record = next(Path(__file__).parent.glob("format_1/**/run.json"))
    releases = modules.releases(json.loads(record.read_bytes())["versions"])
    release = modules._release
    monkeypatch.setattr(modules, "installed_releases", lambda: dict(releases))
    monkeypatch.setattr(modules, "_release", lambda name: releases.get(name) or release(name))
    return releases
