"""Scripts and callbacks written for SB3 keep their meaning."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import A2C
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from tests.contract.case import case_of, for_cases, from_rollouts
from tests.probes import Recorder, same, weights

VECTOR = spaces.Box(-1, 1, (2,))
TASKS = {
    "Discrete": (spaces.Discrete(3), spaces.Discrete(2)),
    "Box": (VECTOR, spaces.Box(-2, 2, (2,))),
    "Dict": (spaces.Dict(a=VECTOR, b=spaces.Discrete(2)), spaces.MultiDiscrete([2, 3])),
}
BUFFER = ("observations", "actions", "rewards", "returns", "episode_starts", "values", "log_probs", "advantages")
LOCALS = ("obs_tensor", "actions", "clipped_actions", "values", "log_probs", "new_obs", "rewards", "dones")


def moves():
    return Recorder(lambda callback: (int(callback.model._last_obs[0]), int(callback.locals["new_obs"][0])))


@for_cases()
def test_last_obs_is_the_observation_that_was_acted_on(case):
    case.model(case.clock()).learn(32, recorder := moves())
    assert recorder.seen[:8] == [(0, 1), (1, 2), (2, 3), (3, 0)] * 2


def form(value):
    if isinstance(value, dict):
        return {key: form(part) for key, part in value.items()}
    return type(value), tuple(value.shape)


class Inspector(BaseCallback):
    """Asserts what holds under SB3's A2C, and keeps the types and shapes that it saw."""

    def _on_training_start(self):
        self.forms = {"at the start": [self.locals.get(name) for name in LOCALS]}

    def _on_step(self):
        if self.n_calls > 8:
            return True
        seen, buffer = self.locals.copy(), self.locals["rollout_buffer"]
        self.forms["locals"] = {name: form(seen[name]) for name in LOCALS}
        assert buffer.size() == buffer.pos == seen["n_steps"] == self.n_calls - 1
        assert not buffer.full
        with th.no_grad():
            values, log_probs, _ = self.model.policy.evaluate_actions(seen["obs_tensor"], th.as_tensor(seen["actions"]))
        np.testing.assert_allclose(seen["values"], values, atol=1e-5)
        np.testing.assert_allclose(seen["log_probs"], log_probs, atol=1e-5)
        return True

    def _on_rollout_end(self):
        buffer = self.model.rollout_buffer
        self.forms["buffer"] = {name: form(getattr(buffer, name))[1:] for name in BUFFER[2:]}
        assert buffer.full
        assert buffer.episode_starts[:7, 0].tolist() == [1, 0, 0, 1, 0, 0, 1]
        reference = RolloutBuffer(
            buffer.size(), VECTOR, VECTOR, "cpu", buffer.gae_lambda, buffer.gamma, self.model.n_envs
        )
        reference.rewards, reference.values = buffer.rewards, buffer.values
        reference.episode_starts = buffer.episode_starts
        for filled in (reference, buffer):
            filled.compute_returns_and_advantage(self.locals["values"], self.locals["dones"])
        np.testing.assert_allclose(buffer.advantages, reference.advantages, atol=1e-4)
        np.testing.assert_allclose(buffer.returns, reference.returns, atol=1e-4)
        self.forms["batch"] = form((batch := next(buffer.get(4)))._asdict())
        values, log_probs, _ = self.model.policy.evaluate_actions(batch.observations, batch.actions.squeeze(1))
        np.testing.assert_allclose(values.detach().ravel(), batch.old_values, atol=1e-5)
        np.testing.assert_allclose(log_probs.detach(), batch.old_log_prob, atol=1e-5)


@from_rollouts
@pytest.mark.parametrize("task", TASKS)
def test_the_locals_and_the_rollout_buffer_are_as_in_a2c(case, task):
    def inspected(build, budget=None):
        n_envs = 1 if case.algorithm.__name__ == "A3C" else 2
        envs = case.envs(n_envs, observation_space=TASKS[task][0], action_space=TASKS[task][1], length=3)
        model = build(envs)
        model.policy.value_net.weight.data.fill_(0.1)
        model.learn(budget or n_envs * model.n_steps, inspector := Inspector())
        return inspector.forms, model.n_steps

    policy = "MultiInputPolicy" if task == "Dict" else "MlpPolicy"
    if case.algorithm.__name__ == "TDLambdaActorCritic":  # Its weights change within a rollout.
        inspected(lambda envs: case.model(envs, policy, learning_rate=0, critic_learning_rate=0), budget=64)
        return
    forms, n_steps = inspected(lambda envs: case.model(envs, policy))
    assert forms == inspected(lambda envs: A2C(policy, envs, n_steps=n_steps, device="cpu"))[0]


