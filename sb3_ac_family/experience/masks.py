"""Reading an env's action masks: Gymnasium's `info["action_mask"]`, and sb3-contrib's `env.action_masks()`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import repeat
from operator import contains
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, VectorEnv
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_ac_family.envs import GymVecEnv
from sb3_ac_family.envs.vectorized import BatchedVecEnv, Info
from sb3_ac_family.experience.last_observation import InWorker
from sb3_ac_family.experience.steps import BatchedStep, Step, is_bare
from sb3_ac_family.maths.arrays import Array, like, namespace, on_device, on_host, select
from sb3_ac_family.spaces.masks import MASKABLE, MaskLayout


class MaskReader:
    """Gives booleans with a row for each env, or None for no mask. Where an env has both kinds, both hold."""

    def __init__(self, env: VecEnv) -> None:
        self.env, self.layout, self._simulator = env, MaskLayout(env.action_space), env.unwrapped
        self._ask = _method_of(env, self.layout)

    def in_infos(self, infos: Sequence[dict[str, Any]]) -> np.ndarray | None:
        if not any(map(contains, infos, repeat("action_mask"))):
            return None
        return self.layout.from_each([info.get("action_mask") for info in infos])

    def after_reset(self) -> np.ndarray | None:
        return self.in_infos(self._simulator.reset_infos)

    def after(self, step: Step) -> Array | None:
        """What the infos allow next. After an episode's end, that is in the info of the reset."""
        if isinstance(step, BatchedStep):
            batch = step.batch
            masks = self._in_batch(batch.info)
            first = masks if batch.reset_info is batch.info else self._in_batch(batch.reset_info)
            if first is masks:
                return masks
            everything = namespace(step.ends).ones_like(first if masks is None else masks)
            return select(step.ends, *(everything if rows is None else rows for rows in (first, masks)))
        infos = step.infos()
        if np.count_nonzero(step.dones):
            infos = [self._simulator.reset_infos[env] if done else infos[env] for env, done in enumerate(step.dones)]
        return self.in_infos(infos)

    def replaced(self, masks: np.ndarray | None, envs: np.ndarray, infos: Sequence[dict[str, Any]]) -> Array | None:
        """`masks`, with those of `infos` for the envs that have been restarted."""
        new = self.in_infos(infos)
        if masks is None and new is None:
            return None
        masks = np.ones((self.env.num_envs, self.layout.width), bool) if masks is None else masks.copy()
        masks[envs] = True if new is None else new
        return masks

    def _in_batch(self, info: Info) -> Array | None:
        if (masks := info.get("action_mask")) is None:
            return None
        if getattr(masks, "dtype", None) == np.dtype(object):
            return self.layout.from_each(list(masks))
        masks = self.layout.rows(masks, self.env.num_envs)
        return masks | ~info["_action_mask"][:, None] if "_action_mask" in info else masks

    def present(self, from_infos: Array | None, device: Any = None) -> Array | None:
        """The masks for the next actions, as tensors if there is a `device`."""
        if from_infos is None and self._ask is None:
            return None
        given = [masks for masks in (from_infos, self._ask and self._ask()) if masks is not None]
        given = [on_host(masks) if device is None else on_device(masks, device) for masks in given]
        masks = given[0] if len(given) == 1 else given[0] & given[1]
        if isinstance(self._simulator, BatchedVecEnv) and (resting := self._simulator.resting) is not None:
            masks = masks | like(resting, masks)[:, None]  # An episode's last state need allow nothing.
        return masks


def _method_of(env: VecEnv, layout: MaskLayout) -> Callable[[], Array] | None:
    if isinstance(env, GymVecEnv) and is_bare(env) and env.masks_at_once:
        return lambda: layout.rows(env.masks_at_once(), env.num_envs)
    with suppress(NotImplementedError):  # A hand-written VecEnv may leave out what SB3's own algorithms never call.
        if env.has_attr("action_masks") and _is_method(env):
            return lambda: layout.from_each(env.env_method("action_masks"))
    if callable(own := getattr(env, "action_masks", None)):
        return lambda: layout.rows(own(), env.num_envs)
    return None


