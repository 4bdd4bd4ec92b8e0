"""A callback that keeps a run's steps as a log, with the probability of each action."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_ac_family.adapters.step import Step, step_of
from sb3_ac_family.algorithms import MCExploringStarts
from sb3_ac_family.core.algorithm import FamilyAlgorithm
from sb3_ac_family.core.prediction import TabularPrediction
from sb3_ac_family.core.tabular import TabularAlgorithm
from sb3_ac_family.experience.normalization import Normalization, raw_rewards
from sb3_ac_family.inputs.wrappers import refuse_gymnasiums_normalizer
from sb3_ac_family.logs import cells
from sb3_ac_family.logs.gaussian import density, is_real_box, normal_of, require_plain_gaussian
from sb3_ac_family.maths.arrays import concatenate, copied, leaves, on_host
from sb3_ac_family.parallel.playback import Playback
from sb3_ac_family.policies.tabular import softened
from sb3_ac_family.spaces.observations import COUNTABLE

GOES_ON, BEGINS, UNKNOWN = range(3)
"""How a step follows the one recorded before it in its env. After a gap, its episode may have begun unseen."""


class RecordLog(BaseCallback):
    """Records a run for `evaluate_logged`, `learn_from` and `imitate`. It may serve several runs.

    It works with this package's classes, with SB3's and sb3-contrib's on-policy ones, and with `DQN` and `QRDQN`.
    Observations and rewards are as they were before `VecNormalize`.
    """

    model: Any
    only_watches = True

    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[dict[str, np.ndarray]] = []
        self._latest: list[dict[str, np.ndarray]] = []
        self._n_rollouts = self._n_runs = 0
        self._unfinished: list[int] = []
        self._arrival: tuple[Any, int] | None = None
        """The observations that the last step led to, and the model's `num_timesteps` then."""

    @property
    def log(self) -> pd.DataFrame:
        """The steps so far, episode by episode. One that is still under way is marked `truncated` and `unfinished`."""
        return self._frame(with_unfinished=True)

    @property
    def finished(self) -> pd.DataFrame:
        """A fair sample of whole episodes, for use with `bootstrap_truncated=False`.

        The episodes under way are the longer ones. So the short ones that began as late as they did are left out too.
        """
        return self._frame(with_unfinished=False)

    def _init_callback(self) -> None:
        model, kind = self.model, type(self.model)
        if is_real_box(model.action_space):
            require_plain_gaussian(model)
        elif not isinstance(model.action_space, COUNTABLE):
            raise ValueError(f"RecordLog needs discrete actions or a Box of floats, not {model.action_space}.")
        refuse_gymnasiums_normalizer(model.env, "which keeps no raw observations for RecordLog. Use VecNormalize.")
        is_epsilon_greedy = kind.predict in (DQN.predict, QRDQN.predict) and (
            kind._sample_action is OffPolicyAlgorithm._sample_action
        )
        if not (is_epsilon_greedy or isinstance(model, FamilyAlgorithm | OnPolicyAlgorithm)):
            raise ValueError(
                f"RecordLog cannot know the probabilities with which {kind.__name__} acts. It records this package's "
                "classes, on-policy ones such as PPO and A2C, and DQN and QRDQN with their own exploration."
            )

    def _on_training_start(self) -> None:
        model, normalizer = self.model, self.model.get_vec_normalize_env()
        self._scaling = Normalization(model.env, normalizer) if normalizer and normalizer.norm_obs else None
        was_reset = self.locals.get("reset_num_timesteps") or not model.num_timesteps
        if was_reset or not self._goes_on(model.num_timesteps):
            self._gaps, self._n_runs = np.full(model.n_envs, not was_reset), self._n_runs + 1
            self._go_on_from_last_obs(BEGINS if was_reset else UNKNOWN)

    def _on_training_end(self) -> None:
        if self.locals.get("envs_handed_back"):  # A3C's workers have shown every step, so their episodes go on.
            self._go_on_from_last_obs(GOES_ON)

    def _go_on_from_last_obs(self, link: int) -> None:
        model = self.model
        self._links, self._arrival = np.full(model.n_envs, link), (copied(model._last_obs), model.num_timesteps)
        self._seen = self._cells(model._last_obs, is_latest=True)

    def _goes_on(self, num_timesteps: int) -> bool:
        """Whether the model acts on what the last recorded step led to, with no step in between."""
        if self._arrival is None or self._arrival[1] != num_timesteps:
            return False
        now, then = (leaves(on_host(batch)) for batch in (self.model._last_obs, self._arrival[0]))
        return len(now) == len(then) and all(map(np.array_equal, now, then))

    def _on_rollout_start(self) -> None:
        self._n_rollouts += 1
        self._unfinished.append(self._n_rollouts)

    def _on_rollout_end(self) -> None:
        del self._unfinished[-1:]

    def _on_step(self) -> bool:
        model, seen = self.model, self.locals
        collector = model.collector if isinstance(model, FamilyAlgorithm) else None
        answer = (seen[name] for name in ("new_obs", "rewards", "dones", "infos"))
        step: Any = collector.pending if collector else step_of(*answer)
        has_other_workers = isinstance(collector, Playback) and model.trajectory.pos == 0
        if has_other_workers or not self._goes_on(model.num_timesteps - model.n_envs):  # Or the envs were reset.
            has_gap = not isinstance(model, FamilyAlgorithm) or (self._links == UNKNOWN).any()
            self._links = np.full(model.n_envs, UNKNOWN if has_gap else GOES_ON)
            self._seen = self._cells(model._last_obs)
        envs = np.array(seen.get("env_indices", np.arange(model.n_envs)))
        links = np.where(self._gaps[envs], UNKNOWN, self._links)  # A worker's first rollout may come late.
        self._gaps[envs] = False
        if isinstance(model, FamilyAlgorithm):
            links = np.where(on_host(model._last_episode_starts), BEGINS, links)
        actions = np.array(seen["clipped_actions" if "clipped_actions" in seen else "actions"])
        actions = actions.reshape(model.n_envs, *model.action_space.shape)
        rewards, masks = np.array(seen["rewards"]), self._masks()
        if normalizer := model.get_vec_normalize_env():
            rewards = raw_rewards(normalizer, rewards)
        arrived = self._cells(step.observations, is_latest=True)
        ends, truncated, following = self._outcome(step, arrived)
        is_real = np.ones(len(ends), bool) if step.idle is None else ~on_host(step.idle)
        is_waiting = isinstance(model, TabularPrediction) and model.num_timesteps - len(ends) >= model._total_timesteps
        chances = (
            self._densities(actions)
            if is_real_box(model.action_space)
            else self._chances(actions, masks, links).clip(max=1.0)
        )
        row = {
            "observation": self._seen, "action": actions if actions.ndim == 1 else _objects(actions),
            "reward": rewards.astype(float), "probability": chances,
            "truncated": truncated, "next_observation": following,
            "action_mask": np.full(len(ends), None) if masks is None else _objects(masks.astype(int)),
            "ends": ends, "link": links, "env": envs, "is_real": is_real,
            "run": np.full(len(ends), self._n_runs), "is_waiting": np.full(len(ends), is_waiting),
            "turn": self._n_rollouts * 2**24 + np.arange(len(ends)),  # Sorts by rollout, and then by column.
        }  # fmt: skip
        self._latest.append({name: np.array(values) for name, values in row.items()})
        if len(self._latest) == 256:  # Many small arrays take far more memory than their contents.
            self._blocks.append(concatenate(self._latest))
            self._latest = []
        self._arrival = copied(step.observations), model.num_timesteps
        self._seen, self._links = arrived, np.where(ends | ~is_real, BEGINS, GOES_ON)
        return True

    def _cells(self, observations: Any, is_latest: bool = False) -> np.ndarray:
        observations = on_host(observations)
        if self._scaling:
            observations = (self._scaling.latest_raw if is_latest else self._scaling.raw)(observations)
        return _objects(observations)

    def _masks(self) -> np.ndarray | None:
        steps: Any = getattr(self.model, "trajectory", None)
        if steps is not None and "forbidden" in steps.notes:
            return ~on_host(steps.notes["forbidden"][steps.pos])
        masks = self.locals.get("action_masks")
        return None if masks is None else np.reshape(masks, (self.model.n_envs, -1)) != 0

    def _outcome(self, step: Step, arrived: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Where an episode has ended, where it was truncated, and what each env showed before any reset."""
        model, following = self.model, arrived.copy()
        ends, truncated = np.array(on_host(step.ends)), np.array(on_host(step.truncated))
        if step.last is not None and ends.any():
            following[ends] = self._cells(step.last)[ends]
        if isinstance(model, TabularAlgorithm) and (cut := model.trajectory.cut_off.get(model.trajectory.pos)):
            following[cut[0]] = self._cells(model.index.batch(cut[1]))[cut[0]]
            if isinstance(model, MCExploringStarts):  # It starts another episode where it cuts one.
                ends, truncated = ends | cut[0], truncated | cut[0]
        return ends, truncated, following

    def _chances(self, actions: np.ndarray, masks: np.ndarray | None, links: np.ndarray) -> np.ndarray:
        """The probability with which each action was drawn. No update has been made since."""
        model = self.model
        if isinstance(model, TabularAlgorithm):
            steps, policy = model.trajectory, model.policy
            if "b" in steps.notes:
                return steps.notes["b"][steps.pos]
            rows = policy.probabilities(steps.all_observations[steps.pos], masks)
            if isinstance(model, MCExploringStarts):
                rows = np.where((links == BEGINS)[:, None], softened(rows, masks, 1.0), rows)
            return rows[np.arange(len(rows)), actions - model.action_space.start]
        if isinstance(model, OnPolicyAlgorithm):
            return np.exp(self.locals["log_probs"].cpu().numpy().astype(float)).ravel()
        ε = 1.0 if model.num_timesteps - model.n_envs < self.locals["learning_starts"] else model.exploration_rate
        return ε / model.action_space.n + (1 - ε) * (actions == model.predict(model._last_obs, deterministic=True)[0])

    def _densities(self, actions: np.ndarray) -> np.ndarray:
        model = self.model
        if isinstance(model, FamilyAlgorithm):
            codec, outputs = model.policy.action_codec, on_host(model.trajectory.notes["outputs"][model.trajectory.pos])
            mean, log_std = codec.distribution.split(outputs.astype(float))
            mean, std = codec.unclipped(mean), codec.radius * np.exp(log_std)
        else:
            mean, std = normal_of(model.policy, self.locals["obs_tensor"])
        return density(mean, std, actions.reshape(mean.shape), model.action_space)

    def _frame(self, with_unfinished: bool) -> pd.DataFrame:
        names = ["observation", "action", "reward", "probability", "truncated", "next_observation"]
        names += ["unfinished"] * with_unfinished
        if not self._blocks + self._latest:
            return pd.DataFrame(columns=["episode", *names])
        steps = concatenate(self._blocks + self._latest)
        # Two rollouts of one A3C worker may be shown side by side, so time goes by turns within an env.
        order = np.lexsort((steps["turn"], steps["env"]))
        links, envs, is_real = steps["link"][order], steps["env"][order], steps["is_real"][order]
        ends = steps["ends"][order] | ~is_real
        turns = steps["turn"][order]  # A stop leaves a gap between two such rollouts.
        follows = np.append(False, np.diff(turns // 2**24) == 0) & (turns != np.roll(turns, 1))
        links[follows & np.isin(turns // 2**24, self._unfinished) & (links == GOES_ON)] = UNKNOWN
        starts = np.flatnonzero((links != GOES_ON) | np.append(True, ends[:-1] | (envs[1:] != envs[:-1])))
        lasts = np.append(starts[1:], len(order)) - 1
        steps["unfinished"] = np.zeros(len(order), bool)
        steps["unfinished"][order[lasts]] = ~ends[lasts]
        steps["truncated"] |= steps["unfinished"]
        kept = np.flatnonzero((links[starts] == BEGINS) & is_real[starts])
        if not with_unfinished:
            breaks = (np.diff(envs) != 0) | (np.diff(steps["run"][order]) != 0) | steps["unfinished"][order[:-1]]
            kept = kept[_fair(starts[kept], ends[lasts[kept]], breaks, steps["is_waiting"][order])]
        kept = kept[np.argsort(order[lasts[kept]])]  # In the order in which they ended.
        lengths = (lasts - starts + 1)[kept]
        rows = order[np.repeat(lasts[kept] + 1 - lengths.cumsum(), lengths) + np.arange(lengths.sum())]
        if (has_mask := pd.notna(steps["action_mask"])).any():
            everything = [1] * len(steps["action_mask"][has_mask.argmax()])
            steps["action_mask"] = _objects([mask or everything for mask in steps["action_mask"]])
            names.append("action_mask")
        episodes = {"episode": np.repeat(np.arange(len(kept)), lengths)}
        return pd.DataFrame(episodes | {name: steps[name][rows] for name in names}).infer_objects()


def _fair(starts: np.ndarray, has_ended: np.ndarray, breaks: np.ndarray, is_waiting: np.ndarray) -> np.ndarray:
    """The episodes that began with more steps to go than any unfinished one. Their own lengths then play no part.

    `breaks` marks the steps after which an env was left or reset. The steps for which prediction waits past its budget
    do not count, since their number depends on those lengths.
    """
    stops, clock = np.flatnonzero(np.append(breaks, True)) + 1, np.append(0, np.cumsum(~is_waiting))
    to_go = clock[stops[stops.searchsorted(starts, "right")]] - clock[starts]
    fair = to_go > to_go[~has_ended].max(initial=-1)
    if has_ended.any() and not fair.any():
        warnings.warn(
            "RecordLog.finished is empty: an env is still in its first episode, so those that have ended are the short "
            "ones. Record more steps in each env. RecordLog.log has all the steps.",
            stacklevel=4,
        )
    return fair


def _objects(batch: Any) -> np.ndarray:
    """A copy of a batch with a cell for each env."""
    return np.fromiter(cells.each(batch, as_lists=True), object)
