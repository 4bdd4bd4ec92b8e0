"""Errors, kills and Ctrl-C reach the caller, and leave no process behind."""

import copyreg
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

from sb3_ac_family.parallel.envs import make_envs
from tests.parallel.helpers import a3c
from tests.probes import Probe


class AwkwardError(Exception):
    def __init__(self, part, other):
        super().__init__(f"{part} {other}")


def raises(error):
    raise error


@pytest.mark.parametrize(
    ("fail", "kind", "message"),
    [
        (lambda *_: raises(KeyError("the arm fell off")), KeyError, "the arm fell off"),
        (lambda *_: raises(AwkwardError("no", "fuel")), RuntimeError, "AwkwardError: no fuel"),
        (lambda *_: os.kill(os.getpid(), signal.SIGKILL), RuntimeError, "worker 1 died with exit code -9"),
    ],
    ids=["exception", "unpicklable exception", "killed"],
)
def test_a_failed_worker_reaches_the_caller_and_ends_the_others(fail, kind, message, monkeypatch):
    monkeypatch.delitem(copyreg.dispatch_table, AwkwardError, raising=False)  # Importing Dask makes it picklable.
    children = set(multiprocessing.active_children())
    env = make_envs([lambda: Probe(reward=lambda *_: time.sleep(600)), lambda: Probe(reward=fail)])
    with pytest.raises(kind, match=message):
        a3c(env).learn(10**9)
    del env
    gc.collect()
    assert set(multiprocessing.active_children()) <= children


def test_after_a_killed_worker_the_next_call_makes_the_envs_again():
    doomed = multiprocessing.RawValue("b", True)
    model = a3c(lambda: Probe(reward=lambda *_: os.kill(os.getpid(), signal.SIGKILL) if doomed.value else 0))
    with pytest.raises(RuntimeError, match="died"):
        model.learn(64)
    doomed.value = False
    assert model.learn(64).num_timesteps == 64


def test_an_env_that_cannot_be_made():
    with pytest.raises(RuntimeError, match="could not be made"):
        a3c(lambda: raises(KeyError("no arm")))


SCRIPT = """
    import gymnasium as gym, numpy as np, torch
    from sb3_ac_family import A3C

    class Pictures(gym.Env):
        observation_space, action_space = gym.spaces.Box(0, 255, (1, 40, 40), np.uint8), gym.spaces.Discrete(2)

        def reset(self, seed=None):
            return self.observation_space.sample(), {}

        def step(self, action):
            return self.observation_space.sample(), 1.0, False, False, {}

    torch.set_num_threads(2)
    (torch.rand(500, 500, requires_grad=True) @ torch.rand(500, 500)).sum().backward()
    model = A3C("CnnPolicy", Pictures, n_workers=2, n_steps=16)

    def announce(*_):
        return model.num_timesteps != 64 or print("running", flush=True) or True

    announce.only_watches = True
    for _ in range(2):
        try:
            model.learn(10**9, announce)
        except KeyboardInterrupt:
            model.save("model")
            print("saved", flush=True)
"""


def test_a_script_without_a_guard_then_ctrl_c_then_a_killed_parent(tmp_path):
    (tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    command = [sys.executable, "script.py"]
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as script:
        try:
            assert script.stdout.readline() == "running\n"
            first_workers = psutil.Process(script.pid).children()
            os.killpg(script.pid, signal.SIGINT)
            assert script.stdout.readline() == "saved\n"
            assert script.stdout.readline() == "running\n"
            assert len(first_workers) == 2
            assert psutil.Process(script.pid).children() == first_workers, "the envs' own, and no others"
        finally:
            script.kill()
        # The workers hold the same pipe, so it reaches its end only when the last of them has gone.
        assert script.communicate(timeout=30)[0] == ""
