"""Scoring a policy on episodes that are the same for every algorithm."""

import numpy as np
from stable_baselines3.common.type_aliases import PolicyPredictor
from stable_baselines3.common.vec_env import VecEnv

from sb3_ac_family.adapters.masks import attached_masks
from sb3_ac_family.compare.experiments import Run
from sb3_ac_family.core.algorithm import FamilyAlgorithm
from sb3_ac_family.mdp.policies import takes_masks


def play_episodes(model: PolicyPredictor, env: VecEnv, run: Run, *, by_totals: bool = False) -> np.ndarray:
    """Play the run's episodes, each from a seed of its own, and return a row of returns and a row of lengths.

    SB3's `evaluate_policy` seeds only an env's first episode, so later starts would depend on the policy.

    Args:
        by_totals: An end counts only with an episode's totals. A lost life has none, nor has an agent's first entry.
    """
    n_episodes = run.experiment.task.eval_episodes
    rounds = [_play_round(model, env, run, first, by_totals) for first in range(0, n_episodes, env.num_envs)]
    return np.hstack(rounds)[:, :n_episodes]


def _play_round(model: PolicyPredictor, env: VecEnv, run: Run, first: int, by_totals: bool) -> np.ndarray:
    task = run.experiment.task
    env.seed(run.evaluation_seed + first)
    observations, state = env.reset(), None
    returns, lengths = np.zeros(env.num_envs), np.zeros(env.num_envs, dtype=int)
    dones = np.ones(env.num_envs, dtype=bool)
    playing = first + np.arange(env.num_envs) < task.eval_episodes
    # This package's models read the attached masks themselves.
    is_masked = takes_masks(model) and not isinstance(model, FamilyAlgorithm)
    while playing.any():
        masks = {"action_masks": attached_masks(observations)} if is_masked else {}
        actions, state = model.predict(observations, state, dones, task.deterministic, **masks)  # type: ignore[arg-type]
        observations, rewards, dones, infos = env.step(actions)
        returns[playing] += rewards[playing]
        lengths[playing] += 1
        for index in np.flatnonzero(playing & dones):
            # Monitor sits inside the entry's wrappers, so its totals are in the env's own rewards and steps.
            if totals := infos[index].get("episode"):
                returns[index], lengths[index] = totals["r"], totals["l"]
            playing[index] = by_totals and not totals
    return np.array([returns, lengths])
