"""A setting, a weight or a reward that a callback or the user changes takes effect, or is refused by name."""

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize

from tests.contract.case import case_of, for_cases, from_rollouts, with_networks
from tests.probes import Recorder, same, snapshot, weights


class AtRolloutStart(BaseCallback):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def _on_rollout_start(self):
        self.change(self.model)

    def _on_step(self):
        return True


class Doubling(RolloutBuffer):
    def __init__(self, *args, factor=2, **kwargs):
        super().__init__(*args, **kwargs)
        self.factor = factor

    def compute_returns_and_advantage(self, last_values, dones):
        self.rewards *= self.factor
        super().compute_returns_and_advantage(last_values, dones)


OTHER_VALUES = {
    "policy_kwargs": {"net_arch": [3]}, "device": "meta", "learning_rate": 0.02, "max_grad_norm": 1e-3,
    "step_size": 0.01, "rollout_buffer_class": Doubling, "rollout_buffer_kwargs": {"gamma": 0.5}, "seed": 5,
    "action_noise": NormalActionNoise(np.zeros(1), np.ones(1)), "replay_buffer_class": ReplayBuffer,
    "replay_buffer_kwargs": {}, "target_policy": [0, 0, 0], "behavior_policy": [[0.2, 0.8]] * 3, "train_freq": 3,
    "max_episode_steps": 2, "sde_sample_freq": 2,
}  # fmt: skip


def another_value(name, value):
    if name in OTHER_VALUES:
        return OTHER_VALUES[name]
    if callable(value):
        return 0.9
    if value is None or isinstance(value, bool):
        return value is False
    return value // 2 or 2 if isinstance(value, int) else value / 2 or 0.3


@for_cases()
@pytest.mark.filterwarnings("ignore:No episode finished")
def test_every_setting_acts_as_if_it_had_been_given_to_the_constructor(case):
    def build(**given):
        sizes = {"policy_kwargs": {"net_arch": [4]}} if case.has_networks else {}
        return case.model(case.env(length=3, ending="truncated"), **sizes | given)

    for name in sorted(case.algorithm.keywords().keys() - {"verbose", "tensorboard_log", "stats_window_size"}):
        model = build()
        value = another_value(name, getattr(model, name))
        try:
            setattr(model, name, value)
        except ValueError as error:
            assert name in str(error)  # noqa: PT017 (a refusal by name keeps the contract too)
            continue
        assert name not in ("policy_kwargs", "device")
        wanted = build(**{name: value})
        if name == "seed":  # The weights had been drawn already.
            wanted.set_parameters(model.get_parameters())
        assert same(snapshot(model.learn(36)), snapshot(wanted.learn(36))), name


@for_cases()
def test_the_settings_of_the_log(case, tmp_path, capsys):
    model = case.model().learn(32)
    model.verbose, model.tensorboard_log, model.stats_window_size = 1, str(tmp_path), 2
    model.learn(32 if case.has_networks else 8, reset_num_timesteps=False, log_interval=1)
    model.dump_logs()
    assert "ep_rew_mean" in capsys.readouterr().out
    assert list(tmp_path.glob("*/events.*"))
    assert len(model.ep_info_buffer) == 2


def test_a_wrong_value_is_refused_as_it_is_assigned():
    model = case_of("NPG").model(gamma=0.5)
    with pytest.raises(ValueError, match=r"gamma.*1\.5"):
        model.learn(32, Recorder(lambda callback: setattr(callback.model, "gamma", 1.5)))
    assert model.gamma == 0.5


@for_cases()
def test_a_discount_set_in_a_callback(case):
    changed = case.model().learn(64, AtRolloutStart(lambda model: setattr(model, "gamma", 0.5)))
    assert same(weights(changed), weights(case.model(gamma=0.5).learn(64)))


@pytest.mark.parametrize("kind", [None, RolloutBuffer])
@pytest.mark.parametrize("name", ["gamma", "gae_lambda"])
@pytest.mark.parametrize("owner", [lambda model: model, lambda model: model.rollout_buffer], ids=["model", "buffer"])
def test_the_rollout_buffer_follows_a_change(kind, name, owner):
    case = case_of("NPG")
    changed = case.model(rollout_buffer_class=kind).learn(64, AtRolloutStart(lambda m: setattr(owner(m), name, 0.5)))
    assert same(weights(changed), weights(case.model(rollout_buffer_class=kind, **{name: 0.5}).learn(64)))


@pytest.mark.parametrize("n_steps", [4, 48])
def test_n_steps_changed_in_the_middle_of_a_rollout(n_steps):
    def learned(kind):
        model = case_of("NPG").model(rollout_buffer_class=kind).learn(64, Recorder(stop_at=10))
        model.n_steps = n_steps
        assert model.learn(1, reset_num_timesteps=False).num_timesteps == 10 + (4 if n_steps == 4 else 38)
        return model.policy.parameters_to_vector()

    np.testing.assert_allclose(learned(RolloutBuffer), learned(None), atol=2e-3)


