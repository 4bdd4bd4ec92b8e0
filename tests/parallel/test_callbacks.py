"""Callbacks see what the workers did. Those that only look keep the processes, and any change takes effect."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from sb3_ac_family import A3C
from tests.parallel.helpers import Signed, a3c, at_call, either_way, in_turn
from tests.probes import Clock, Probe, Recorder, leaves, same, weights

SCRIPTS_ENVS = []
VECTOR, IMAGE = spaces.Box(0, 1, (2,)), spaces.Box(0, 255, (36, 36, 1), np.uint8)


class Spy(BaseCallback):
    """Calls `at_end(self)` after each rollout."""

    def __init__(self, at_end):
        super().__init__()
        self.at_end, self.seen = at_end, []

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

    callbacks = [Recorder(check_step), Spy(check_buffer)]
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
    env = make_vec_env(lambda: Probe(space, ending="truncated"), 2)
    model = a3c(VecFrameStack(env, n_stack) if n_stack else env, policy)
    before, recorder = weights(model), Recorder(lambda callback: (callback.model._last_obs, callback.locals["new_obs"]))
    model.learn(16).learn(32, recorder)
    assert same(dict(leaves(recorder.seen[0][1])), dict(leaves(recorder.seen[1][0])))
    assert not same(weights(model), before)


def zero_weights(model):
    parameters = model.get_parameters()
    model.set_parameters(parameters | {"policy": {name: 0 * value for name, value in parameters["policy"].items()}})


FREEZES = {
    "lr_schedule": lambda model, rate: setattr(model, "lr_schedule", lambda _: 0),
    "a setting": lambda model, rate: setattr(model, "learning_rate", lambda _: 0),
    "what a schedule reads": lambda model, rate: setattr(rate, "value", 0),
    "the optimiser": lambda model, rate: model.policy.optimizer.param_groups[0].update(eps=np.inf),
    "set_parameters": lambda model, rate: zero_weights(model),
}


@pytest.mark.parametrize("change", FREEZES)
def test_a_change_to_the_model_holds(change):
    # With no rewards and weights of 0, there is no gradient either.
    rate, reward = SimpleNamespace(value=0.01), (lambda *_: 0) if change == "set_parameters" else None
    # Only a rate of 0 stops the standard units too.
    units = {"standardize": change not in ("the optimiser", "set_parameters")}
    model = a3c(lambda: Probe(reward=reward), learning_rate=lambda _: rate.value, ent_coef=0, policy_kwargs=units)
    callback = at_call(12, lambda callback: FREEZES[change](model, rate) or weights(model))
    with in_turn("changes the model"):
        model.learn(320, callback)
    assert same(weights(model), callback.seen[11])
    assert model.num_timesteps == 2 * callback.n_calls == 320


def test_a_new_rollout_length_holds():
    spy = Spy(lambda callback: len(callback.model.rollout_buffer.rewards))
    with in_turn("changes the model"):
        a3c().learn(64, [at_call(12, lambda callback: setattr(callback.model, "n_steps", 4)), spy])
    assert spy.seen == [8, 8, 4, 4, 4, 4]


@pytest.mark.parametrize("where", ["locals", "buffer", "advantages"])
def test_it_learns_from_changed_rewards(where):
    callback = {
        "locals": Recorder(lambda callback: np.negative(callback.locals["rewards"], callback.locals["rewards"])),
        "buffer": Spy(lambda spy: np.negative(spy.model.rollout_buffer.rewards, spy.model.rollout_buffer.rewards)),
        "advantages": Spy(
            lambda spy: setattr(spy.model.rollout_buffer, "advantages", 0.5 - spy.model.rollout_buffer.rewards)
        ),
    }[where]
    with in_turn("changes the rollout"):
        model = a3c(lambda: Probe(length=1), learning_rate=0.03).learn(800, callback)
    assert not model.predict(np.arange(3), deterministic=True)[0].any()


def test_changed_observations_are_noticed():
    with in_turn("changes the rollout"):
        a3c(lambda: Probe(VECTOR)).learn(64, Spy(lambda spy: spy.model.rollout_buffer.observations.fill(0)))


def test_a_change_to_the_envs_holds():
    callback = at_call(4, lambda callback: callback.training_env.env_method("set_wrapper_attr", "length", 1))
    recorder = Recorder(lambda callback: (callback.locals["dones"].all(), len(callback.model._last_obs)))
    with in_turn("uses the envs"):
        a3c().learn(64, [callback, recorder])
    assert recorder.seen[8:] == [(True, 2)] * 24


@pytest.mark.parametrize("way", ["closure", "global"])
def test_a_callback_that_holds_the_envs_itself(way):
    SCRIPTS_ENVS[:] = envs = [Probe(), Probe()]
    counts = {"closure": lambda _: len(envs[0].actions), "global": lambda _: len(SCRIPTS_ENVS[0].actions)}
    with in_turn("shares an object"):
        a3c(DummyVecEnv([lambda env=env: env for env in envs])).learn(64, recorder := Recorder(counts[way]))
    assert recorder.seen == list(range(1, 33))


def test_a_copy_made_in_a_callback_stands_alone():
    callback = at_call(4, lambda callback: copy.deepcopy(callback.model))
    with in_turn("uses the envs"):
        a3c("CartPole-v1").learn(32, callback)
    pickle.dumps(callback.seen[3].env.envs)
    assert callback.seen[3].learn(32).num_timesteps == 32


@either_way
def test_an_endless_run_that_was_stopped_goes_on_in_processes(processes):
    model = a3c(lambda: Signed(Clock(length=5)), processes=processes).learn(np.inf, Recorder(stop_at=11))
    assert model.num_timesteps == 22
    model.processes = True
    recorder = Recorder(lambda callback: (callback.locals["new_obs"] == (callback.model._last_obs + 1) % 5).all())
    model.learn(32, recorder, reset_num_timesteps=False)
    assert recorder.seen == [True] * 16
