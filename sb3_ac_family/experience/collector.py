"""The one loop that steps the envs, for every algorithm and for A3C's workers."""

import operator
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_ac_family import checks
from sb3_ac_family.checks import Flag
from sb3_ac_family.declarations import Declared, setting, state
from sb3_ac_family.envs.vectorized import BatchedVecEnv
from sb3_ac_family.experience.locals import is_real, show
from sb3_ac_family.experience.masks import MaskReader
from sb3_ac_family.experience.normalization import raw_rewards
from sb3_ac_family.experience.resets import contents, reset_marks
from sb3_ac_family.experience.steps import Infos, Step, finished_episodes, stepper, unknown_last_observation
from sb3_ac_family.experience.trajectory import Trajectory, written
from sb3_ac_family.maths.arrays import Array, copied, like, map_arrays, merge_envs, namespace, on_device, on_host, take
from sb3_ac_family.spaces.masks import MASKABLE
from sb3_ac_family.spaces.observations import Observations

Actor = Callable[[Observations, Array | None], tuple[Array, Array]]
"""From encoded observations and their masks to the policy's choices, and the actions that the env is to get."""


class Collector(Declared, BaseAlgorithm):
    """Fills `trajectory`. An algorithm says how to act, and may do more before and after a step is recorded.

    If the trajectory holds tensors, no step waits for the host: the checks and the counting of episodes come once the
    steps are over, and still before the update.
    """

    keeps_raw_rewards: ClassVar[bool] = False
    """Whether to record rewards as they were before `VecNormalize`."""

    use_action_mask: Flag = setting(
        default=True, doc='Keep to the actions that `info["action_mask"]` and `env.action_masks()` allow.'
    )

    policy: Any = state()
    trajectory: Trajectory = state()
    _n_ends: int = state(0, saved=True)
    """The episodes that have ended or been cut short since the model was built."""
    _masks: Array | None = state(None, saved=True)
    """What the envs' infos allow at `_last_obs`."""
    _mask_reader: MaskReader | None = state(None, copied=False)
    _step_under_way: Step | None = state(None)
    """A step that a callback is looking at, and that is not recorded yet."""
    _seen: dict[str, Any] | None = state(None, copied=False)
    """The locals of that callback."""
    _is_showing_rollout: bool = state(False, copied=False)
    """Whether the callbacks are looking at a whole rollout that is still to be learned from."""
    _uncounted: tuple = state(())
    """The `Totals` of steps of tensors."""
    _left_at: Any = state(None)
    """The `_last_obs` that the collector left. Any other means that someone else has reset the env."""

    _reset_marks: tuple | None = state(None)
    """What the env held after the last reset that the collector knows of."""
    _at_last_predict: tuple[int, list] | None = state(None, copied=False)
    """`num_timesteps` and the env's `contents` when `predict` was last called."""
    _was_played: bool = state(False)

    @abstractmethod
    def _actor(self) -> Actor:
        """How to act in the steps about to be collected."""

    def _steer(self, step: Step) -> None:
        """Intervene before the callbacks see a step, by changing its `new_obs`, `observations` or `breaks`."""

    def _after_step(self, step: Step) -> None:
        """The step has been recorded. An online algorithm learns here."""

    def _after_rollout(self) -> None:
        """The trajectory is complete, and the callbacks are about to see it."""

    def _on_env_reset(self) -> None:
        """The envs have begun new episodes: end whatever return or trace was under way."""
        self.trajectory.forget()

    def _on_episodes_ended(self, ends: np.ndarray) -> None:
        """The marked envs have finished an episode, and it has been counted."""

    def _collect(
        self,
        env: VecEnv,
        callback: BaseCallback,
        is_over: Callable[[int], bool],
        actor: Callable[[], Actor] | None = None,
    ) -> bool:
        """Step until `is_over(steps taken)`. False means that a callback has stopped training; that step is kept."""
        callback.on_rollout_start()
        self._follow_resets(env)
        trajectory, device = self.trajectory, self.trajectory.tensor_device
        encode, take_step = self._encoder(), stepper(env, device is not None)
        observations = encode(on_host(self._last_obs) if device is None else on_device(self._last_obs, device))
        trajectory.observe(observations)
        act, taken, go_on, is_watched = (actor or self._actor)(), 0, True, is_real(callback)
        reader, masks = None if actor else self._reader(env), None
        while go_on and not is_over(taken) and self._last_obs is self._left_at:
            if trajectory.pos == trajectory.buffer_size:
                trajectory.resize(2 * trajectory.pos or 1)
            if reader and (masks := reader.present(self._masks, device)) is not None and device is None:
                reader.layout.require_options(masks, self._place)
            choices, actions = act(observations, masks)
            step = take_step(actions)
            self.num_timesteps += env.num_envs
            if device is None:
                checks.require_finite("observation", step.new_obs)
            step.choices, step.observations, step.breaks = choices, encode(step.new_obs), step.ends
            if step.idle is not None:
                trajectory.note("idle", step.idle)
                step.breaks = step.ends | step.idle
            if device is not None or np.count_nonzero(step.ends):
                self._note_episode_ends(step)
            if reader:
                self._masks = reader.after(step)
            self._steer(step)
            if is_watched:
                go_on = self._show(callback, step, actions, masks, taken)
            self._keep(step)
            if is_watched and not actor and self._was_reset_unseen(env):
                self._last_obs = env.reset()  # type: ignore[assignment]
            observations, taken = step.observations, taken + 1
        if device is not None:
            self._review()
        if go_on:
            trajectory.close()
            self._after_rollout()
            self._is_showing_rollout = True
            try:
                callback.on_rollout_end()
            finally:
                self._is_showing_rollout = False
        return bool(go_on)

    def _show(self, callback: BaseCallback, step: Step, actions: Array, masks: Array | None, taken: int) -> bool:
        """As in SB3, `_last_obs` is still what was acted on, and edits to the rewards count."""
        arrays = {
            "clipped_actions": actions, "buffer_actions": step.choices, "new_obs": step.new_obs,
            "rewards": step.rewards, "dones": step.dones,
        }  # fmt: skip
        # An algorithm whose `actions` are not those that the env gets gives them on demand.
        if "actions" not in getattr(callback.locals, "on_demand", ()):
            arrays["actions"] = actions
        if masks is not None:
            arrays["action_masks"] = masks
        counts, deferred = {"n_steps": self.trajectory.pos, "num_collected_steps": taken + 1}, {}
        if self.trajectory.tensor_device is not None:
            arrays, deferred = {}, {name: partial(on_host, array) for name, array in arrays.items()}
        if type(step) is Step:
            show(callback, arrays | counts | {"infos": step.infos()}, {})
        else:
            show(callback, arrays | counts, deferred | {"infos": step.infos})
        self._step_under_way, self._seen = step, callback.locals
        go_on = callback.on_step()
        self._step_under_way = self._seen = None
        step.rewards = like(dict.get(callback.locals, "rewards", step.rewards), step.rewards)
        return go_on

    def _keep(self, step: Step) -> None:
        rewards = step.rewards
        if self._vec_normalize_env and self.keeps_raw_rewards:
            rewards = raw_rewards(self._vec_normalize_env, rewards)
        if self.trajectory.tensor_device is None:
            checks.require_finite("reward", rewards)
        self.trajectory.add(step.choices, rewards, step.breaks, step.observations)
        self._after_step(step)
        if self._last_obs is self._left_at:
            self._last_obs = self._left_at = step.new_obs
            self._last_episode_starts = step.dones

    def _review(self) -> None:
        """Make the checks and the counts that steps of tensors have put off."""
        steps, totals, self._uncounted = self.trajectory, list(self._uncounted), ()
        if not totals:
            return
        assert isinstance(self.env, BatchedVecEnv)
        self.env.verify()
        checks.require_finite("observation", take(steps.all_observations, slice(steps.pos + 1)))
        checks.require_finite("reward", steps.rewards[: steps.pos])
        unknown = [flags for flags, last in steps.cut_off.values() if last is None]
        if unknown and namespace(unknown[0]).stack(unknown).any():
            raise unknown_last_observation()
        steps.cut_off = {step: cut for step, cut in steps.cut_off.items() if cut[1] is not None}
        if steps.cut_off:
            checks.require_finite("observation", steps.cut_observations())
        if "forbidden" in steps.notes and (reader := self._reader(self.env)):
            masks = ~merge_envs(steps.notes["forbidden"][: steps.pos])
            reader.layout.require_options(masks, partial(self._place, steps_back=steps.pos))
        self._count_episodes(*finished_episodes(self.env, totals, self._stats_window_size))

    def _place(self, row: int, steps_back: int = 0) -> str:
        later, env = divmod(row, self.n_envs)
        return f"in env {env} at step {self.num_timesteps // self.n_envs - steps_back + later + 1} of this run"

    def _encoder(self) -> Callable[[Any], Observations]:
        is_on_host = self.trajectory.tensor_device is None
        return self.policy.encode if is_on_host else self.policy.observation_codec.encode_tensors

    def _reader(self, env: VecEnv) -> MaskReader | None:
        if not (self.use_action_mask and isinstance(self.action_space, MASKABLE)):
            return None
        if not (self._mask_reader and self._mask_reader.env is env):
            self._mask_reader = MaskReader(env)
        return self._mask_reader

    def _follow_resets(self, env: VecEnv) -> None:
        """Reset the env if that is due. If anyone has done so since the last step, begin new episodes."""
        if self._last_obs is None or self._was_reset_unseen(env):
            self._last_obs = env.reset()  # type: ignore[assignment]
        self._reset_marks, self._was_played, self._at_last_predict = reset_marks(env), False, None
        if self._last_obs is not self._left_at:
            checks.require_finite("observation", self._last_obs)
            self._last_episode_starts, self._uncounted, self._step_under_way = np.ones(env.num_envs, bool), (), None
            self._masks = reader.after_reset() if (reader := self._reader(env)) else None
            self._on_env_reset()
            self._left_at = self._last_obs

    def _was_reset_unseen(self, env: VecEnv) -> bool:
        """As when the model was evaluated on this very env. `_last_obs` and its masks are then of another state."""
        if self._reset_marks is None or self._last_obs is not self._left_at:
            return False
        (simulator, seeds, options), (then, *marks) = reset_marks(env), self._reset_marks
        return self._was_played or (simulator is then and seeds is not marks[0] and options is not marks[1])

    def _notice_play(self) -> None:
        """An env that moves between two calls of `predict`, while training does not, is being played by the caller."""
        before, self._at_last_predict = self._at_last_predict, (self.num_timesteps, now := contents(self.env))
        if before and before[0] == self.num_timesteps and not all(map(operator.is_, before[1], now)):
            self._was_played = True

    def _note_episode_ends(self, step: Any) -> None:
        truncated = step.truncated()
        if self.trajectory.tensor_device is not None:
            last = step.last_batch()
            self.trajectory.cut(truncated, None if last is None else self._encoder()(last))
            self._uncounted += (step.batch.totals,)
            return
        if np.count_nonzero(truncated):
            self.trajectory.cut(truncated, self._last_observations(step, truncated))
        self._count_episodes(int(np.count_nonzero(step.ends)), step.episode_infos(self._stats_window_size))
        self._on_episodes_ended(step.ends)

    def _count_episodes(self, count: int, latest: Infos) -> None:
        self._episode_num += count
        self._n_ends += count
        self._update_info_buffer(latest, [True] * len(latest))  # type: ignore[arg-type]

    def _last_observations(self, step: Step, envs: np.ndarray) -> Observations:
        """An encoded batch whose marked rows are the last observations of the episodes that have just ended."""
        if type(step) is Step:
            return self._with_last(step.observations, envs, step.infos())
        if (last := step.last_batch()) is None:
            raise unknown_last_observation()
        checks.require_finite("observation", last)
        return copied(self.policy.encode(last))

    def _with_last(
        self, batch: Observations, envs: np.ndarray, infos: Infos, convert: Callable | None = None
    ) -> Observations:
        """A copy of `batch`, with the infos' last observations in the marked rows. They pass `convert(last, env)`."""
        batch = map_arrays(np.array, batch)
        for env in envs.nonzero()[0].tolist():
            if (last := infos[env].get("terminal_observation")) is not None:
                checks.require_finite("observation", last := self.policy.encode(last))
                last = map_arrays(lambda rows, part: np.reshape(part, (1, *rows.shape[1:])), batch, last)
                last = convert(last, env) if convert else last
                batch = map_arrays(lambda rows, one, env=env: written(rows, env, one), batch, last)
        return batch
