"""The adapter for SB3's `VecEnv`s, with any wrappers."""

import inspect
import warnings
from functools import cached_property
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecTransposeImage,
    unwrap_vec_normalize,
)

from sb3_ac_family.adapters.base import Adapter, innermost
from sb3_ac_family.adapters.batched import BatchedVecEnv
from sb3_ac_family.adapters.masks import plain
from sb3_ac_family.adapters.single import step_in_turn
from sb3_ac_family.adapters.step import Infos, Step, require_one_reward, step_of
from sb3_ac_family.maths.arrays import Array, copied, equal, leaves, on_host, select, take

NUMPYS_COMPLAINTS = (
    "converted to Python scalars",
    "an array element with a sequence",
    "must be a string or a real number",
)
SUSPICIOUS_RESETS = 3
REUSED_ARRAYS = (
    "SB3's VecEnvs reset an env before they copy its last observation, so a time limit would bootstrap from the next "
    "episode's first. Have the env return a new array from reset, or wrap it in "
    "gymnasium.wrappers.TransformObservation(env, copy.deepcopy, None)."
)


class VecEnvAdapter(Adapter, VecEnvWrapper):
    """Reads SB3's dicts. It changes nothing in `venv`, and its observations always bring their masks along."""

    _has_masks = True
    _earlier_reset_infos: Infos = ()

    def __init__(self, venv: VecEnv) -> None:
        # SB3's constructor asks the envs for their render mode, which not every VecEnv that PPO trains on can answer.
        self.venv, self.class_attributes = venv, dict(inspect.getmembers(type(self)))
        self.num_envs, self.observation_space, self.action_space = (
            venv.num_envs,
            venv.observation_space,
            venv.action_space,
        )
        self.render_mode, self.metadata = getattr(venv, "render_mode", None), getattr(venv, "metadata", {})
        self._innermost = innermost(venv)
        self._simulator = self._innermost if isinstance(self._innermost, BatchedVecEnv) else None
        self._is_bare = type(venv) is DummyVecEnv and steps_as(venv, DummyVecEnv)
        self._reuse = ReuseCheck(self._innermost)

    def _begin(self) -> Any:
        return plain(self.venv.reset())

    def _step(self, actions: np.ndarray) -> tuple:
        return self.venv.step(actions)

    def _advance(self, actions: Array) -> Step:
        self._earlier_reset_infos = tuple(self._reset_infos())
        try:
            if self._is_bare:
                return step_in_turn(self.venv, actions)  # type: ignore[arg-type]
            own = np.array(actions) if isinstance(actions, np.ndarray) else actions  # An env may edit it in place.
            observations, rewards, dones, infos = self._step(own)
        except (TypeError, ValueError) as error:
            if any(text in str(error) for text in NUMPYS_COMPLAINTS):  # From inside SB3's `Monitor` or `DummyVecEnv`.
                error.add_note("If this is about the env's reward: that must be one number, not an array.")
            raise
        if rewards.ndim != 1:
            rewards = require_one_reward(rewards, self.num_envs)
        step = step_of(plain(observations), rewards, np.asarray(dones, bool), infos)
        self._reuse.check(step)
        if self._simulator and self._simulator.latest:
            _mark_as_simulated(step, self._simulator.latest.on_host())
        return step

    @property
    def next_idle(self) -> Array | None:  # type: ignore[override]
        return on_host(self._simulator.next_idle) if self._simulator else None

    def take_logs(self) -> dict[str, float]:
        return self._simulator.take_logs() if self._simulator else {}

    def _masks_after(self, step: Step) -> Array | None:
        if self._simulator and self._simulator.latest:
            return on_host(self._simulator._masks_after(self._simulator.latest))
        return super()._masks_after(step)

    def state(self) -> dict[str, Any]:
        """A `VecNormalize`'s own file leaves out its running returns."""
        own = {"normalizer": getattr(unwrap_vec_normalize(self.venv), "returns", None)}
        return own | self._innermost.state() if isinstance(self._innermost, Adapter) else own

    def restore(self, state: dict[str, Any]) -> None:
        if (normalizer := unwrap_vec_normalize(self.venv)) and state.get("normalizer") is not None:
            normalizer.returns = state["normalizer"]
        if isinstance(self._innermost, Adapter):
            self._innermost.restore(state)

    def _reset_infos(self) -> Infos:
        return getattr(self._innermost, "reset_infos", ())

    def _has_reset_info(self, env: int) -> bool:
        """SuperSuit's fills `reset_infos` only in `reset`, and puts a new episode's mask in the step's own info."""
        if isinstance(self._innermost, DummyVecEnv):  # Its env may give the same dict each time.
            return True
        return self._reset_infos()[env] is not self._earlier_reset_infos[env]

    @cached_property
    def _mask_method(self) -> str | None:
        """Whose method `action_masks` is: the single envs', or the `VecEnv`'s own."""
        try:
            # To fetch a method from another process would pickle its env, so there the attribute is taken for one.
            is_remote = isinstance(self._innermost, SubprocVecEnv)
            if isinstance(self._innermost, Adapter) and self._innermost._has_mask_method:
                return "envs"
            if self.venv.has_attr("action_masks") and (is_remote or callable(self.venv.get_attr("action_masks", 0)[0])):
                return "envs"
        except (AttributeError, NotImplementedError):  # A VecEnv may leave out what SB3's own algorithms never call.
            pass
        return "own" if callable(getattr(self.venv, "action_masks", None)) else None

    @cached_property
    def _has_mask_method(self) -> bool:
        return self._mask_method is not None

    def _ask_masks(self) -> Array:
        assert self.mask_layout
        if self._mask_method == "own":
            return self.mask_layout.rows(self.venv.action_masks(), self.num_envs)  # type: ignore[attr-defined]
        try:
            return super()._ask_masks()
        except EOFError as error:
            raise ValueError(
                "An env's process ended when its action_masks was called. If that attribute is no method that gives "
                "the mask, rename it or pass use_action_mask=False."
            ) from error


