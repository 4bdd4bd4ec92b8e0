"""Reading an env's action masks: Gymnasium's `info["action_mask"]`, and sb3-contrib's `env.action_masks()`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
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
from sb3_ac_family.experience.stand_ins import StandIn, stand_down, stand_in
from sb3_ac_family.experience.steps import BatchedStep, Step, is_bare
from sb3_ac_family.maths.arrays import Array, like, namespace, on_device, on_host, select
from sb3_ac_family.spaces.masks import MASKABLE, MaskLayout


class MaskReader:
    """Gives booleans with a row for each env, or None for no mask. Where an env has both kinds, both hold."""

    def __init__(self, env: VecEnv) -> None:
        self.env, self.layout = env, MaskLayout(env.action_space)
        self._simulator: Any = env.unwrapped
        self._is_batched = isinstance(self._simulator, BatchedVecEnv)
        self._ask = _method_of(env, self.layout)

    def finds_any(self, infos: Sequence[dict[str, Any]]) -> bool:
        """Whether there may be masks after a step with these infos. It reads none."""
        return bool(self._ask) or any(map(contains, (*infos, *self._simulator.reset_infos), repeat("action_mask")))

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
        if self._ask is None and (from_infos is None or not self._is_batched):
            return from_infos
        given = [masks for masks in (from_infos, self._ask and self._ask()) if masks is not None]
        given = [on_host(masks) if device is None else on_device(masks, device) for masks in given]
        masks = given[0] if len(given) == 1 else given[0] & given[1]
        if self._is_batched and (resting := self._simulator.resting) is not None:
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
    """A copy, or anything computed from these observations, is of the plain kind."""

    read_masks: Callable[[], np.ndarray | None] | None = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (dict, (dict(self),)) if isinstance(self, dict) else (tuple, (tuple(self),))  # type: ignore[arg-type]


class ArrayWithMasks(CarriesMasks, np.ndarray):
    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return np.array(self)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array


class DictWithMasks(CarriesMasks, dict): ...


class TupleWithMasks(CarriesMasks, tuple): ...


def attached_masks(observations: Any) -> np.ndarray | None:
    return observations.read_masks() if isinstance(observations, CarriesMasks) and observations.read_masks else None


class MaskCarrier:
    """Stands in for an env's `reset` and `step_wait`. The observations of an env without masks stay as they are."""

    def __init__(self, env: VecEnv) -> None:
        self._env, self._n_moves = env, 0
        self._reader = cache(lambda: MaskReader(env))
        stand_in(env, reset=self._reset, step_wait=self._step_wait)

    def pause(self) -> None:
        """Leave the steps alone until the next reset."""
        self._n_moves += 1
        stand_down(self._env, "step_wait")

    def _reset(self, reset: Callable, *args: Any, **kwargs: Any) -> Any:
        stand_in(self._env, step_wait=self._step_wait)
        return self._carrying(reset(*args, **kwargs), (), MaskReader.after_reset)

    def _step_wait(self, step_wait: Callable) -> tuple:
        answer = step_wait()
        return self._carrying(answer[0], answer[3], lambda reader: reader.after(Step(*answer))), *answer[1:]

    def _carrying(self, observations: Any, infos: Sequence[Info], from_infos: Callable[[MaskReader], Any]) -> Any:
        self._n_moves = move = self._n_moves + 1
        if not (reader := self._reader()).finds_any(infos):
            return observations
        if isinstance(observations, np.ndarray):
            observations = observations.view(ArrayWithMasks)
        elif isinstance(observations, dict | tuple):
            observations = (DictWithMasks if isinstance(observations, dict) else TupleWithMasks)(observations)
        else:
            return observations
        # Once the env has moved on, it would answer with the masks of another state.
        observations.read_masks = cache(lambda: reader.present(from_infos(reader)) if move == self._n_moves else None)
        return observations


def attach_masks(env: VecEnv | None) -> Callable[[], None]:
    """Have the observations of `env` carry their masks, unless they already do. Returns a function that undoes it.

    The masks are read only if they are asked for, so to an algorithm that knows none, nothing changes.
    """
    if not isinstance(getattr(env, "action_space", None), MASKABLE) or _carrier_of(env):
        return lambda: None
    MaskCarrier(env)  # type: ignore[arg-type]
    return lambda: stand_down(env, "reset", "step_wait")


def pause_masks(env: Any) -> None:
    """Have every layer of `env` step at its full speed, until it is reset. An evaluation begins with a reset."""
    while env is not None:
        if carrier := _carrier_of(env):
            carrier.pause()
        env = vars(env).get("venv")


def _carrier_of(env: Any) -> MaskCarrier | None:
    return reset.function.__self__ if isinstance(reset := vars(env).get("reset"), StandIn) else None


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
