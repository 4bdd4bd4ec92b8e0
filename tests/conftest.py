import gc
import os
import random
import signal
import sys
from pathlib import Path

import tests.startup.sitecustomize  # For this process. PYTHONPATH takes it to the others.

sys.path.append(startup := str(Path(__file__).with_name("startup")))
os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), startup])
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")

import numpy as np
import pytest
import torch as th
from hypothesis import HealthCheck, settings

if IS_FAKE := os.environ.get("TEST_DEVICE") == "fake":
    import tests.fake_device  # noqa: F401

# A shell starts background jobs with Ctrl-C ignored, and their children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Otherwise every full garbage collection walks all that torch and the other libraries have imported."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (IS_FAKE or th.cuda.is_available()):
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seeded_generators():
    """A model without a seed draws from the global generators, which must not depend on the tests before it."""
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    # Without a GPU, `manual_seed` spends milliseconds on recording the stack.
    (th if th.cuda.is_available() else th.default_generator).manual_seed(0)


@pytest.fixture
def in_this_process(monkeypatch, tmp_path_factory):
    """`compare` starts no process to train in, which takes seconds. `compare/test_running.py` covers those."""
    from sb3_ac_family.compare.experiments import Outcome
    from sb3_ac_family.compare.running import local
    from sb3_ac_family.compare.running.training import train

    def execute(runs, *_):
        for index, run in enumerate(runs):
            yield index, Outcome(train(run, tmp_path_factory.mktemp("run") / "zoo", lambda share: None), {})

    monkeypatch.setattr(local, "execute", execute)


@pytest.fixture
def small_budgets(monkeypatch, tmp_path):
    """Run in an empty folder, with every `learn` of over 2,500 steps cut to 600. `compare` needs its own whole."""
    import matplotlib.pyplot as plt

    from sb3_ac_family.core.algorithm import FamilyAlgorithm

    learn = FamilyAlgorithm.learn

    def briefly(model, total_timesteps=None, *args, **kwargs):
        return learn(model, total_timesteps if 0 < (total_timesteps or 0) <= 2500 else 600, *args, **kwargs)

    monkeypatch.setattr(FamilyAlgorithm, "learn", briefly)
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")
