"""What a file holds so that a run goes on exactly as it would have, in an env that is in the same state."""

import random
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_ac_family.declarations import PlainData, state
from sb3_ac_family.envs.vectorized import BatchedVecEnv, BatchStep
from sb3_ac_family.experience.collector import Collector
from sb3_ac_family.experience.env_copies import EnvParts
from sb3_ac_family.experience.monitor import BoundedMonitor
from sb3_ac_family.experience.quick_env import QuickVecEnv
from sb3_ac_family.experience.steps import Infos, Step
from sb3_ac_family.maths.arrays import like, map_arrays, on_device, on_host


class Resumable(Collector):
    """Gathers the state that is declared as resumed, and any rollout and step under way. It can be copied, too."""

    _global_draws: tuple | None = state(None)
    """The global generators as the last `learn` left them. SB3's buffers and noise draw from those."""

    def _is_continuing(self, reset_num_timesteps: bool) -> bool:
        return not reset_num_timesteps and self._last_obs is not None and self._last_obs is self._left_at

    def _under_way(self) -> dict[str, Any]:
        step, steps = self._step_under_way, self.trajectory
        is_open = self._is_showing_rollout or (not steps.closed and (steps.pos > 0 or step is not None))
        return {
            "states": {name: value for name, value in vars(self).items() if self._is_resumed(name)},
            "global_draws": self._global_draws or global_draws(self.device),
            "trajectory": steps.contents(with_steps=is_open),
            "step": step and self._kept_of(step),
            "uncounted": tuple(map(tuple, self._uncounted)),
            "env": self._progress_of_env(),
            "tails": {name: vars(table.tails) for name, table in getattr(self.policy, "tables", {}).items()},
        }

    def _is_resumed(self, name: str) -> bool:
        return name in self.states and self.states[name].resumed

    def _kept_of(self, step: Step) -> Step:
        rewards = dict.get(self._seen or {}, "rewards", step.rewards)  # An earlier callback may have replaced them.
        kept = Step(plain(step.new_obs), like(rewards, step.rewards), step.dones, self._infos_to_keep(step))
        kept.choices, kept.observations, kept.breaks = step.choices, plain(step.observations), step.breaks
        return kept

    def _infos_to_keep(self, step: Step) -> Infos:
        """What `_after_step` will want of them."""
        return []

    def _resume(self, saved: dict[str, Any]) -> None:
        self._restore_env(saved["env"])
        self._before_resuming()
        saved = moved_to(self.device, saved)
        vars(self).update(saved["states"], _global_draws=saved["global_draws"], _step_under_way=saved["step"])
        self._uncounted, self._left_at = saved["uncounted"], self._last_obs
        self.trajectory.restore(saved["trajectory"])
        for name, tails in saved["tails"].items():
            vars(self.policy.tables[name].tails).update(tails)

    def _before_resuming(self) -> None:
        """The env is ready, and the trajectory is about to be filled."""

    def _finish_step(self) -> None:
        """Record the step that a callback was looking at when it saved the model."""
        step, self._step_under_way = self._step_under_way, None
        if step is not None:
            self._keep(step)

    # The model makes its own `VecEnv` around a bare env. What that has counted is not part of the user's env.

    def _progress_of_env(self) -> dict[str, Any]:
        simulator = self.env and self.env.unwrapped
        if isinstance(simulator, QuickVecEnv) and isinstance(monitor := simulator.envs[0], BoundedMonitor):
            return {"monitor": (float(sum(monitor.rewards)), len(monitor.rewards) + monitor._summed_steps)}
        if not isinstance(simulator, BatchedVecEnv):
            return {}
        latest = None
        if simulator.latest and (resting := simulator.resting) is not None and resting.any():
            bare = replace(simulator.latest, observations=None, info={}, final_info={}, reset_info={}, previous=None)
            latest = vars(bare.on_host()) | {"totals": None}
        return {"batched": (simulator.tensor_device, on_host((simulator._returns, simulator._lengths)), latest)}

    def _restore_env(self, progress: dict[str, Any]) -> None:
        simulator = self.env and self.env.unwrapped
        if (
            isinstance(simulator, QuickVecEnv)
            and isinstance(monitor := simulator.envs[0], BoundedMonitor)
            and monitor.needs_reset
        ):
            total, length = progress.get("monitor", (0.0, 0))
            monitor.needs_reset, monitor.rewards, monitor._summed_steps = False, [total], length - 1
        elif isinstance(simulator, BatchedVecEnv) and "batched" in progress and simulator.latest is None:
            device, totals, latest = progress["batched"]
            simulator.tensor_device = device
            simulator._returns, simulator._lengths = totals if device is None else on_device(totals, device)
            if latest:
                flags = {
                    name: latest[name] if device is None else on_device(latest[name], device)
                    for name in ("ends", "idle")
                }
                simulator.latest = BatchStep(**latest | flags)

    # Copies

    def __getstate__(self) -> dict[str, Any]:
        """A copy has everything but the logger, whose files are the original's."""
        kept = super().__getstate__() | {"_logger": Logger(None, []), "_custom_logger": False}
        if self._step_under_way:
            kept["_step_under_way"] = self._kept_of(self._step_under_way)
        return kept | {"env": EnvParts.of(self.env), "_vec_normalize_env": None}

    def __setstate__(self, kept: dict[str, Any]) -> None:
        vars(self).update(kept, env=kept["env"].assembled())
        self._vec_normalize_env = None if self.env is None else unwrap_vec_normalize(self.env)


def moved_to(device: th.device, value: Any) -> Any:
    """A file's tensors are on the CPU."""
    if isinstance(value, PlainData):
        vars(value).update(moved_to(device, vars(value)))
    elif isinstance(value, list):
        return [moved_to(device, item) for item in value]
    elif isinstance(value, dict | tuple):
        return map_arrays(partial(moved_to, device), value)
    return value.to(device) if isinstance(value, th.Tensor) else value


def plain(observations: Any) -> Any:
    """Without the masks that an evaluation on the same env may have attached."""
    if isinstance(observations, dict | tuple):
        return dict(observations) if isinstance(observations, dict) else tuple(observations)
    return np.asarray(observations) if isinstance(observations, np.ndarray) else observations


def global_draws(device: Any) -> tuple:
    version, numbers, gauss = random.getstate()
    on_gpu = th.cuda.get_rng_state(device).numpy() if device.type == "cuda" else None
    return np.random.get_state(), (version, np.array(numbers, np.uint32), gauss), th.get_rng_state().numpy(), on_gpu  # noqa: NPY002


def set_global_draws(draws: tuple, device: Any) -> None:
    of_numpy, (version, numbers, gauss), of_torch, on_gpu = draws
    np.random.set_state(of_numpy)  # noqa: NPY002
    random.setstate((version, tuple(numbers.tolist()), gauss))
    th.set_rng_state(th.from_numpy(of_torch))
    if on_gpu is not None and device.type == "cuda":
        th.cuda.set_rng_state(th.from_numpy(on_gpu), device)
