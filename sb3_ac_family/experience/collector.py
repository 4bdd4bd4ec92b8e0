"""The one loop that steps the envs, for every algorithm and for A3C's workers."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_ac_family import checks
from sb3_ac_family.declarations import Declared, state
from sb3_ac_family.experience.normalization import raw_rewards
from sb3_ac_family.experience.trajectory import Trajectory
from sb3_ac_family.maths.arrays import map_arrays
from sb3_ac_family.spaces.observations import Observations

Infos = Sequence[dict[str, Any]]
Actor = Callable[[Observations], tuple[np.ndarray, np.ndarray]]
"""From encoded observations to the policy's choices, and the actions that the env is to get for them."""


class Locals(dict):
    """A callback's `locals`. The names in `on_demand` are computed when they are read.

    As in SB3, they are there once a step has been taken.
    """

    on_demand: dict[str, Callable[[], Any]]

    def _offered(self) -> dict[str, Callable[[], Any]]:
        return self.on_demand if super().__contains__("new_obs") else {}

    def __missing__(self, name: str) -> Any:
        return self._offered()[name]()

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self._offered()

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 (this is `get`)

    def copy(self) -> dict[str, Any]:
        return {name: self[name] for name in (*self, *self._offered())}


def is_real(callback: BaseCallback) -> bool:
    """False for the one that SB3 makes when the user gives none."""
    return not (type(callback) is ConvertCallback and callback.callback is None)


class Collector(Declared, BaseAlgorithm):
    """Fills `trajectory`. An algorithm says how to act, and may do more before and after a step is recorded."""

    keeps_raw_rewards: ClassVar[bool] = False
    """Whether to record rewards as they were before `VecNormalize`."""

    policy: Any = state()
    trajectory: Trajectory = state()
    _n_ends: int = state(0)
    """The episodes that have ended or been cut short since the model was built."""
    _step_under_way: tuple | None = state(None)
    """While a callback looks at a step, the observations and the dones that it led to."""
    _left_at: Any = state(None)
    """The `_last_obs` that the collector left. Any other means that someone else has reset the env."""

    @abstractmethod
    def _actor(self) -> Actor:
        """How to act in the steps about to be collected."""

    def _steer(self, new_obs: Any, observations: Observations, dones: np.ndarray, infos: Infos) -> tuple:
        """Intervene before the callbacks see a step. Returns `new_obs`, the same encoded, and where episodes end."""
        return new_obs, observations, dones

    def _after_step(self, new_obs: Any, infos: Infos) -> None:
        """The step has been recorded. An online algorithm learns here."""

    def _after_rollout(self) -> None:
        """The trajectory is complete, and the callbacks are about to see it."""

    def _on_env_reset(self) -> None:
        """The envs have begun new episodes: end whatever return or trace was under way."""
        self.trajectory.reset()

    def _on_episodes_ended(self, envs: list[int]) -> None:
        """These envs have finished an episode, and it has been counted."""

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
        trajectory, encode, normalizer = self.trajectory, self.policy.encode, self._vec_normalize_env
        observations = encode(self._last_obs)
        trajectory.observe(observations)
        act, taken, go_on, is_watched = (actor or self._actor)(), 0, True, is_real(callback)
        # An algorithm whose `actions` are not those that the env gets gives them on demand.
        executed = "clipped_actions" if "actions" in getattr(callback.locals, "on_demand", ()) else "actions"
        while go_on and not is_over(taken) and self._last_obs is self._left_at:
            if trajectory.pos == trajectory.buffer_size:
                trajectory.resize(2 * trajectory.pos or 1)
            choices, actions = act(observations)
            new_obs, rewards, dones, infos = env.step(actions.copy())  # An env may edit its action in place.
            self.num_timesteps += env.num_envs
            checks.require_finite("observation", new_obs)
            if np.count_nonzero(dones):
                self._note_episode_ends(dones, infos)
            new_obs, observations, ends = self._steer(new_obs, encode(new_obs), dones, infos)

            if is_watched:  # As in SB3, `_last_obs` is still what was acted on, and edits to the rewards count.
                self._step_under_way = (new_obs, dones)
                callback.update_locals(
                    {
                        executed: actions, "clipped_actions": actions, "buffer_actions": choices, "new_obs": new_obs,
                        "rewards": rewards, "dones": dones, "infos": infos, "n_steps": trajectory.pos,
                        "num_collected_steps": taken + 1,
                    }
                )  # fmt: skip
                go_on = callback.on_step()
                self._step_under_way, rewards = None, callback.locals["rewards"]
            if normalizer and self.keeps_raw_rewards:
                rewards = raw_rewards(normalizer, rewards)
            checks.require_finite("reward", rewards)

            trajectory.add(choices, rewards, ends, observations)
            self._after_step(new_obs, infos)
            if self._last_obs is self._left_at:
                self._last_obs = self._left_at = new_obs
                self._last_episode_starts = dones
            taken += 1
        if go_on:
            trajectory.close()
            self._after_rollout()
            callback.on_rollout_end()
        return bool(go_on)

    def _follow_resets(self, env: VecEnv) -> None:
        """Reset the env if that is due. If anyone has done so since the last step, begin new episodes."""
        if self._last_obs is None:
            self._last_obs = env.reset()  # type: ignore[assignment]
        if self._last_obs is not self._left_at:
            checks.require_finite("observation", self._last_obs)
            self._last_episode_starts = np.ones(env.num_envs, bool)
            self._on_env_reset()
            self._left_at = self._last_obs

    def _note_episode_ends(self, dones: np.ndarray, infos: Infos) -> None:
        ended = np.flatnonzero(dones).tolist()
        for env in ended:
            if infos[env].get("TimeLimit.truncated") and (last := infos[env].get("terminal_observation")) is not None:
                self.trajectory.cut(env, self._encode_one(last))
        self._episode_num += len(ended)
        self._n_ends += len(ended)
        latest = [infos[env] for env in ended[-self._stats_window_size :]]
        self._update_info_buffer(latest, [True] * len(latest))  # type: ignore[arg-type]
        self._on_episodes_ended(ended)

    def _encode_one(self, observation: Any) -> Observations:
        """A single observation from the env as an encoded batch of one, checked and copied."""
        encoded = self.policy.encode(observation)
        checks.require_finite("observation", encoded)
        stored = self.trajectory.all_observations
        return map_arrays(lambda rows, part: np.array(part).reshape(1, *rows.shape[2:]), stored, encoded)
