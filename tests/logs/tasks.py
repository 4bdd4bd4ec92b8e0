"""Logs of finite MDPs, drawn for all episodes at once."""

import numpy as np
import pandas as pd

from sb3_ac_family.envs.sampling import Sampler
from sb3_ac_family.mdp import FiniteMDP


def play(mdp, behavior, n_episodes, seed, horizon=None):
    """`behavior` has a row for each state. Episodes are truncated at `horizon`."""
    rng, sampler, steps = np.random.default_rng([seed, 2]), Sampler(mdp), []
    episodes, states = np.arange(n_episodes), sampler.start(rng.random(n_episodes))
    while len(episodes):
        actions = (behavior[states].cumsum(axis=1) > rng.random((len(states), 1))).argmax(axis=1)
        drawn = sampler.outcome(states, actions, rng.random(len(states)))
        following, terminated = mdp.outcomes.next_state[drawn], mdp.outcomes.terminated[drawn]
        truncated = ~terminated & (len(steps) + 1 == horizon)
        rewards, chances = mdp.outcomes.reward[drawn], behavior[states, actions]
        steps.append((episodes, states, actions, rewards, chances, truncated, following))
        episodes, states = episodes[~terminated & ~truncated], following[~terminated & ~truncated]
    columns = [np.concatenate(column) for column in zip(*steps, strict=True)]
    order = np.argsort(columns[0], kind="stable")
    names = ["episode", "observation", "action", "reward", "probability", "truncated", "next_observation"]
    return pd.DataFrame({name: column[order] for name, column in zip(names, columns, strict=True)})


def continuing(seed, n_states=5, n_actions=3, deterministic=False, rare_rewards=False):
    """A random task whose episodes never end by themselves."""
    rng = np.random.default_rng(seed)
    transitions = rng.dirichlet(np.full(n_states, 0.5), (n_states, n_actions))
    rewards = rng.normal(1, 1, (n_states, n_actions, 1)) + rng.normal(0, 0.5, transitions.shape)
    if rare_rewards:
        rewards = 1.0 * (transitions < 0.05)
    if deterministic:
        return FiniteMDP.from_arrays(np.eye(n_states)[transitions.argmax(axis=2)], rewards, terminal=[])
    return FiniteMDP.from_arrays(transitions, rewards, initial=np.full(n_states, 1 / n_states), terminal=[])


def policies(seed, mdp, distance):
    """A random behaviour, and a target that takes the best action this often and otherwise follows the behaviour."""
    shape = (mdp.n_states, mdp.n_actions)
    behavior = 0.5 * np.random.default_rng([seed, 1]).dirichlet(np.ones(shape[1]), shape[0]) + 0.5 / shape[1]
    return behavior, (1 - distance) * behavior + distance * mdp.solve(gamma=0.9).policy


def uniform(mdp):
    return np.full((mdp.n_states, mdp.n_actions), 1 / mdp.n_actions)


def bandit_log(actions, rewards, probabilities, observations=0):
    columns = {"observation": observations, "action": actions, "reward": rewards, "probability": probabilities}
    return pd.DataFrame({"episode": np.arange(len(actions))} | columns)
