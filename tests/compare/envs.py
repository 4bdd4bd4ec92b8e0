"""A user's package of envs, which also lets tests see and steer what a run does."""

import os
import time
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ac_family.compare.experiments import SEEDS_PER_RUN

reset_seeds = []


class Probe(gym.Env):
    """Five steps that each pay `pay` times the action, plus noise that depends on the env's seed alone."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, pay=1.0, noise=0.0):
        self.pay, self.noise = pay, noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            reset_seeds.append(seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), self.pay * action + self.noise * self.np_random.normal(), self.steps == 5, False, {}

    def observe(self):
        return self.np_random.uniform(-1, 1, 2).astype(np.float32)


class DictProbe(Probe):
    observation_space = spaces.Dict({"place": Probe.observation_space, "step": spaces.Discrete(6)})

    def observe(self):
        return {"place": super().observe(), "step": self.steps}


class Troubled(Probe):
    """Misbehaves in the runs of some seeds. While the file `gate` exists, seed 1 writes its pid there and waits."""

    def __init__(self, raises=(), exits=(), gate=None):
        super().__init__()
        self.raises, self.exits, self.gate = raises, exits, gate

    def reset(self, *, seed=None, options=None):
        run = None if seed is None else seed // SEEDS_PER_RUN
        if run in self.raises:
            raise RuntimeError("the <motor> stalled")
        if run in self.exits:
            os._exit(7)
        if run == 1 and self.gate:
            # Never created here: a gate that has just been removed would come back, and stay shut.
            with suppress(FileNotFoundError), open(self.gate, "r+") as file:
                file.write(f"{os.getpid():<10}")
            while Path(self.gate).exists():
                time.sleep(0.05)
        return super().reset(seed=seed)


class MasksInInfo(Probe):
    """One action of four is allowed, and the observation does not say which. A step pays 1 for taking it."""

    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], self.draw_mask()

    def step(self, action):
        if not self.mask[action]:
            raise RuntimeError("a forbidden action")
        return *super().step(1)[:4], self.draw_mask()

    def draw_mask(self):
        self.mask = np.eye(4, dtype=np.int8)[self.np_random.integers(4)]
        return {"action_mask": self.mask}


class MasksByMethod(MasksInInfo):
    def draw_mask(self):
        super().draw_mask()
        return {}

    def action_masks(self):
        return self.mask.astype(bool)


for env_class in (Probe, DictProbe, Troubled, MasksInInfo, MasksByMethod):
    gym.register(f"lab/{env_class.__name__}-v2", entry_point=f"{__name__}:{env_class.__name__}")
