"""How an algorithm joins the contract suite: a `Case` in the `CASES` of a `cases_*.py` file in this folder."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from tests.probes import Clock, Probe


@dataclass
class Case:
    algorithm: type
    settings: dict = field(default_factory=dict)
    """Small, quick hyperparameters under which 64 steps make several updates."""
    bandit_steps: int | None = 1500
    """Enough to solve a bandit with these settings. None for an algorithm that only predicts."""
    adapt: Callable = lambda env: env
    """Gives a `Probe` whatever else the algorithm needs of an env."""

    @property
    def has_networks(self):
        return "MlpPolicy" in self.algorithm.policy_aliases

    @property
    def policy(self):
        return "MlpPolicy" if self.has_networks else "TabularPolicy"

    def takes(self, action_space):
        return isinstance(action_space, self.algorithm.action_spaces)

    def env(self, observation_space=None, action_space=None, kind=Probe, **options):
        if action_space is None and not self.takes(spaces.Discrete(2)):
            action_space = spaces.Box(-1, 1, (1,))
        if observation_space is not None:
            options["observation_space"] = observation_space
        return self.adapt(kind(action_space=action_space, **options))

    def clock(self, **options):
        return self.env(kind=Clock, **options)

    def envs(self, n_envs, vec_env_cls=None, **options):
        return make_vec_env(lambda: self.env(**options), n_envs, vec_env_cls=vec_env_cls)

    def model(self, env=None, policy=None, **overrides):
        env = self.env() if env is None else env
        return self.algorithm(policy or self.policy, env, **{"seed": 0, **self.settings, **overrides})


def all_cases():
    files = sorted(Path(__file__).parent.glob("cases_*.py"))
    return [case for file in files for case in importlib.import_module(f"tests.contract.{file.stem}").CASES]


def for_cases(applies=lambda case: True):
    cases = [case for case in all_cases() if applies(case)]
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.algorithm.__name__)


def case_of(name):
    return next(case for case in all_cases() if case.algorithm.__name__ == name)


with_networks = for_cases(lambda case: case.has_networks)
from_rollouts = for_cases(lambda case: case.has_networks and issubclass(case.algorithm, OnPolicyAlgorithm))
each_policy_class = for_cases(lambda case: case.algorithm.__name__ in ("NPG", "QActorCritic"))
"""The other actor-critics have the policy class of NPG."""