@for_cases(lambda case: "rollout_buffer_class" in case.algorithm.keywords())
@pytest.mark.parametrize("task", TASKS)
def test_sb3s_own_buffer_class_gives_the_same_update(case, task):
    def learned(kind):
        env = case.env(*TASKS[task], length=3, ending="truncated")
        model = case.model(env, "MultiInputPolicy" if task == "Dict" else None, rollout_buffer_class=kind)
        return model.learn(2 * model.n_steps).policy.parameters_to_vector()

    kind = DictRolloutBuffer if task == "Dict" else RolloutBuffer
    np.testing.assert_allclose(learned(kind), learned(None), atol=2e-3)


@for_cases()
def test_an_endless_budget_and_no_limit_on_the_gradient(case):
    model = case.model()
    before = weights(model)
    assert model.learn(np.inf, Recorder(stop_at=70)).num_timesteps == 70
    assert not same(weights(model), before)
    if "max_grad_norm" in case.algorithm.keywords():
        assert same(*(weights(case.model(max_grad_norm=limit).learn(64)) for limit in (math.inf, None)))


@for_cases()
@pytest.mark.parametrize("saved", ["after learn", "in a callback"])
def test_going_on_after_load_without_a_reset(case, saved, tmp_path):
    model = case.model(case.clock())
    model.learn(64, [CheckpointCallback(34, str(tmp_path)), Recorder(stop_at=34)])
    if saved == "after learn":
        model.save(tmp_path / "rl_model_34_steps")
    loaded = case.algorithm.load(tmp_path / "rl_model_34_steps", model.get_env(), force_reset=False)
    before = weights(loaded)
    loaded.learn(64, recorder := moves(), reset_num_timesteps=False)
    assert recorder.seen[:3] == [(2, 3), (3, 0), (0, 1)]
    assert not same(weights(loaded), before)


@for_cases(lambda case: not case.has_networks)
def test_a_tables_action_can_be_given_to_the_env(case):
    env = gym.make("FrozenLake-v1")
    model = case.model("FrozenLake-v1")
    for deterministic in (True, False):
        env.step(model.predict(env.reset(seed=0)[0], deterministic=deterministic)[0])


@for_cases(lambda case: not case.has_networks)
def test_a_table_offers_no_replay_buffer_to_save(case):
    """The zoo's --save-replay-buffer, and SB3's callback, look for these before they save one."""
    model = case.model()
    assert not hasattr(model, "save_replay_buffer")
    assert getattr(model, "replay_buffer", None) is None


def test_a_dropped_replay_buffer_can_be_loaded_and_trained_on(tmp_path):
    model = case_of("PathwisePG").model().learn(32)
    model.save_replay_buffer(tmp_path / "buffer")
    model.replay_buffer, before = None, weights(model)
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer.size() == 32
    model.train(5)
    assert not same(weights(model), before)


@for_cases(lambda case: case.has_networks)
def test_weights_can_be_perturbed_and_averaged(case):
    model = case.model(case.env(VECTOR)).learn(32)
    entries = model.policy.state_dict()
    model.policy.load_state_dict({name: value + 0.01 * th.randn_like(value) for name, value in entries.items()})
    assert all(np.isfinite(value).all() for value in weights(model.learn(32)).values())


def test_a_small_replay_buffer_does_not_start_training_early():
    model = case_of("PathwisePG").model(buffer_size=16, learning_starts=40)
    model.learn(48, updates := Recorder(lambda callback: callback.model._n_updates))
    assert not any(updates.seen[:41])
    assert updates.seen[-1]


def test_replay_with_frames_stacked_outside_vec_normalize():
    case = case_of("PathwisePG")
    envs = case.envs(1, observation_space=VECTOR)
    model = case.model(VecFrameStack(VecNormalize(envs), 2)).learn(32)
    np.testing.assert_allclose(model.replay_buffer.observations[:4, 0, 2:], envs.get_attr("observations")[0][:4], 1e-4)
