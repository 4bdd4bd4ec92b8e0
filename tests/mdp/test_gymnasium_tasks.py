"""Exact answers for Gymnasium's tasks and for trained models."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import wrappers
from gymnasium.envs.toy_text import FrozenLakeEnv
from stable_baselines3 import A2C, DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ac_family import NPG, MCPrediction
from sb3_ac_family.envs import ShortCorridorEnv
from sb3_ac_family.mdp import FiniteMDP, NeverEndsError, NoExactModelError, exact_return, optimal_return

HIT_BELOW_20 = np.indices((32, 11, 2))[0] < 20


@pytest.mark.parametrize(
    ("env_id", "options", "optimum"),
    [
        ("Blackjack-v1", {}, -0.043113),
        ("Blackjack-v1", {"sab": False}, -0.046556),
        ("FrozenLake-v1", {}, 0.74419),
        ("FrozenLake8x8-v1", {}, 0.91322),
        ("Taxi-v4", {}, 7.93),
        ("CliffWalking-v1", {}, -13),
        ("CliffWalking-v1", {"max_episode_steps": 5}, -5),
        ("ShortCorridor-v0", {}, -6 - 4 * 2**0.5),
        ("InfiniteVariance-v0", {}, 1),
        ("KakadeTwoState-v0", {}, 0.8 * 198 + 0.2 * 200),
    ],
)
def test_optimal_returns(env_id, options, optimum):
    assert optimal_return(gym.make(env_id, **options)) == pytest.approx(optimum, abs=1e-6)


@pytest.mark.parametrize(
    ("env_id", "gamma", "value"),
    [("FrozenLake-v1", 0.99, 0.74016), ("FrozenLake8x8-v1", 0.99, 0.86296), ("FrozenLake8x8-v1", 0.999, 0.88565)],
)
def test_stationary_policies_within_the_time_limit(env_id, gamma, value):
    lake = FiniteMDP.from_env(env_id)
    actions = lake.solve(gamma=gamma).actions
    assert lake.evaluate(actions, horizon=lake.time_limit).expected_return == pytest.approx(value, abs=1e-5)


def test_blackjack_strategy_and_example_5_4():
    blackjack = FiniteMDP.from_env("Blackjack-v1")
    lowest_stick = 12 + blackjack.solve().actions[12:22, 1:].argmin(axis=0)
    assert lowest_stick[:, 0].tolist() == [17, 13, 13, 12, 12, 12, 17, 17, 17, 17]
    assert lowest_stick[:, 1].tolist() == [19, 18, 18, 18, 18, 18, 18, 18, 19, 19]
    assert blackjack.evaluate(HIT_BELOW_20).state_values[13, 2, 1] == pytest.approx(-0.277204, abs=1e-6)
    assert blackjack.starting_at((13, 2, 1)).evaluate(HIT_BELOW_20).expected_return == pytest.approx(
        -0.277204, abs=1e-6
    )


@pytest.mark.parametrize(("options", "pays"), [({}, 1), ({"sab": False}, 1), ({"sab": False, "natural": True}, 1.5)])
def test_a_natural_against_an_ace_pays_as_in_gymnasium(options, pays):
    env = gym.make("Blackjack-v1", **options).unwrapped
    env.reset(seed=0)
    rewards = []
    for hidden in [*range(1, 11), 10, 10, 10] * 200:
        env.player, env.dealer = [1, 10], [1, hidden]
        rewards.append(env.step(0)[1])
    assert max(rewards) == pays
    assert FiniteMDP.from_env(env).solve().q[704, 0] == pytest.approx(np.mean(rewards), abs=0.02)


class OtherLake(FrozenLakeEnv):
    def step(self, action):
        return super().step(0)


class OtherCorridor(ShortCorridorEnv):
    def step(self, action):
        return super().step(0)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: "CartPole-v1", "CartPoleEnv"),
        (lambda: wrappers.TransformReward(gym.make("FrozenLake-v1"), lambda r: -r), "TransformReward"),
        (lambda: gym.make("Taxi-v4", fickle_passenger=True), "fickle"),
        (lambda: VecNormalize(make_vec_env("FrozenLake-v1"), norm_obs=False), "VecNormalize"),
        (OtherLake, "OtherLake"),
        (OtherCorridor, "OtherCorridor changes the rules of FiniteMDPEnv"),
    ],
)
def test_no_answer_is_given_for_a_task_that_may_differ(make, reason):
    assert optimal_return(make()) is None
    with pytest.raises(NoExactModelError, match=reason):
        FiniteMDP.from_env(make())


@pytest.mark.parametrize("algorithm", [A2C, NPG])
def test_the_exact_return_of_a_network(algorithm):
    model = algorithm("MlpPolicy", "ShortCorridor-v0", device="cpu")
    with th.no_grad():
        model.policy.action_net.weight.zero_()
        model.policy.action_net.bias[:] = th.tensor([0.3, 0.7]).log()
    assert exact_return(model, model.get_env(), deterministic=False) == pytest.approx((1.4 - 4) / (0.7 * 0.3))
    assert exact_return(model, "ShortCorridor-v0") == -1000


def test_the_exact_return_of_dqn_includes_its_epsilon():
    model = DQN("MlpPolicy", "ShortCorridor-v0", buffer_size=1, device="cpu")
    model.exploration_rate = 0.1
    expected = (-82.11, -44.21)[model.predict(0, deterministic=True)[0]]
    assert exact_return(model, "ShortCorridor-v0", deterministic=False) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(("algorithm", "wrap"), [(NPG, lambda env: env), (A2C, wrappers.FlattenObservation)])
def test_networks_on_blackjack(algorithm, wrap):
    env = wrap(gym.make("Blackjack-v1"))
    model = algorithm("MlpPolicy", env, seed=0, device="cpu")
    show = getattr(env, "observation", tuple)
    by_hand = FiniteMDP.from_env(env).evaluate(lambda hand: model.predict(show(hand), deterministic=True)[0])
    assert exact_return(model, env) == pytest.approx(by_hand.expected_return)


def test_exact_return_refuses_another_env_and_an_endless_policy():
    model = MCPrediction("TabularPolicy", "CliffWalking-v1", target_policy=np.full(48, 3))
    with pytest.raises(ValueError, match=r"Discrete\(48\).*Discrete\(16\)"):
        exact_return(model, "FrozenLake-v1")
    with pytest.raises(NeverEndsError, match="time limit"):
        exact_return(model, "CliffWalking-v1")


def test_a_time_limit_is_read_whether_or_not_the_zoo_has_replaced_its_class():
    from rl_zoo3.gym_patches import PatchedTimeLimit

    for kind in (PatchedTimeLimit, PatchedTimeLimit.__base__):
        assert FiniteMDP.from_env(kind(gym.make("CliffWalking-v1"), 7)).time_limit == 7