def test_an_assigned_rollout_buffer_is_the_one_that_is_filled():
    model = case_of("NPG").model()
    model.n_steps = 16
    model.rollout_buffer = buffer = RolloutBuffer(16, model.observation_space, model.action_space, "cpu")
    assert model.learn(16).rollout_buffer is buffer
    assert buffer.full


def test_a_rollout_buffer_resized_as_sb3_scripts_do():
    model = case_of("NPG").model().learn(32)
    for n_steps in (8, 48):
        model.n_steps = model.rollout_buffer.buffer_size = n_steps
        model.rollout_buffer.reset()
        assert model.learn(1).num_timesteps == len(model.rollout_buffer.rewards) == n_steps


@for_cases()
def test_a_schedule_set_in_a_callback(case):
    def freeze(callback):
        callback.model.lr_schedule = lambda _: 0

    model = case.model()
    # NPG's rate is its critic's, and the actor-critic with traces has another for that.
    part = {"NPG": "value_net", "TDLambdaActorCritic": "action_net", "PathwisePG": "actor.mu"}
    module = model.policy.get_submodule(part.get(case.algorithm.__name__, ""))
    tensors = module.parameters if case.has_networks else lambda: [model.policy.state_dict()["q.value"]]
    before = [tensor.tolist() for tensor in tensors()]
    model.learn(64, Recorder(freeze))
    assert [tensor.tolist() for tensor in tensors()] == before
    model.lr_schedule = lambda _: 0.01
    model.learn(64)
    assert [tensor.tolist() for tensor in tensors()] != before


@with_networks
@pytest.mark.parametrize("method", ["set_parameters", "load_from_vector"])
def test_weights_set_in_a_callback(case, method):
    donor = case.model(seed=1)

    def transplant(model):
        if method == "set_parameters":
            model.set_parameters(donor.get_parameters())
        else:
            model.policy.load_from_vector(donor.policy.parameters_to_vector())

    wanted, changed = (case.model(case.env(reward=lambda observation, _: float(observation))) for _ in range(2))
    transplant(wanted)
    taken = Recorder(lambda callback: callback.n_calls == 1 and transplant(callback.model))
    start, end = donor.policy.parameters_to_vector(), changed.learn(64, taken).policy.parameters_to_vector()
    assert 0 < np.linalg.norm(end - start) < np.linalg.norm(end - case.model().policy.parameters_to_vector())
    early = case.model(case.env(reward=lambda observation, _: float(observation)))
    early.learn(64, AtRolloutStart(lambda model: model.num_timesteps == 0 and transplant(model)))
    assert same(weights(early), weights(wanted.learn(64)))


@for_cases()
@pytest.mark.parametrize("how", ["in place", "replaced"])
def test_rewards_changed_in_a_step(case, how):
    def add_bonus(callback):
        if how == "in place":
            callback.locals["rewards"] += 2
        else:
            callback.locals["rewards"] = callback.locals["rewards"] + 2

    changed = case.model(case.env(reward=lambda observation, _: observation)).learn(64, [Recorder(add_bonus)])
    assert same(weights(changed), weights(case.model(case.env(reward=lambda o, _: o + 2)).learn(64)))


@for_cases(lambda case: case.algorithm.keeps_raw_rewards)
def test_a_bonus_under_vec_normalize_is_kept_too(case):
    def learned(reward, callback=None):
        envs = VecNormalize(case.envs(1, reward=reward), norm_obs=False, norm_reward=False)
        return weights(case.model(envs).learn(64, callback))

    bonus = Recorder(lambda callback: callback.locals["rewards"].__iadd__(2))
    assert same(learned(lambda observation, _: observation, bonus), learned(lambda observation, _: observation + 2))


class AtRolloutEnd(AtRolloutStart):
    def _on_rollout_start(self):
        pass

    def _on_rollout_end(self):
        self.change(self.model)


@for_cases(lambda case: hasattr(case.algorithm, "rollout_buffer"))
def test_rewards_changed_at_the_end_of_a_rollout(case):
    model = case.model(case.env(reward=lambda observation, _: observation))
    try:
        model.learn(64, AtRolloutEnd(lambda model: model.rollout_buffer.rewards.__iadd__(2)))
    except ValueError as error:
        assert "rollout_buffer.rewards" in str(error)  # noqa: PT017 (a refusal by name keeps the contract too)
    else:
        assert same(weights(model), weights(case.model(case.env(reward=lambda o, _: o + 2)).learn(64)))


@from_rollouts
def test_advantages_changed_at_the_end_of_a_rollout(case):
    def flip(model):
        model.rollout_buffer.advantages *= -1

    env = case.env(spaces.Discrete(1), length=1)
    try:
        model = case.model(env).learn(128, AtRolloutEnd(flip))
    except ValueError as error:
        assert "advantages" in str(error)  # noqa: PT017 (a refusal by name keeps the contract too)
    else:
        assert model.predict(0, deterministic=True)[0] == 0
