"""The zoo's evaluations end, also on an env without a time limit."""

import argparse

import gymnasium as gym
import numpy as np
import optuna
import pytest
from gymnasium import spaces
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ac_family import register
from sb3_ac_family.envs.time_limit import ANY_TIME_LIMIT
from sb3_ac_family.zoo import ALGORITHMS
from tests.probes import Probe

register()


class Endless(Probe):
    """It fails where an evaluation would hang."""

    n_steps = 0

    def __init__(self, space):
        super().__init__(space, reward=lambda *_: 1, length=-1)

    def observe(self):
        self.n_steps += 1
        assert self.n_steps < 12_000, "the episode is never cut"
        self.observation = np.zeros(self.observation_space.shape, self.observation_space.dtype)[()]
        return self.observation


class Idle:
    def predict(self, observations, **_):
        return np.zeros(len(observations), int), None


@pytest.fixture
def manager(tmp_path, monkeypatch):
    for name, space in {"Finite-v0": spaces.Discrete(2), "Real-v0": spaces.Box(-1, 1, (1,))}.items():
        monkeypatch.setitem(gym.registry, name, gym.envs.registration.EnvSpec(name, Endless, kwargs={"space": space}))

    def manager(key, env_id, **options):
        made = ExperimentManager(argparse.Namespace(), key, env_id, str(tmp_path), verbose=0, **options)
        made.setup_experiment()
        return made

    return manager


@pytest.mark.parametrize("key", [*ALGORITHMS, "ppo_mask", "ppo"])
def test_our_keys_evaluate_with_a_limit_and_train_without(manager, key, tmp_path):
    (tmp_path / "own.yml").write_text(
        f"default: {{policy: {'Tabular' if key.startswith('mc') else 'Mlp'}Policy, n_timesteps: 9}}"
    )
    spec = gym.spec("Pendulum-v1" if key == "pathwise_pg" else "FrozenLake-v1")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spec, "max_episode_steps", None)
        made = manager(key, spec.id, config=str(tmp_path / "own.yml"))
        assert made.callbacks[-1].eval_env.env_is_wrapped(ANY_TIME_LIMIT) == [key != "ppo"]
        assert made.create_envs(1).env_is_wrapped(ANY_TIME_LIMIT) == [False]


@pytest.mark.parametrize(
    ("env_id", "options", "length"),
    [
        ("Finite-v0", {}, 1000),
        ("Real-v0", {}, 10_000),
        ("Finite-v0", {"eval_env_kwargs": {"max_episode_steps": 1100}}, 1100),
        *(
            ("Finite-v0", {"hyperparams": {"env_wrapper": {wrapper: {"max_episode_steps": 1200}}}}, 1200)
            for wrapper in ("sb3_ac_family.envs.ensure_time_limit", "gymnasium.wrappers.TimeLimit")
        ),
    ],
)
def test_where_an_episode_is_cut(manager, env_id, options, length):
    env = manager("npg", env_id, **options).callbacks[-1].eval_env
    assert evaluate_policy(Idle(), env, 1, return_episode_rewards=True) == ([length], [length])


def test_evaluation_is_on_the_entrys_task_with_the_envs_own_limit(manager, tmp_path):
    entry = "policy: MlpPolicy, n_timesteps: 9, env_kwargs: {map_name: 8x8, max_episode_steps: 7}"
    (tmp_path / "own.yml").write_text(f"default: {{{entry}}}")
    made = manager("npg", "FrozenLake-v1", config=str(tmp_path / "own.yml"))
    for env, limit in [(made.create_envs(1), 7), (made.callbacks[-1].eval_env, 100)]:
        assert (env.observation_space.n, env.get_attr("spec")[0].max_episode_steps) == (64, limit)


def test_a_trial_ends(manager):
    settings = {"n_envs": 1, "n_steps": 16}
    options = {"n_timesteps": 16, "n_eval_episodes": 1, "n_evaluations": 1, "hyperparams": settings}
    made = manager("npg", "Finite-v0", optimize_hyperparameters=True, **options)
    assert made.objective(optuna.create_study().ask()) == 1000
