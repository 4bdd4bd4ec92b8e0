"""The one loop that steps the envs, for every algorithm and for A3C's workers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_ac_family import checks
from sb3_ac_family.adapters.base import RESET_LISTENERS, Adapter, shares_envs
from sb3_ac_family.adapters.choice import adapter_for
from sb3_ac_family.adapters.masks import plain
from sb3_ac_family.adapters.step import Infos, Step
from sb3_ac_family.experience.locals import Lazy, Locals, is_given
from sb3_ac_family.experience.normalization import raw_rewards
from sb3_ac_family.maths.arrays import Array, copied, like, merge_envs, namespace, on_host, select, take
from sb3_ac_family.spaces.observations import Observations

ActFunction = Callable[[Observations, Array | None], tuple[Array, Array]]
"""From encoded observations and their masks to the policy's choices, and the actions that the env is to get.

The choices hold only until the next call.
"""
Model = Any
"""A `FamilyAlgorithm`, whose hooks for the collector say how to act, and what else to do around each step."""


class Collector:
    """Knows where the envs are in their episodes, and fills a model's trajectory from there.

    If the trajectory holds tensors, no step waits for the host: the checks and the counting of episodes come once the
    steps are over, and still before the update.

    Attributes:
        observations: What the policy acts on next. None means that the envs must be reset.
        starts: Where those are the first of an episode.
        masks: What the envs' infos allow there.
        pending: A step that a callback is looking at, and that is not recorded yet.
    """

    adapter: Adapter
    is_watched = True
    """Whether a callback sees the steps."""

    def __init__(self) -> None:
        self.observations: Any = None
        self.starts: Any = None
        self.masks: Array | None = None
        self.pending: Step | None = None
        self.locals = Locals()
        self._env: VecEnv | None = None
        self._starts_episodes = self._was_reset = self._keeps_infos = False
        self._uncounted: list[tuple[Array, Callable[[int], Infos]]] = []

    # Where the envs are

    def attach(self, env: VecEnv) -> None:
        self._was_reset &= env is self._env
        self._env, self.adapter = env, adapter_for(env)
        RESET_LISTENERS.add(self)

    def notice_reset(self, adapter: Adapter) -> None:
        self._was_reset |= self._env is not None and shares_envs(adapter, self._env)

    def set_observations(self, observations: Any) -> None:
        """Someone has reset the envs and got these observations, or asks for a reset with None."""
        self.observations, self._starts_episodes, self._was_reset = plain(observations), True, False

    @property
    def is_under_way(self) -> bool:
        """Whether the next step goes on with the episodes of the last."""
        return self.observations is not None and not (self._starts_episodes or self._was_reset)

    def reset_if_due(self, model: Model, env: VecEnv) -> None:
        """Reset the envs if that is due, as after an evaluation on them. After any reset, begin new episodes."""
        if env is not self._env:
            self.attach(env)
        if self.observations is None or self._was_reset:
            self.set_observations(env.reset())
        if self._starts_episodes:
            checks.require_finite("observation", self.observations)
            self.starts, self.pending, self._uncounted = np.ones(env.num_envs, bool), None, []
            self.masks = self.adapter.first_masks() if model.use_action_mask else None
            self.locals.offer({}, {})
            model._on_env_reset()
            self._starts_episodes = False

    def replace_masks(self, envs: np.ndarray, infos: Infos) -> None:
        """These envs have been put in other states, with these infos."""
        new, layout = self.adapter.masks_in(infos), self.adapter.mask_layout
        if layout and (self.masks is not None or new is not None):
            self.masks = (
                np.ones((self.adapter.num_envs, layout.width), bool) if self.masks is None else self.masks.copy()
            )
            self.masks[envs] = True if new is None else new

    # Stepping

    def collect(self, model: Model, env: VecEnv, callback: BaseCallback, is_over: Callable[[int], bool]) -> bool:
        """Step until `is_over(steps taken)`. False means that a callback has stopped training; that step is kept."""
        callback.on_rollout_start()
        self.reset_if_due(model, env)
        adapter, trajectory, encode = self.adapter, model.trajectory, _encoder(model)
        device, layout = trajectory.tensor_device, adapter.mask_layout if model.use_action_mask else None
        observations = encode(trajectory.own(self.observations))
        trajectory.observe(observations)
        act, self._keeps_infos = model._actor(), model._reads_infos()
        total_envs = env.num_envs * model.n_ranks
        is_watched = self.is_watched = is_given(callback)
        lazy, masks, taken, go_on = model._lazy_locals() if is_watched else {}, None, 0, True
        while go_on and not is_over(taken) and not self._starts_episodes:
            if trajectory.pos == trajectory.buffer_size:
                trajectory.resize(2 * trajectory.pos or 1)
            if layout:
                masks = self._present_masks(model, observations)
            choices, actions = act(observations, masks)
            step = adapter.advance(actions, layout is not None, device is None)
            model.num_timesteps, taken = model.num_timesteps + total_envs, taken + 1
            if device is None:
                checks.require_finite("observation", step.observations)
            observations, self.masks = encode(step.observations), step.masks
            trajectory.begin_step(choices, step.ends, step.idle)
            if step.is_eventful and (device is not None or np.count_nonzero(step.ends)):
                self._end_episodes(model, step, observations)
            model._before_callbacks(step, observations)
            if is_watched:
                seen = {"actions": actions, "clipped_actions": actions, "buffer_actions": copied(choices)}
                seen |= {"new_obs": step.observations, "rewards": step.rewards, "dones": step.starts}
                seen |= {} if masks is None else {"action_masks": masks}
                go_on = self._show(callback, step, seen, lazy, trajectory.pos, taken)
            # An evaluation through the same `VecNormalize` has overwritten what that knew of this step's raw values.
            if not (self._was_reset and model.keeps_raw_rewards and model._vec_normalize_env):
                self._finish_step(model, step, observations)
            if self._was_reset:
                self.set_observations(None)
        if device is not None:
            self._run_deferred_checks(model)
        for key, value in adapter.take_logs().items():
            model.logger.record_mean(f"env/{key}", value)
        if go_on:
            trajectory.trim()
            self.locals.expire()
            callback.on_rollout_end()
            trajectory.close()
        return bool(go_on)

    def _present_masks(self, model: Model, observations: Observations) -> Array | None:
        layout, device = self.adapter.mask_layout, model.trajectory.tensor_device
        masks = self.adapter.present_masks(self.observations, self.masks, device)
        if masks is not None and device is None and layout:
            layout.require_options(masks, partial(_place, model))
        if model.policy.seen_masks:
            model.policy.note_whether_masked(observations, masks is not None)
        return masks

    def _end_episodes(self, model: Model, step: Step, observations: Observations) -> None:
        trajectory, encode = model.trajectory, _encoder(model)
        if trajectory.tensor_device is not None:
            trajectory.cut(step.truncated, None if step.last is None else encode(step.last))
            self._uncounted.append((step.ends, step.episodes))
            return
        if np.count_nonzero(step.truncated):
            if step.last is None:
                raise _unknown_last_observation()
            checks.require_finite("observation", last := select(step.truncated, step.last, step.observations))
            trajectory.cut(step.truncated, encode(last))
        model._count_episodes(int(np.count_nonzero(step.ends)), step.episodes(model._stats_window_size))
        model._on_episodes_ended(step.ends)

    def _show(self, callback: BaseCallback, step: Step, arrays: dict, lazy: Lazy, row: int, taken: int) -> bool:
        """As in SB3, `_last_obs` is still what was acted on, and edits to the rewards count."""
        if not isinstance(step.ends, np.ndarray):
            arrays, lazy = {}, {name: partial(on_host, array) for name, array in arrays.items()} | lazy
        self.locals.offer(arrays | {"n_steps": row, "num_collected_steps": taken}, lazy | {"infos": step.infos})
        callback.update_locals(self.locals)
        self.pending = step
        go_on = callback.on_step()
        self.pending, step.rewards = None, like(dict.get(callback.locals, "rewards", step.rewards), step.rewards)
        return go_on

    def _finish_step(self, model: Model, step: Step, observations: Observations) -> None:
        rewards = step.rewards
        if model._vec_normalize_env and model.keeps_raw_rewards:
            rewards = raw_rewards(model._vec_normalize_env, rewards)
        if model.trajectory.tensor_device is None:
            checks.require_finite("reward", rewards)
        model.trajectory.finish_step(rewards, observations)
        model._after_step(step)
        if not self._starts_episodes:
            self.observations, self.starts = step.observations, step.starts

    def record_pending(self, model: Model) -> None:
        """Record the step that a callback was looking at when it saved or copied the model."""
        step, self.pending = self.pending, None
        if step is not None:
            step = replace(step, **model.trajectory.own(step.arrays()))
            self._finish_step(model, step, _encoder(model)(step.observations))

    # Checks and counts that are deferred while the trajectory is on a device

    def count_episodes(self, model: Model) -> None:
        steps, self._uncounted = self._uncounted, []
        if steps:
            counts = namespace(steps[0][0]).stack([ends for ends, _ in steps]).sum(1).tolist()
            latest: list[dict[str, Any]] = []
            for count, (_, episodes) in zip(counts[::-1], steps[::-1], strict=True):
                if count and len(latest) < model._stats_window_size:
                    latest[:0] = episodes(model._stats_window_size - len(latest))
            model._count_episodes(sum(counts), latest)

    def _run_deferred_checks(self, model: Model) -> None:
        steps = model.trajectory
        self.adapter.verify()
        checks.require_finite("observation", take(steps.all_observations, slice(steps.pos + 1)))
        checks.require_finite("reward", steps.rewards[: steps.pos])
        unknown = [flags for flags, last in steps.cut_off.values() if last is None]
        if unknown and namespace(unknown[0]).stack(unknown).any():
            raise _unknown_last_observation()
        steps.cut_off = {step: cut for step, cut in steps.cut_off.items() if cut[1] is not None}
        if steps.cut_off:
            checks.require_finite("observation", steps.cut_observations())
        if "forbidden" in steps.notes and (layout := self.adapter.mask_layout):
            masks = ~merge_envs(steps.notes["forbidden"][: steps.pos])
            layout.require_options(masks, partial(_place, model, steps_back=steps.pos))
        self.count_episodes(model)

    # Saving and copying

    def position(self) -> tuple[Any, Any, Array | None]:
        """The observations, the starts and the masks that the next step goes on from, after any pending one."""
        if self._was_reset:
            return None, self.starts, None
        step = self.pending
        return (step.observations, step.starts, self.masks) if step else (self.observations, self.starts, self.masks)

    def go_on_from(self, observations: Any, starts: Any, masks: Array | None) -> None:
        self.set_observations(observations)
        self.starts, self.masks, self._starts_episodes = starts, masks, observations is None

    def state(self) -> dict[str, Any]:
        if (step := self.pending) is None:
            return {}
        # An earlier callback may have replaced the rewards.
        rewards = like(dict.get(self.locals, "rewards", step.rewards), step.rewards)
        return {"step": step.arrays() | {"rewards": rewards}, "infos": list(step.infos()) if self._keeps_infos else []}

    def restore(self, state: dict[str, Any]) -> None:
        self.pending = Step(**state["step"], infos=state["infos"].copy) if state else None
        self._keeps_infos = bool(state.get("infos"))

    def __getstate__(self) -> dict[str, Any]:
        """A copy is attached to the copy of the env."""
        position = (self.observations if self.position()[0] is not None else None, self.starts, self.masks)
        return {
            "position": position,
            "is_fresh": self._starts_episodes,
            "uncounted": self._uncounted,
            "state": self.state(),
        }

    def __setstate__(self, kept: dict[str, Any]) -> None:
        Collector.__init__(self)
        self.go_on_from(*kept["position"])
        self.restore(kept["state"])
        self._starts_episodes, self._uncounted = kept["is_fresh"], kept["uncounted"]


def _encoder(model: Model) -> Callable[[Any], Observations]:
    is_on_host = model.trajectory.tensor_device is None
    return model.policy.encode if is_on_host else model.policy.observation_codec.encode_tensors


def _place(model: Model, row: int, steps_back: int = 0) -> str:
    later, env = divmod(row, model.n_envs)
    return f"in env {env} at step {model.num_timesteps // model.n_envs - steps_back + later + 1} of this run"


def _unknown_last_observation() -> ValueError:
    return ValueError(
        "The vector env cut an episode short and reset it in the same step, but gave no info['final_obs']. "
        "The value of what would have followed cannot be estimated without it."
    )
