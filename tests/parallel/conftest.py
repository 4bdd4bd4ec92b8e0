import math
import warnings

import pytest


@pytest.fixture(autouse=True)
def processes_unless_expected_otherwise(monkeypatch):
    """Taking turns fails a test that does not expect it, and an env may block for as long as it likes."""
    monkeypatch.setattr("sb3_ac_family.parallel.processes.PATIENCE_SECONDS", math.inf)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "A3C's workers take turns")
        yield
