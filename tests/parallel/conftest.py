import warnings

import pytest


@pytest.fixture(autouse=True)
def processes_unless_expected_otherwise():
    """Taking turns fails a test that does not expect it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "A3C's workers take turns")
        yield
