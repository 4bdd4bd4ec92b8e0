"""Stand-ins with the interfaces of Isaac Lab 2.3 and later, mjlab 1.6, rsl_rl 6.1 and ManiSkill 3.0."""

from collections import UserDict
from types import SimpleNamespace
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ac_family import NPG, GymVecEnv

FREE = spaces.Box(-np.inf, np.inf, (1,))
pytestmark = pytest.mark.filterwarnings("ignore:The simulator gives no final_obs")


class Clocks:
    """Two envs that show their age, and write over their tensors. The first ends at 2, and the second is cut at 3."""

    num_envs, device, is_vector_env = 2, "cpu", True

    def __init__(self, final_obs=False, is_finite_horizon=False):
        self.cfg = SimpleNamespace(compute_final_obs=final_obs, is_finite_horizon=is_finite_horizon)
        self.ages, self.extras, self.groups = th.zeros(2), {}, {"policy": th.zeros(2, 1), "critic": th.zeros(2, 1)}

    def observe(self):
        self.groups["policy"][:, 0], self.groups["critic"][:, 0] = self.ages, -self.ages
        return self.groups

    def reset(self, *, seed=None, options=None):
        self.ages.zero_()
        return self.observe(), self.extras

    def step(self, actions):
        assert (actions.shape, actions.dtype) == ((2, 1), th.float32)
        self.ages += 1
        terminated, truncated = (self.ages == th.tensor(ages) for ages in ([2, 9], [9, 3]))
        if (ends := terminated | truncated).any():
            self.extras["log"] = {"Episode/tracking": th.tensor([1.0, 3.0]), "/falls": 7}
            if self.cfg.compute_final_obs:
                self.extras["final_obs"] = {key: part.clone() for key, part in self.observe().items()}
        self.ages[ends] = 0
        return self.observe(), th.ones(2), terminated, truncated, self.extras


class IsaacLab(Clocks, gym.Env):
    single_observation_space, single_action_space = spaces.Dict(policy=FREE, critic=FREE), FREE
    observation_space, action_space = batch_space(single_observation_space, 2), batch_space(FREE, 2)


class Mjlab(Clocks):
    """It is no `gym.Env`, and has classes of its own for spaces."""

    single_action_space = SimpleNamespace(shape=(1,), low=-np.inf, high=np.inf)
    single_observation_space = SimpleNamespace(spaces=dict.fromkeys(("policy", "critic"), single_action_space))
    unwrapped = property(lambda self: self)


class RslRl:
    """The bare interface, with no spaces and no reset. Its observations are a mapping that is no dict."""

    num_envs, num_actions, device = 2, 1, "cpu"

    def __init__(self, **options):
        self._clocks = Clocks(**options)

    def get_observations(self):
        return UserDict(self._clocks.observe())

    def step(self, actions):
        observations, rewards, terminated, truncated, extras = self._clocks.step(actions)
        return (
            UserDict(observations),
            rewards,
            (terminated | truncated).long(),
            extras | {"time_outs": truncated.float()},
        )


KINDS = [IsaacLab, lambda **options: gym.wrappers.OrderEnforcing(IsaacLab(**options)), Mjlab, RslRl]


@pytest.mark.parametrize("make", KINDS)
@pytest.mark.parametrize("final_obs", [False, True])
def test_each_is_a_batch_whose_time_limits_bootstrap(make, final_obs):
    model = NPG("MultiInputPolicy", make(final_obs=final_obs), n_steps=6).learn(12, log_interval=None)
    steps = model.trajectory
    assert steps.observations["policy"][..., 0].T.tolist() == [[0, 1] * 3, [0, 1, 2] * 2]
    assert (steps.terminated.T.tolist(), steps.truncated.T.tolist()) == (
        [[0, 1] * 3, [0] * 6],
        [[0] * 6, [0, 0, 1] * 2],
    )
    assert steps.cut_observations()["critic"].ravel().tolist() == [-2 - final_obs] * 2
    assert {key: model.logger.name_to_value[f"env/{key}"] for key in ("Episode/tracking", "falls")} == {
        "Episode/tracking": 2,
        "falls": 7,
    }
    assert evaluate_policy(model, GymVecEnv(make()), 4)[0] == 2.5


@pytest.mark.parametrize("make", KINDS)
def test_the_critic_group_never_reaches_the_actor(make, tmp_path):
    NPG("MultiInputPolicy", make(), n_steps=6).learn(36).save(tmp_path / "model")
    model, own = NPG.load(tmp_path / "model"), {"policy": th.ones(2, 1)}
    both = own | {"critic": th.tensor([[0.0], [-2.0]])}
    np.testing.assert_array_equal(*(model.predict(one, deterministic=True)[0] for one in (own, both)))
    assert model.policy.predict_values(model.policy.obs_to_tensor(both)[0]).std() > 0


def test_a_missing_last_observation_is_told_once_and_a_finite_horizon_is_an_end():
    with pytest.warns(UserWarning, match="one step earlier") as told:
        NPG("MultiInputPolicy", IsaacLab(), n_steps=6).learn(36)
    assert len(told) == 1
    assert not NPG("MultiInputPolicy", IsaacLab(is_finite_horizon=True), n_steps=6).learn(12).trajectory.truncated.any()


class ManiSkillTask(Clocks, gym.Env):
    is_vector_env, difficulty = False, 3
    single_observation_space = single_action_space = FREE
    observation_space = action_space = batch_space(FREE, 2)


class ManiSkillVectorEnv(VectorEnv):
    metadata: ClassVar = {"autoreset_mode": AutoresetMode.SAME_STEP}
    num_envs, single_observation_space, single_action_space = 2, FREE, FREE
    unwrapped = property(lambda self: self._env)

    def __init__(self):
        self._env = ManiSkillTask(final_obs=True)

    def reset(self, *, seed=None, options=None):
        return self._env.reset()[0]["policy"], {}

    def step(self, actions):
        observations, rewards, terminated, truncated, extras = self._env.step(actions)
        info = {"success": terminated}
        if (ends := terminated | truncated).any():
            last = extras["final_obs"]["policy"]
            info = {"success": ends & False, "final_observation": last, "final_info": info, "_final_info": ends}
        return observations["policy"], rewards, terminated, truncated, info

    def get_attr(self, name):
        raise RuntimeError("It has no such method")


def test_maniskills_attributes_and_successes():
    model = NPG("MlpPolicy", ManiSkillVectorEnv(), n_steps=6).learn(12)
    assert not model.env.has_attr("nothing")
    assert model.env.get_attr("difficulty") == [3, 3]
    assert sorted(model.ep_success_buffer) == [0, 0, 1, 1, 1]
    with pytest.raises(ValueError, match="use ManiSkillVectorEnv"):
        NPG("MlpPolicy", ManiSkillTask())
