"""Callbacks see what the workers did. Those known to only watch keep the processes, and any other gets turns."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from rl_zoo3.callbacks import SaveVecNormalizeCallback
from stable_baselines3.common.callbacks import (
    BaseCallback,
    CheckpointCallback,
    EvalCallback,
    EveryNTimesteps,
    LogEveryNTimesteps,
    StopTrainingOnMaxEpisodes,
    StopTrainingOnRewardThreshold,
)
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_ac_family import A3C, RecordLog, register
from sb3_ac_family.compare.running.snapshots import Snapshots
from sb3_ac_family.parallel.envs import make_envs
from tests.parallel.helpers import Signed, Watcher, a3c, at_call, either_way, in_turn
from tests.probes import Clock, Probe, Recorder, leaves, same, weights

LEVEL = 0
VECTOR, IMAGE = spaces.Box(0, 1, (2,)), spaces.Box(0, 255, (36, 36, 1), np.uint8)


class Spy(BaseCallback):
    """Calls `at_end(self)` after each rollout."""

    def __init__(self, at_end, only_watches=False):
        super().__init__()
        self.at_end, self.only_watches, self.seen = at_end, only_watches, []

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        self.seen.append(self.at_end(self))


@pytest.mark.filterwarnings("ignore:rich is experimental")
def test_sb3s_callbacks_keep_the_processes(tmp_path):
    evaluation = EvalCallback(make_vec_env(Probe), eval_freq=16, best_model_save_path=tmp_path, verbose=0)
    model = a3c(tensorboard_log=str(tmp_path))
    for _ in range(2):
        model.learn(64, [evaluation, CheckpointCallback(32, tmp_path)], log_interval=1, progress_bar=True)
    assert evaluation.n_calls == 64
    assert A3C.load(tmp_path / "rl_model_64_steps").num_timesteps == 64
    assert (tmp_path / "best_model.zip").exists()


def test_the_other_known_callbacks_keep_the_processes(tmp_path):
    stop = StopTrainingOnRewardThreshold(np.inf)
    callbacks = [EvalCallback(make_vec_env(Probe), stop, eval_freq=16, verbose=0), StopTrainingOnMaxEpisodes(99)]
    register()
    callbacks += [LogEveryNTimesteps(16), SaveVecNormalizeCallback(16, str(tmp_path))]
    callbacks += [RecordLog(), Snapshots([64], tmp_path, lambda _: None)]
    assert a3c().learn(64, callbacks).num_timesteps == 64


def test_an_env_sees_a_global_that_a_callback_sets(monkeypatch):
    monkeypatch.setitem(globals(), "LEVEL", 0)
    model = a3c(lambda: Probe(reward=lambda *_: LEVEL), processes=False)
    model.learn(64, at_call(4, lambda _: globals().update(LEVEL=1)))
    assert [episode["r"] for episode in model.ep_info_buffer] == [0] * 2 + [4] * 14


def test_a_column_is_an_env():
    env = make_envs([lambda pay=pay: Probe(reward=lambda *_: pay) for pay in (0, 1)])
    with in_turn("Recorder"):
        a3c(env).learn(640, recorder := Recorder(lambda callback: callback.locals["rewards"].tolist()))
    assert recorder.seen == [[0, 1]] * 320


def patched():
    callback = StopTrainingOnMaxEpisodes(99)
    callback._on_rollout_end = lambda: None
    return callback


UNKNOWN = {
    "a function": lambda: lambda *_: True,
    "a subclass": lambda: type("Mine", (StopTrainingOnMaxEpisodes,), {})(99),
    "a replaced method": patched,
    "in a list": lambda: [Watcher(), Recorder()],
    "in an event": lambda: EveryNTimesteps(8, Recorder()),
    "on a new best": lambda: EvalCallback(make_vec_env(Probe), Recorder()),
}


@pytest.mark.parametrize("kind", UNKNOWN)
def test_a_users_code_is_found_wherever_it_is(kind):
    with in_turn("only_watches"):
        a3c().learn(16, UNKNOWN[kind]())


@either_way
def test_the_locals_and_the_buffer_hold_the_steps(processes):
    def check_step(callback):
        seen, model = callback.locals, callback.model
        assert (seen["obs_tensor"].numpy() == model._last_obs).all()
        assert (seen["new_obs"] == (model._last_obs + 1) % 3).all()
        assert (seen["rewards"] == model._last_obs + 10 * seen["actions"]).all()
        with th.no_grad():
            values, log_probs, _ = model.policy.evaluate_actions(seen["obs_tensor"], th.as_tensor(seen["actions"]))
        np.testing.assert_allclose([*seen["log_probs"], *seen["values"][:, 0]], [*log_probs, *values[:, 0]], atol=1e-6)

    def check_buffer(callback):
        buffer = callback.model.rollout_buffer
        assert buffer is callback.locals["rollout_buffer"]
        assert buffer.full
        assert (buffer.rewards == buffer.observations + 10 * buffer.actions[..., 0]).all()
        assert (buffer.episode_starts == (buffer.observations == 0)).all()
        assert len(next(buffer.get()).returns) == 16

    callbacks = [Watcher(check_step), Spy(check_buffer, only_watches=True)]
    model = a3c(lambda: Clock(length=3, reward=lambda time, action: time + 10 * action), processes=processes)
    model.lr_schedule = lambda _: 0
    model.learn(64, callbacks)
    assert [len(callback.seen) for callback in callbacks] == [32, 4]


@pytest.mark.parametrize(
    ("space", "policy", "n_stack"),
    [
        (spaces.Dict(a=VECTOR, b=spaces.Discrete(3, start=-1)), "MultiInputPolicy", 0),
        (spaces.Tuple([VECTOR, spaces.Discrete(3)]), "MlpPolicy", 0),
        (spaces.Dict(a=VECTOR, b=IMAGE), "MultiInputPolicy", 2),
        (IMAGE, "CnnPolicy", 2),
    ],
    ids=["Dict", "Tuple", "stacked Dict", "stacked images"],
)
def test_observations_of_every_kind(space, policy, n_stack):
    env = make_envs([lambda: Probe(space, ending="truncated")] * 2)
    model = a3c(VecFrameStack(env, n_stack) if n_stack else env, policy)
    before, recorder = weights(model), Watcher(lambda callback: (callback.model._last_obs, callback.locals["new_obs"]))
    model.learn(16).learn(32, recorder)
    assert same(dict(leaves(recorder.seen[0][1])), dict(leaves(recorder.seen[1][0])))
    assert not same(weights(model), before)


@pytest.mark.parametrize("change", ["a setting", "what a schedule reads"])
def test_a_change_to_the_rate_holds(change):
    rate = SimpleNamespace(value=0.01)
    model = a3c(learning_rate=lambda _: rate.value)
    target = (model, "learning_rate", lambda _: 0) if change == "a setting" else (rate, "value", 0)
    callback = at_call(12, lambda _: setattr(*target) or weights(model), Watcher)
    with in_turn("changes a setting"):
        model.learn(320, callback)
    assert same(weights(model), callback.seen[11])
    assert model.num_timesteps == 2 * callback.n_calls == 320


def test_it_learns_from_changed_rewards():
    callback = Spy(lambda spy: np.negative(spy.model.rollout_buffer.rewards, spy.model.rollout_buffer.rewards))
    with in_turn("Spy"):
        model = a3c(lambda: Probe(length=1), learning_rate=0.03).learn(800, callback)
    assert not model.predict(np.arange(3), deterministic=True)[0].any()


def test_a_change_to_the_envs_holds():
    callback = at_call(4, lambda callback: callback.training_env.env_method("set_wrapper_attr", "length", 1), Watcher)
    recorder = Watcher(lambda callback: (callback.locals["dones"].all(), len(callback.model._last_obs)))
    with in_turn("uses the envs"):
        a3c().learn(64, [callback, recorder])
    assert recorder.seen[8:] == [(True, 2)] * 24


def test_an_evaluation_on_the_training_env():
    model = a3c()
    with in_turn("an EvalCallback uses the training envs"):
        model.learn(16, EvalCallback(model.get_env(), eval_freq=3, verbose=0))


def test_a_model_that_a_callback_saves_begins_new_episodes(tmp_path):
    model = a3c(lambda: Clock(length=50)).learn(64, CheckpointCallback(5, tmp_path))
    loaded = A3C.load(tmp_path / "rl_model_10_steps", model.get_env(), force_reset=False)
    assert loaded.learn(16, reset_num_timesteps=False)._last_obs.sum() == 16


@either_way
def test_an_endless_run_that_was_stopped_goes_on_in_processes(processes):
    model = a3c(lambda: Signed(Clock(length=5)))
    model.processes = processes
    model.learn(np.inf, Watcher(stop_at=11))
    assert model.num_timesteps == 22
    model.processes = True
    recorder = Watcher(lambda callback: (callback.locals["new_obs"] == (callback.model._last_obs + 1) % 5).all())
    model.learn(32, recorder, reset_num_timesteps=False)
    assert recorder.seen == [True] * 16
