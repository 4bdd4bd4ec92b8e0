"""Whatever env works with A2C works with A3C, and is afterwards as its steps left it."""

import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import SubprocVecEnv, VecMonitor, VecNormalize

from tests.parallel.helpers import Signed, Watcher, a3c, at_call, in_turn, stepped_here, subprocesses
from tests.probes import Probe

FORKED = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
N_STEPS = 0


def far_from_zero():
    return Probe(spaces.Box(99, 101, (1,)))


def interrupt(callback):
    raise KeyboardInterrupt


@pytest.mark.parametrize("ending", ["budget", "stop", "Ctrl-C"])
def test_the_envs_keep_their_state(ending, monkeypatch):
    monkeypatch.setattr("sb3_ac_family.parallel.processes.GRACE_SECONDS", 30)
    model = a3c(lambda: NormalizeObservation(far_from_zero()))
    if ending == "Ctrl-C":
        with pytest.raises(KeyboardInterrupt):
            model.learn(np.inf, at_call(100, interrupt, Watcher))
    else:
        model.learn(200) if ending == "budget" else model.learn(np.inf, Watcher(stop_at=100))
    statistics = model.get_env().get_attr("obs_rms")
    assert sum(own.count for own in statistics) > 200
    for seen, own in zip(model.get_env().get_attr("observations"), statistics, strict=True):
        assert round(own.count) == len(seen)
        assert own.mean == pytest.approx(np.mean(seen), abs=0.01)


def test_a_checkpoint_that_must_ask_the_envs_stops_the_workers_first(tmp_path):
    with in_turn("uses the envs"):
        a3c(lambda: NormalizeObservation(far_from_zero())).learn(128, CheckpointCallback(16, tmp_path))
    assert len(list(tmp_path.iterdir())) == 4


class CountsInAGlobal(Probe):
    def step(self, action):
        globals()["N_STEPS"] += 1
        return super().step(action)

    def count(self):
        return N_STEPS


@pytest.mark.parametrize("own", [True, False], ids=["its own envs", "a SubprocVecEnv"])
def test_state_in_a_global_outlasts_a_call(own):
    model = a3c(CountsInAGlobal if own else subprocesses(CountsInAGlobal, CountsInAGlobal)).learn(64).learn(64)
    assert sum(model.get_env().env_method("count")) == 128
    model.env.close()


def test_a_model_that_cannot_be_pickled_still_gets_processes():
    model = a3c(lambda: Signed(Probe()))
    model.lock = threading.Lock()
    assert not any(stepped_here(model))
    assert model._n_updates == 8


@pytest.mark.parametrize(
    ("name", "engine"),
    [("FrozenLake-v1", "numpy"), ("Pendulum-v1", "numpy"), ("LunarLander-v3", "Box2D"), ("Hopper-v5", "mujoco")],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_gymnasium_envs_get_processes(name, engine):
    pytest.importorskip(engine)
    model = a3c(lambda: Signed(gym.make(name)))
    assert not any(stepped_here(model) + stepped_here(model))
    assert sum(model.env.get_attr("total_steps")) == 128
    model.env.reset()
    assert np.isfinite(model.env.step(np.stack([model.action_space.sample()] * 2))[0]).all()


def test_vec_normalize_sees_every_step():
    env = VecNormalize(make_vec_env(far_from_zero, 2, **FORKED))
    with in_turn("VecNormalize"):
        a3c(env).learn(64)
    assert round(env.obs_rms.count) == 2 + 64
    env.close()


class Pooled(Probe):
    pool = None

    def step(self, action):
        self.pool = self.pool or ThreadPoolExecutor(1)
        return self.pool.submit(super().step, action).result()


def test_an_env_that_owns_a_thread_pool():
    model = a3c(lambda: Signed(Pooled()))
    assert not any(stepped_here(model) + stepped_here(model))
    assert sum(map(len, model.env.get_attr("actions"))) == 128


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


def test_an_info_that_cannot_be_pickled():
    class Odd(gym.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"function": lambda: 0}

    with pytest.raises(ValueError, match=r"info cannot be pickled.*processes=False"):
        a3c(lambda: Odd(Probe())).learn(64)
    assert a3c(lambda: Odd(Probe()), processes=False).learn(64).num_timesteps == 64


@pytest.mark.parametrize("vectorised", [False, True])
def test_monitors_record_every_episode(tmp_path, vectorised):
    folder = str(tmp_path)
    env = (
        VecMonitor(subprocesses(Probe, Probe), folder)
        if vectorised
        else make_vec_env(Probe, 2, monitor_dir=folder, **FORKED)
    )
    model = a3c(env).learn(64).learn(64)
    env.close()
    assert load_results(folder)["l"].sum() == 128
    assert len(model.ep_info_buffer) == 16


def test_an_env_may_start_a_process():
    def make():
        (simulator := multiprocessing.get_context("fork").Process(target=int)).start()
        simulator.join()
        return Probe()

    assert a3c(make).learn(64).num_timesteps >= 64


def taking_turns(make):
    """The envs are in processes of their own, and this one steps them."""
    model = a3c(make, seed=0)
    model.processes = False
    return model


def test_turns_on_its_own_envs_repeat_also_if_they_draw_from_numpy():
    def make():
        return Probe(reward=lambda *_: np.random.rand())  # noqa: NPY002

    first, second = (taking_turns(make).learn(64).policy.parameters_to_vector() for _ in range(2))
    np.testing.assert_array_equal(first, second)


def test_images_need_no_further_processes():
    model = a3c(lambda: Probe(spaces.Box(0, 255, (8, 8, 3), np.uint8)))
    before, counts = len(multiprocessing.active_children()), []
    model.learn(64, at_call(1, lambda _: counts.append(len(multiprocessing.active_children())), Watcher))
    assert counts[0] <= before


@pytest.mark.parametrize("closes", [False, True])
def test_its_own_envs_outlast_ctrl_c_in_the_middle_of_a_step(closes, monkeypatch):
    model = taking_turns(Probe)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(SubprocVecEnv, "step_wait", lambda env: (env.remotes[0].recv(), interrupt(None)))
        model.learn(64)
    if not closes:
        assert model.learn(64).num_timesteps >= 64
    model.get_env().close()
    assert not any(process.is_alive() for process in model.get_env().processes)
