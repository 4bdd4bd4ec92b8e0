import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ac_family.adapters.single import GymEnvAdapter


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Blackjack-v1", "Taxi-v4"])
def test_it_returns_what_dummy_vec_env_returns(env_id):
    def history(env):
        env.seed(0)
        return [env.reset(), *(env.step(np.array([step % 2])) for step in range(210))]

    np.testing.assert_equal(history(GymEnvAdapter(gym.make(env_id))), history(DummyVecEnv([lambda: gym.make(env_id)])))


@pytest.mark.parametrize("count", [0, np.zeros(1)])
def test_an_info_that_the_env_reuses_is_copied(count):
    class Reusing(gym.Wrapper):
        def step(self, action):
            info["count"] += 1
            return *self.env.step(action)[:4], info

    info, env = {"count": count}, GymEnvAdapter(Reusing(gym.make("Taxi-v4")))
    env.reset()
    assert [step[3][0]["count"] for step in [env.step(np.zeros(1, int)) for _ in range(3)]] == [1, 2, 3]
