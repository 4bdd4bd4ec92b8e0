"""A van that collects fees from a changing set of waiting jobs. The jobs come as a `Sequence`, in no order.

python examples/dispatcher.py
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_ac_family import NPG, FlattenSpaces

TOWN_KM, KM_PER_MINUTE, REACH_KM, WAIT_MINUTES = 10.0, 0.8, 0.8, 20
HEADINGS = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])


class Dispatcher(gym.Env):
    """A shift of 200 minutes. A job is its km east and north of the van, its fee in euros, and its minutes left."""

    observation_space = spaces.Dict(
        van_km=spaces.Box(0, TOWN_KM, (2,)), jobs=spaces.Sequence(spaces.Box(-100, 100, (4,)), stack=True)
    )
    action_space = spaces.Discrete(len(HEADINGS))

    def __init__(self, jobs_per_minute=0.4):
        self.jobs_per_minute = jobs_per_minute

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.minute, self.van, self.jobs = 0, np.full(2, TOWN_KM / 2), np.zeros((0, 4))
        return self.observe(), {}

    def step(self, action):
        self.minute += 1
        self.van = (self.van + KM_PER_MINUTE * HEADINGS[action]).clip(0, TOWN_KM)
        served = np.hypot(*(self.jobs[:, :2] - self.van).T) < REACH_KM
        fees = float(self.jobs[served, 2].sum())
        self.jobs[:, 3] -= 1
        self.jobs = self.jobs[~served & (self.jobs[:, 3] > 0)]
        for _ in range(self.np_random.poisson(self.jobs_per_minute)):
            job = [*self.np_random.uniform(0, TOWN_KM, 2), self.np_random.uniform(5, 25), WAIT_MINUTES]
            self.jobs = np.vstack([self.jobs, job])
        return self.observe(), fees, False, self.minute == 200, {}

    def observe(self):
        return {"van_km": np.float32(self.van), "jobs": np.float32(self.jobs - [*self.van, 0, 0])}


def rule(observation):
    """Head for the nearest job."""
    offsets = observation["jobs"][:, :2] if len(observation["jobs"]) else TOWN_KM / 2 - observation["van_km"][None]
    return int((HEADINGS @ offsets[np.abs(offsets).sum(1).argmin()]).argmax())


if __name__ == "__main__":
    model = NPG("MultiInputPolicy", Dispatcher(), seed=0).learn()
    for rate in (0.4, 0.8):
        fees, _ = evaluate_policy(model, Monitor(FlattenSpaces(Dispatcher(rate))))
        print(f"With {rate} new jobs a minute, a shift earns {fees:.0f} euros.")
