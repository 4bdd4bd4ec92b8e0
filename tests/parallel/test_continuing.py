"""With `reset_num_timesteps=False` the episodes go on, however the workers ran."""

import multiprocessing

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecMonitor

from sb3_ac_family import A3C, RecordLog
from sb3_ac_family.maths.robust import reward_bounds
from tests.parallel.helpers import Watcher, a3c, either_way, in_turn, subprocesses
from tests.probes import Clock, Probe

LENGTH = 37


def clock():
    return Clock(length=LENGTH)


def go_on(model, n_calls, callback=None):
    for _ in range(n_calls):
        model.learn(16, callback, reset_num_timesteps=False)
    return model


def assert_no_step_was_lost(model):
    episodes = [(episode["l"], episode["r"]) for episode in model.ep_info_buffer]
    assert set(episodes) == {(LENGTH, LENGTH)}
    assert model._last_obs.tolist() == model.env.get_attr("time")
    assert LENGTH * len(episodes) + model._last_obs.sum() == model.num_timesteps


ENVS = {
    "its own envs": lambda: clock,
    "SubprocVecEnv": lambda: make_vec_env(clock, 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}),
}


@pytest.mark.parametrize("kind", ENVS)
def test_calls_shorter_than_an_episode(kind):
    assert_no_step_was_lost(model := go_on(a3c(ENVS[kind]()), 6))
    model.env.close()


def test_turns_processes_and_a_file_go_on_from_each_other(tmp_path):
    model = a3c(clock)
    for model.processes in (False, True, False, True):
        go_on(model, 1)
    model.save(tmp_path / "model")
    assert_no_step_was_lost(go_on(A3C.load(tmp_path / "model", model.env, force_reset=False), 2))


def test_a_stop_leaves_the_model_where_the_envs_are():
    model = a3c(lambda: Clock(length=10_000)).learn(np.inf, Watcher(stop_at=11))
    assert model._last_obs.tolist() == model.env.get_attr("time")
    assert model._last_obs.sum() >= 22


def test_an_evaluation_between_calls_is_noticed():
    model = go_on(a3c(clock), 1)
    evaluate_policy(model, model.env, 1)
    assert go_on(model, 1)._last_obs.sum() == 16
    assert model._last_obs.tolist() == model.env.get_attr("time")


class Ticker(Probe):
    """Shows the time, and allows only the action that is its parity."""

    def __init__(self):
        super().__init__(spaces.Box(0, 999, (1,)), length=999)

    def observe(self):
        self.observation = np.float32([self.time])
        return self.observation

    def reset(self, **options):
        return super().reset(**options)[0], {"action_mask": np.int8([1, 0])}

    def step(self, action):
        assert action == self.time % 2
        return *super().step(action)[:4], {"action_mask": np.eye(2, dtype=np.int8)[self.time % 2]}


@either_way
def test_masks_and_memory_go_on(processes):
    raw = {"standardize": False}
    model = a3c(Ticker, "MlpLstmPolicy", n_steps=1, learning_rate=lambda _: 0, processes=processes, policy_kwargs=raw)
    for _ in range(5):
        model.learn(2, reset_num_timesteps=False)
    times = model.env.get_attr("time")
    assert sum(times) == 10

    memories = [np.zeros((1, model.policy.memory_size), np.float32)]
    for time in range(max(times)):
        seen = model.policy.encode(np.float32([[time]]))
        memories.append(th.as_tensor(model.policy.advance(seen, memories[-1])[1]).numpy().copy())
    kept = model.trajectory.memory_before(model.trajectory.pos)
    np.testing.assert_allclose(kept, np.concatenate(memories)[times], atol=1e-5)


def test_frames_are_stacked_in_processes_and_go_on_in_turns():
    model = a3c(VecFrameStack(subprocesses(Ticker, Ticker), 3), n_steps=2)
    model.learn(12, watcher := Watcher(lambda callback: callback.locals["new_obs"].copy()))
    for _ in range(2):
        with in_turn("VecFrameStack going from call to call"):
            model.learn(4, watcher, reset_num_timesteps=False)
    frames = np.concatenate(watcher.seen)
    assert (frames == (frames[:, 2:] - [2, 1, 0]).clip(0)).all()
    assert model.env.get_attr("time") == [4, 4]
    model.env.close()


def test_a_vec_monitor_loses_no_step_between_calls():
    model = a3c(VecMonitor(subprocesses(clock, clock)))
    for _ in range(6):
        with in_turn("VecMonitor going from call to call"):
            go_on(model, 1)
    assert_no_step_was_lost(model)
    model.env.close()


def test_a_log_goes_on_from_call_to_call():
    model = go_on(a3c(clock), 6, recorder := RecordLog())
    model.processes = False
    go_on(model, 1, recorder)
    log = recorder.log
    assert len(log) == 112
    assert (log["observation"] == log.groupby("episode").cumcount()).all()
    assert set(recorder.finished.groupby("episode").size()) == {LENGTH}


def test_a_log_joins_no_episode_across_steps_that_it_has_not_seen():
    model, recorder = a3c(clock), RecordLog()
    for stop in (Watcher(stop_at=5), Watcher(), Watcher(stop_at=20), Watcher()):
        model.learn(160, [recorder, stop], reset_num_timesteps=False)
    log = recorder.log
    assert (log["observation"] == log.groupby("episode").cumcount()).all()


def test_a_rare_reward_recurs_across_calls_and_workers():
    """It is clipped only until it has come three times, so each must be remembered, and just once."""
    payouts = multiprocessing.get_context("fork").Value("i", 0)

    def reward(*_):
        with payouts.get_lock():
            pays, payouts.value = payouts.value, 0
        return 1e4 if pays else np.random.rand()  # noqa: NPY002

    model = a3c(lambda: Probe(reward=reward)).learn(64)
    for n_times in (1, 2, 3):
        payouts.value = 1
        model.learn(64).learn(64)
        assert (reward_bounds(model._extreme_rewards)[1] >= 1e4) == (n_times == 3)
