"""Copies of the policy at given step counts.

They are scored after training, so that evaluation takes none of its time and draws none of its random numbers.
"""

import io
import os
import time
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_ac_family.files.atomic import atomic_write


def read_clocks() -> np.ndarray:
    """Wall seconds, and the CPU seconds of this process and of all that it has started, such as A3C's workers."""
    own = os.times()
    cpu = time.process_time() + own.children_user + own.children_system
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            cpu += sum(child.cpu_times()[:4])
    return np.array([time.perf_counter(), cpu])


class Snapshots(BaseCallback):
    """Keeps, for each step count of `grid`, the policy after every update made from that many steps.

    An update follows the step that completes its batch, so the copy for n steps is taken at the first step past n,
    or when training ends at n. Past the last count it stops training: no algorithm gets to finish its rollout.
    """

    only_watches = True

    def __init__(self, grid: list[int], folder: Path, on_progress: Callable[[float], None]) -> None:
        super().__init__()
        self.grid = grid
        self.folder = folder
        self.on_progress = on_progress
        self.times: list[tuple[float, float]] = []
        self.policy_changed = False
        self._earlier_statistics: Any = None

    def _on_training_start(self) -> None:
        self._save(self.model.policy.state_dict(), "first")
        self._start = read_clocks()

    def _on_step(self) -> bool:
        self._take_up_to(self.num_timesteps - 1)
        if len(self.times) == len(self.grid):
            return False
        if self.num_timesteps + self.model.n_envs > self.grid[len(self.times)]:
            self._earlier_statistics = deepcopy(self._statistics())  # VecNormalize learns from the next step at once.
        return True

    def _on_training_end(self) -> None:
        # The zoo calls this after an error too, even one raised before there was a model to read.
        self._take_up_to(self.num_timesteps)

    def _take_up_to(self, timesteps: int) -> None:
        while (point := len(self.times)) < len(self.grid) and self.grid[point] <= timesteps:
            paused = read_clocks()
            wall, cpu = (paused - self._start).round(6).tolist()
            self.times.append((wall, cpu))
            weights = self.model.policy.state_dict()
            self._save((weights, self._earlier_statistics or self._statistics()), point)
            self._earlier_statistics = None
            if point == len(self.grid) - 1:
                first = th.load(self._file("first"), weights_only=False)
                self.policy_changed = any(not np.array_equal(_host(first[k]), _host(weights[k])) for k in first)
            self.on_progress(self.grid[point] / self.grid[-1])
            self._start += read_clocks() - paused

    def restore(self, point: int, evaluation_env: VecEnv) -> None:
        """Put the model, and the normalisation of its env and of `evaluation_env`, back as they were at `point`."""
        weights, statistics = th.load(self._file(point), weights_only=False)
        self.model.policy.load_state_dict(weights)
        for normalizer in (self.model.get_vec_normalize_env(), unwrap_vec_normalize(evaluation_env)):
            if normalizer is not None and statistics is not None:
                normalizer.obs_rms = statistics

    def _statistics(self) -> Any:
        return getattr(self.model.get_vec_normalize_env(), "obs_rms", None)

    def _save(self, content: Any, point: int | str) -> None:
        # Through memory, since torch reports a full disk as an "unexpected pos".
        th.save(content, buffer := io.BytesIO())
        with atomic_write(self._file(point)) as file:
            file.write(buffer.getbuffer())

    def _file(self, point: int | str) -> Path:
        return self.folder / f"{point}.pt"


def _host(value: object) -> np.ndarray:
    return np.asarray(value.cpu() if isinstance(value, th.Tensor) else value)
