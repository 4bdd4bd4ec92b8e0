"""The envs of the `EvalCallback`s, for the length of one call of `learn`.

An `EvalCallback` hands `predict` nothing but observations, and has no hook for an env's infos. So its `eval_env` is
replaced, inside a `with` block. That is the only change that this package makes to an object of the user's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_ac_family.adapters.base import shares_envs
from sb3_ac_family.adapters.choice import with_masks
from sb3_ac_family.adapters.vec_env import VecEnvAdapter
from sb3_ac_family.spaces.masks import option_counts

MOVES = ("reset", "step", "step_async", "step_wait")


class EnvProxy:
    """Passes for `env` in every way, and takes each attribute from the object that `source(name)` gives.

    A wrapper would not serve: SB3 compares the training env's wrappers with the evaluation's, type by type.
    """

    def __init__(self, env: VecEnv, source: Any) -> None:
        vars(self).update(_env=env, _source=source)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._env)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source(name), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._source(name), name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._env.__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self._env)


@contextmanager
def evaluations_adapted(callback: Any, training_env: VecEnv) -> Iterator[None]:
    """Within the block, evaluations keep to their masks, and tell of their resets if they use the training env."""
    held = {own: own.eval_env for own in callbacks_in(callback) if isinstance(own, EvalCallback)}
    adapted = {own: _adapted(env, training_env) for own, env in held.items()}
    try:
        for own, env in adapted.items():
            own.eval_env = env
        yield
    finally:
        for own, env in held.items():
            if own.eval_env is adapted[own]:  # The callback may have taken another meanwhile.
                own.eval_env = env


def _adapted(env: Any, training_env: VecEnv) -> Any:
    """SB3 wants the same wrappers on both envs, so `with_masks` shows on this one only if it does on the other."""
    inner = env.venv if type(env) is VecEnvAdapter else env
    if type(training_env) is VecEnvAdapter:
        return with_masks(inner)
    if not (option_counts(env.action_space) or shares_envs(env, training_env)):
        return inner
    adapter = with_masks(inner)
    return EnvProxy(inner, lambda name: adapter if name in MOVES else inner)


def callbacks_in(callback: Any) -> Iterator[Any]:
    """What was given to `learn` as its callback, and each callback inside that."""
    children = callback if isinstance(callback, list) else []
    if isinstance(callback, BaseCallback):
        children = [getattr(callback, name, None) for name in ("callbacks", "callback", "callback_on_new_best")]
    if not (callback is None or isinstance(callback, list)):
        yield callback
    for child in children:
        yield from callbacks_in(child)
