"""Reading the exact model out of a Gymnasium env."""

import dataclasses
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.envs.toy_text import BlackjackEnv, CliffWalkingEnv, FrozenLakeEnv, TaxiEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecCheckNan, VecEnv, VecMonitor

from sb3_ac_family.mdp.blackjack import blackjack_fields
from sb3_ac_family.mdp.outcomes import Outcomes

#: Wrappers that leave observations, actions, rewards and the ends of episodes as they are.
NEUTRAL_WRAPPERS = (
    Monitor,
    wrappers.HumanRendering,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo,
    wrappers.RenderCollection,
)
TOY_TEXT = (BlackjackEnv, CliffWalkingEnv, FrozenLakeEnv, TaxiEnv)
#: Matched by name, because importing rl_zoo3 replaces Gymnasium's `TimeLimit` class with `PatchedTimeLimit`.
TIME_LIMITS = ("gymnasium.wrappers.common.TimeLimit", "rl_zoo3.gym_patches.PatchedTimeLimit")


class NoExactModelError(ValueError):
    """The env's dynamics are not known exactly."""


def mdp_fields(env: Any) -> dict[str, Any]:
    """Unwrap an env, env id, `VecEnv` or `FiniteMDP`, and read the fields of its `FiniteMDP`."""
    if isinstance(env, str):
        with gym.make(env) as made:
            return mdp_fields(made)
    while isinstance(env, VecMonitor | VecCheckNan):
        env = env.venv
    if isinstance(env, DummyVecEnv):
        env = env.envs[0]
    limits = []
    while isinstance(env, gym.Wrapper):
        if f"{type(env).__module__}.{type(env).__name__}" in TIME_LIMITS:
            limits.append(vars(env)["_max_episode_steps"])
        elif not (isinstance(env, NEUTRAL_WRAPPERS) or type(env) is wrappers.FlattenObservation):
            raise NoExactModelError(f"The wrapper {type(env).__name__} may change the task. Pass the env without it.")
        env = env.env
    fields = _unwrapped_fields(env)
    fields["time_limit"] = min(filter(None, [*limits, fields.get("time_limit")]), default=None)
    return fields


def _unwrapped_fields(env: Any) -> dict[str, Any]:
    name = type(env).__name__
    mdp = getattr(env, "__dict__", {}).get("mdp", env)
    has_mdp = isinstance(getattr(mdp, "outcomes", None), Outcomes)
    if isinstance(env, gym.Env) and (has_mdp or isinstance(env, TOY_TEXT)):
        # A subclass that overrides step or reset may no longer follow the model that its base class gives.
        owners = [kind for kind in type(env).__mro__ if kind is not gym.Env and vars(kind).keys() & {"step", "reset"}]
        if len(owners) > 1:
            raise NoExactModelError(f"{name} changes the rules of {owners[-1].__name__}. Use FiniteMDP.from_arrays.")
    if has_mdp:
        return {field.name: getattr(mdp, field.name) for field in dataclasses.fields(mdp)}
    if isinstance(env, VecEnv):
        raise NoExactModelError(f"A {name} hides or may change its envs. Pass one of the envs, or its id.")
    if getattr(env, "fickle_passenger", False):
        raise NoExactModelError("Taxi's P leaves out the fickle passenger. Use fickle_passenger=False.")
    if isinstance(env, BlackjackEnv):
        fields = blackjack_fields(env.sab, env.natural)
    elif lists_its_transitions(env):
        fields = transition_fields(env)
    else:
        raise NoExactModelError(
            f"{name} has no exact model. That needs Blackjack, a simulated FiniteMDP, or Discrete spaces with "
            "`P` and `initial_state_distrib` as in Gymnasium's toy-text envs."
        )
    return fields | {"observation_space": env.observation_space, "action_space": env.action_space}


def lists_its_transitions(env: Any) -> bool:
    """Whether an unwrapped env follows the conventions of Gymnasium's toy-text envs."""
    return (
        hasattr(env, "P")
        and hasattr(env, "initial_state_distrib")
        and all(isinstance(space, spaces.Discrete) for space in (env.observation_space, env.action_space))
    )


def transition_fields(env: Any) -> dict[str, Any]:
    """The outcomes, start distribution and action masks that a toy-text env lists."""
    first_state, first_action = int(env.observation_space.start), int(env.action_space.start)
    states = range(env.observation_space.n)
    outcomes = Outcomes.from_rows(
        (state, action, chance, next_state - first_state, reward, terminated)
        for state in states
        for action in range(env.action_space.n)
        for chance, next_state, reward, terminated in env.P[state + first_state][action + first_action]
    )
    masks = np.array([env.action_mask(state) for state in states]) if isinstance(env, TaxiEnv) else None
    return {"outcomes": outcomes, "initial": env.initial_state_distrib, "action_masks": masks}