def _is_method(env: VecEnv) -> bool:
    """To fetch `action_masks` from another process would pickle its env, so that process is asked."""
    simulator = env.unwrapped
    if isinstance(simulator, SubprocVecEnv):
        simulator.set_attr("has_mask_method", InWorker(_has_mask_method), 0)
        return simulator.get_attr("has_mask_method", 0)[0]
    if isinstance(simulator, GymVecEnv) and isinstance(simulator.vector_env.unwrapped, AsyncVectorEnv):
        return True  # It calls what can be called.
    return callable(env.get_attr("action_masks", 0)[0])


def _has_mask_method(env: gym.Env) -> bool:
    return callable(env.get_wrapper_attr("action_masks"))


# A loop that was written without masks passes only observations from the env to `predict`. These take the masks along.


class CarriesMasks:
    read_masks: Callable[[], np.ndarray | None] | None = None

    def __getstate__(self) -> None:
        """A copy has only the observations."""


class ArrayWithMasks(CarriesMasks, np.ndarray): ...


class DictWithMasks(CarriesMasks, dict): ...


class TupleWithMasks(CarriesMasks, tuple): ...


@dataclass
class StandIn:
    """Takes the place of a method of `env`. A copy or a pickle of the env gets the plain method back."""

    env: VecEnv
    name: str
    function: Callable[[], Any]

    def __call__(self) -> Any:
        return self.function()

    def __reduce__(self) -> tuple:
        return getattr, (self.env, self.name)


def attached_masks(observations: Any) -> np.ndarray | None:
    return observations.read_masks() if isinstance(observations, CarriesMasks) and observations.read_masks else None


def attach_masks(env: VecEnv) -> Callable[[], None]:
    """Have the observations of `env` carry their masks. Returns a function that undoes it.

    The masks are read only if they are asked for, so to an algorithm that knows none, nothing changes.
    """
    if not isinstance(env.action_space, MASKABLE):
        return lambda: None
    reader, step, reset = cache(lambda: MaskReader(env)), env.step_wait, env.reset
    own: dict[str, Any] = {name: vars(env)[name] for name in ("step_wait", "reset") if name in vars(env)}

    def carrying(observations: Any, from_infos: Callable[[], np.ndarray | None]) -> Any:
        if isinstance(observations, np.ndarray):
            observations = observations.view(ArrayWithMasks)
        else:
            observations = (DictWithMasks if isinstance(observations, dict) else TupleWithMasks)(observations)
        observations.read_masks = lambda: reader().present(from_infos())
        return observations

    def step_wait() -> tuple:
        answer = step()
        return carrying(answer[0], lambda: reader().after(Step(*answer))), *answer[1:]

    def undo() -> None:
        del vars(env)["step_wait"], vars(env)["reset"]
        vars(env).update(own)

    vars(env)["step_wait"] = StandIn(env, "step_wait", step_wait)
    vars(env)["reset"] = StandIn(env, "reset", lambda: carrying(reset(), lambda: reader().after_reset()))
    return undo


def with_masks(env: gym.Env | VectorEnv | VecEnv) -> VecEnv:
    """The env as a `VecEnv` whose observations bring their action masks along to `predict`.

    SB3's plain `evaluate_policy` then keeps to the masks. Apply it last, outside any other wrapper.
    """
    if isinstance(env, VectorEnv):
        env = GymVecEnv(env)
    elif isinstance(single := env, gym.Env):
        env = DummyVecEnv([lambda: single if is_wrapped(single, Monitor) else Monitor(single)])
    attach_masks(env)  # type: ignore[arg-type]
    return env  # type: ignore[return-value]


@contextmanager
def evaluations_masked(callback: BaseCallback) -> Iterator[None]:
    """Within the block, the envs of the `EvalCallback`s in `callback` hand their masks on."""
    envs = {id(env): env for env in _evaluation_envs(callback)}
    undoings = list(map(attach_masks, envs.values()))
    try:
        yield
    finally:
        for undo in undoings:
            undo()


def _evaluation_envs(callback: Any) -> Iterator[VecEnv]:
    if isinstance(callback, EvalCallback):
        yield callback.eval_env
    for child in (*getattr(callback, "callbacks", ()), getattr(callback, "callback", None)):
        if isinstance(child, BaseCallback):
            yield from _evaluation_envs(child)
