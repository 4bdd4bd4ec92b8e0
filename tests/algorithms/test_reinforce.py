import gymnasium as gym
import numpy as np
import pytest
from scipy.special import softmax
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv

from examples import reinforce_pixels
from sb3_ac_family import A3C, NPG, REINFORCE, QActorCritic, TDLambdaActorCritic
from sb3_ac_family.algorithms import reinforce
from sb3_ac_family.envs import FiniteMDPVecEnv
from tests.algorithms.recording import FROZEN_TABLE, ascents
from tests.networks import plain
from tests.probes import Clock, Probe, Recorder, set_table


def weights_by_step(model):
    """Ψ at each state of a Clock, summed over the run: with two equal actions each score is ±½."""
    return 2 * np.abs(ascents(model, model.policy.action_net)[:, :, 0]).sum(0) * model.n_steps


def frozen(env, **options):
    model = REINFORCE(
        "MlpPolicy", env, gamma=0.5, normalize_advantage=False, seed=0, policy_kwargs=FROZEN_TABLE, **options
    )
    set_table(model.policy.action_net, np.zeros((env.length + 1, 2)))
    return model


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"baseline": False}, [1.75, 1.5, 1]),
        ({"baseline": False, "return_to_go": False}, [1.75] * 3),
        ({"baseline": False, "discount_weights": True}, [1.75, 0.75, 0.25]),
        ({"learned_baseline": False}, [1 / 3, 1 / 12, 5 / 12]),
        ({}, [1.25, 1.25, 0.875]),
    ],
)
def test_weights_of_an_episode_longer_than_the_rollout(options, expected):
    model = frozen(Clock(length=3), n_steps=1, **options)
    set_table(model.policy.value_net, [0.5, 0.25, 0.125, 100])
    np.testing.assert_allclose(weights_by_step(model.learn(3))[:3], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("ending", "options", "expected"),
    [("truncated", {}, 6), ("both", {}, 1), ("truncated", {"bootstrap_truncated": False}, 1)],
)
def test_time_limits(ending, options, expected):
    model = frozen(Clock(length=1, ending=ending), n_steps=1, **options)
    set_table(model.policy.value_net, [0, 10])
    assert weights_by_step(model.learn(1))[0] == pytest.approx(expected)
    assert model.rollout_buffer.rewards[0, 0] == 1


def test_an_episode_survives_a_stop_but_not_a_reset():
    resumed = frozen(Clock(length=3), n_steps=1, baseline=False)
    resumed.learn(9, Recorder(stop_at=2)).learn(1, reset_num_timesteps=False)
    reset = frozen(Clock(length=3), n_steps=1, baseline=False)
    reset.learn(9, Recorder(stop_at=2)).learn(3)
    for model in (resumed, reset):
        np.testing.assert_allclose(weights_by_step(model), [1.75, 1.5, 1, 0])


def test_a_long_episode_is_cut_as_by_a_time_limit(monkeypatch):
    monkeypatch.setattr(reinforce, "SHORTEST_CUT", 3)
    monkeypatch.setattr(reinforce, "HORIZONS", 1)
    seen = []
    monkeypatch.setattr(REINFORCE, "update", lambda self, episodes: seen.append(episodes) or {})
    envs = [lambda: Clock(length=9), lambda: gym.wrappers.TimeLimit(Clock(length=9), 2), lambda: Clock(length=9)]
    REINFORCE("MlpPolicy", DummyVecEnv(envs), gamma=0.5, n_steps=2).learn(12)
    episodes = seen[1]
    assert episodes.envs.tolist() == [0] * 4 + [1] * 2 + [2] * 4
    assert episodes.ends.tolist() == np.flatnonzero(episodes.cut).tolist() == [3, 5, 9]
    assert np.ravel(episodes.cut_at).tolist() == [4, 2, 4]


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
def test_it_learns_a_task_without_end(policy):
    class Endless(gym.Env):
        observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

        def reset(self, **_):
            return 0, {}

        def step(self, action):
            return 0, float(action), False, False, {}

    model = REINFORCE(policy, Endless(), gamma=0.5, learning_rate=0.01, n_steps=500, seed=0).learn(21_000)
    assert model._n_updates == 10
    assert model.action_probabilities(0)[1] > 0.7
    assert sum(len(steps["last"]) for steps in model._assembler._held) == 1000


@pytest.mark.parametrize(
    "options", [{"bootstrap_truncated": True, "baseline": False}, {"discount_weights": True, "return_to_go": False}]
)
def test_combinations_without_meaning(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        REINFORCE("MlpPolicy", Probe(), **options)


def test_finds_the_best_random_policy_in_the_short_corridor():
    env = FiniteMDPVecEnv("ShortCorridor-v0", 64)
    model = REINFORCE(
        "MlpPolicy", env, n_steps=64, gamma=1, learning_rate="lin_0.05", seed=0, policy_kwargs=plain(net_arch=[])
    )
    set_table(model.policy.action_net, [[1.0, -1.0]])
    model.learn(600_000)
    assert softmax(model.policy.networks().actor(np.zeros(1, int))[0])[1] == pytest.approx(2 - np.sqrt(2), abs=0.03)


def test_learns_from_pixels():
    assert reinforce_pixels.main() >= 0.95


@pytest.mark.parametrize("algorithm", [REINFORCE, QActorCritic, TDLambdaActorCritic, A3C, NPG])
def test_the_entropy_bonus_alone_evens_out_the_policy(algorithm):
    options = {} if algorithm is TDLambdaActorCritic else {"n_steps": 8, "entropy_floor": 0}
    options |= {"target_kl": 0.01, "cg_damping": 0.1} if algorithm is NPG else {}  # Longer steps would pass even.
    model = algorithm(
        "MlpPolicy", Probe(reward=lambda *_: 0.0), ent_coef=0.1, seed=0, policy_kwargs=plain(net_arch=[]), **options
    )
    set_table(model.policy.action_net, [[2, 0]] * 3)
    gaps = -np.diff(model.learn(64).policy.networks().actor(np.arange(3)))
    assert ((gaps > 0) & (gaps < 1.999)).all()


@pytest.mark.parametrize(
    ("algorithm", "steps"),
    [(REINFORCE, 60_000), (QActorCritic, 40_000), (A3C, 40_000), (TDLambdaActorCritic, 20_000)],
)
def test_the_defaults_learn_cartpole(algorithm, steps):
    model = algorithm("MlpPolicy", "CartPole-v1", seed=0).learn(steps)
    assert evaluate_policy(model, make_vec_env("CartPole-v1", 10, seed=1000), 10)[0] >= 150  # At random it is 22.
