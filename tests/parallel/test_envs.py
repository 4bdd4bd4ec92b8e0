"""Whatever env works with A2C works with A3C, and is afterwards as its steps left it."""

import logging
import multiprocessing
import random
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils import EzPickle
from gymnasium.wrappers import NormalizeObservation
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize

from tests.parallel.helpers import Signed, Watcher, a3c, at_call, in_turn, stepped_here
from tests.probes import Probe

FORKED = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
POOLS = {}


def far_from_zero():
    return Probe(spaces.Box(99, 101, (1,)))


def interrupt(callback):
    raise KeyboardInterrupt


@pytest.mark.parametrize("ending", ["budget", "stop", "Ctrl-C"])
def test_normalisation_statistics_come_home(ending, monkeypatch):
    monkeypatch.setattr("sb3_ac_family.parallel.processes.GRACE_SECONDS", 30)
    envs = [NormalizeObservation(far_from_zero()) for _ in range(2)]
    statistics = [env.obs_rms for env in envs]
    model = a3c(DummyVecEnv([lambda env=env: env for env in envs]))
    if ending == "Ctrl-C":
        with pytest.raises(KeyboardInterrupt):
            model.learn(np.inf, at_call(100, interrupt, Watcher))
    else:
        model.learn(200) if ending == "budget" else model.learn(np.inf, Watcher(stop_at=100))
    assert sum(own.count for own in statistics) > 200
    for env, own in zip(envs, statistics, strict=True):
        seen = env.unwrapped.observations
        assert env.obs_rms is own
        assert round(own.count) == len(seen)
        assert own.mean == pytest.approx(np.mean(seen), abs=0.01)


class Hoarder(Probe):
    """Keeps count of its steps in many ways."""

    def __init__(self):
        super().__init__()
        self.array, self.order, self.numbers = np.zeros(2), OrderedDict(a=0, b=0), set()
        self.view, self.dice, self.log = self.array[1:], random.Random(0), logging.getLogger("hoarder")
        self.tally = Probe()

    def step(self, action):
        self.view += 1
        self.order.move_to_end("a")
        self.numbers.add(self.dice.random())
        self.tally.actions.append(action)
        return super().step(action)


class HoarderWithEngine(Hoarder, EzPickle):
    def __init__(self):
        super().__init__()
        EzPickle.__init__(self)
        self.engine = iter([])


@pytest.mark.parametrize("kind", [Hoarder, HoarderWithEngine])
def test_all_kinds_of_state_come_home(kind):
    envs = [env.unwrapped for env in a3c(kind).learn(64).learn(64).env.envs]
    assert sum(len(env.actions) for env in envs) == 128
    for env in envs:
        assert env.array[1] == env.view[0] == len(env.numbers) == len(env.tally.actions) == len(env.actions)
        assert list(env.order) == (["b", "a"] if env.actions else ["a", "b"])


@pytest.mark.parametrize(
    ("name", "engine"),
    [("FrozenLake-v1", "numpy"), ("Pendulum-v1", "numpy"), ("LunarLander-v3", "Box2D"), ("Hopper-v5", "mujoco")],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_gymnasium_envs_get_processes(name, engine):
    pytest.importorskip(engine)
    model = a3c(make_vec_env(name, 2, wrapper_class=Signed))
    assert not any(stepped_here(model) + stepped_here(model))
    assert sum(model.env.get_attr("total_steps")) == 128
    model.env.reset()
    assert np.isfinite(model.env.step(np.stack([model.action_space.sample()] * 2))[0]).all()


def test_vec_normalize_sees_every_step():
    env = VecNormalize(make_vec_env(far_from_zero, 2))
    with in_turn("VecNormalize"):
        a3c(env).learn(64)
    assert round(env.obs_rms.count) == 2 + 64


class Pooled(Probe):
    pool = None

    def step(self, action):
        self.pool = self.pool or ThreadPoolExecutor(1)
        return self.pool.submit(super().step, action).result()


def test_an_env_that_owns_a_thread_pool():
    model = a3c(lambda: Signed(Pooled()))
    assert not any(stepped_here(model))  # A pool that is made in the worker stays there.
    assert sum(map(len, model.env.get_attr("actions"))) == 64
    model.env.step(np.zeros(2, int))
    with in_turn("holds a .*SubprocVecEnv"):
        assert all(stepped_here(model))
    for pool in model.env.get_attr("pool"):
        pool.shutdown()


@pytest.mark.parametrize("first_use", [1, 12])
def test_an_env_that_uses_a_global_thread_pool(first_use, monkeypatch):
    class Borrower(Probe):
        def step(self, action):
            if len(self.actions) + 1 >= first_use:
                POOLS["global"].submit(int).result()
            return super().step(action)

    monkeypatch.setattr("sb3_ac_family.parallel.processes.PATIENCE_SECONDS", 0.5)
    with ThreadPoolExecutor(1) as POOLS["global"]:
        POOLS["global"].submit(int).result()
        with in_turn("does not step"):
            assert a3c(Borrower).learn(64).num_timesteps == 64


def test_the_envs_of_other_processes_may_take_their_time(monkeypatch):
    monkeypatch.setattr("sb3_ac_family.parallel.processes.PATIENCE_SECONDS", 0.25)
    env = make_vec_env(lambda: Probe(reward=lambda *_: time.sleep(1) or 0), 2, **FORKED)
    a3c(env, n_steps=1).learn(2)
    env.close()


def test_slow_envs_in_other_processes_serve_after_a_stop():
    env = make_vec_env(lambda: Probe(reward=lambda *_: time.sleep(0.1) or 0, length=9), 2, **FORKED)
    model = a3c(env, n_steps=2).learn(np.inf, Watcher(stop_at=1))
    assert env.get_attr("length") == [9, 9]
    assert model.learn(4).num_timesteps == 4
    env.close()


def learn_in_a_pool(_):
    with in_turn("cannot fork"):
        return a3c().learn(64).num_timesteps


def test_inside_a_pool_of_processes():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map(learn_in_a_pool, [0]) == [64]


def test_envs_that_share_an_object():
    rewards = []
    with in_turn("shares an object"):
        a3c(lambda: Probe(reward=lambda *_: rewards.append(1) or 1)).learn(64)
    assert len(rewards) == 64


def test_an_info_that_cannot_be_pickled():
    class Odd(gym.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"function": lambda: 0}

    with in_turn("info cannot be pickled"):
        assert a3c(lambda: Odd(Probe())).learn(64).num_timesteps == 64


def test_a_monitor_that_allows_no_early_reset():
    with in_turn("early reset"):
        a3c(make_vec_env(Probe, 2, monitor_kwargs={"allow_early_resets": False})).learn(64)


@pytest.mark.parametrize("vectorised", [False, True])
def test_monitors_record_every_episode(tmp_path, vectorised):
    folder = str(tmp_path)
    env = VecMonitor(DummyVecEnv([Probe, Probe]), folder) if vectorised else make_vec_env(Probe, 2, monitor_dir=folder)
    model = a3c(env).learn(64).learn(64)
    env.close()
    assert load_results(folder)["l"].sum() == 128
    assert len(model.ep_info_buffer) == 16