class TransposedAdapter(VecEnvAdapter, VecTransposeImage):
    """The `VecTransposeImage` that a model puts around an env of its own, which must pass the masks on."""

    def __init__(self, transposed: VecTransposeImage) -> None:
        VecEnvAdapter.__init__(self, transposed.venv)
        self.observation_space, self.skip, self._has_masks = transposed.observation_space, False, False
        self._is_bare = False
        self.image_space_keys = getattr(transposed, "image_space_keys", [])

    def _begin(self) -> Any:
        return plain(VecTransposeImage.reset(self))

    def _step(self, actions: np.ndarray) -> tuple:
        self.venv.step_async(actions)
        return VecTransposeImage.step_wait(self)


def _mark_as_simulated(step: Step, inner: Step) -> None:
    """SB3's wrappers give the numbers, and a batched simulator inside them knows which rows are no transition."""
    if inner.idle is not None:  # Before idle steps, a last observation has come through the wrappers as any other.
        step.ends, step.truncated, step.idle = inner.ends, inner.truncated, inner.idle
        step.last = select(inner.ends & inner.starts, step.last, step.observations)
        step.episodes, step.is_eventful = inner.episodes, True
    elif inner.last is None:
        step.truncated, step.last = inner.truncated, None


def steps_as(env: VecEnv, kind: type) -> bool:
    """Whether `env` is a `kind` whose steps no subclass and no assignment has changed."""
    return isinstance(env, kind) and all(
        name not in vars(env) and getattr(type(env), name) is getattr(kind, name)
        for name in ("step", "step_async", "step_wait")
    )


class ReuseCheck:
    """Looks out for an env whose reset overwrites the array that holds an episode's last observation.

    That observation then equals the next one, which may also be real. In this process, reuse is proved if the array
    changes again. For an env in another process there can only be a warning.
    """

    def __init__(self, innermost: VecEnv) -> None:
        self._innermost, self._n_coincidences = innermost, 0.0
        self._held: tuple[Any, Any] | None = None

    def check(self, step: Step) -> None:
        if self._held and not _same(*self._held):
            raise ValueError(f"The env writes each observation into the same array. {REUSED_ARRAYS}")
        if step.last is step.observations or isinstance(self._innermost, Adapter):
            return
        for env in step.truncated.nonzero()[0].tolist():
            if isinstance(self._innermost, DummyVecEnv):
                self._hold(env)
            elif isinstance(self._innermost, SubprocVecEnv):
                self._count(take(step.last, env), take(step.observations, env))

    def _hold(self, env: int) -> None:
        venv: Any = self._innermost
        last, firsts = venv.buf_infos[env].get("terminal_observation"), venv.buf_obs
        parts = {key: last if key is None else last[key] for key in firsts}
        suspects = [
            part for key, part in parts.items() if isinstance(part, np.ndarray) and equal(part, firsts[key][env])
        ]
        self._held = (tuple(suspects), copied(tuple(suspects))) if suspects else self._held

    def _count(self, last: Any, first: Any) -> None:
        is_array = any(np.ndim(part) for part in leaves(last))
        self._n_coincidences = self._n_coincidences + 1 if is_array and _same(last, first) else -np.inf
        if self._n_coincidences == SUSPICIOUS_RESETS:
            warnings.warn(
                f"At each of the first {SUSPICIOUS_RESETS} time limits, the last observation was the next episode's "
                f"first. That is wrong if the env writes each observation into the same array: {REUSED_ARRAYS}",
                stacklevel=2,
            )


def _same(first: Any, second: Any) -> bool:
    return all(map(np.array_equal, leaves(first), leaves(second)))
