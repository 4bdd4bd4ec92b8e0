"""Envs whose spaces have parts. Each checks every action that it is given against its own space."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

VECTOR = spaces.Box(-1, 1, (2,))
MIXED = spaces.Dict(
    arm=spaces.Tuple([spaces.Box(10, 20, (2,)), spaces.MultiBinary(2)]),
    gears=spaces.MultiDiscrete([2, 3], start=[1, -1]),
    mode=spaces.Discrete(3, start=-1),
    notch=spaces.Box(0, 4, (1,), np.int64),
)
HYBRID = spaces.Dict(mode=spaces.Discrete(3), power=spaces.Box(0, 50, (1,)))
NESTED = spaces.Dict(
    robot=spaces.Dict(joints=spaces.Box(90, 110, (2, 2)), hand=spaces.Tuple([spaces.Discrete(3, start=1), VECTOR])),
    jobs=spaces.Sequence(spaces.Dict(size=VECTOR, kind=spaces.Discrete(2))),
    points=spaces.Sequence(spaces.Box(0, 1000, (3,)), stack=True),
)


class Sampled(gym.Env):
    """Episodes of 5 steps, cut by a time limit, through random observations. It pays `reward(observation, action)`."""

    def __init__(self, observation_space=VECTOR, action_space=HYBRID, reward=None):
        self.observation_space, self.action_space, self.reward = observation_space, action_space, reward
        self._pool, self.actions = self._drawn(), []

    def _drawn(self):
        self.observation_space.seed(0)
        return [self.observation_space.sample() for _ in range(40)]

    def observe(self):
        self.seen = self._pool[self.np_random.integers(len(self._pool))]
        return self.seen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(action)
        self.time += 1
        reward = self.reward(self.seen, action) if self.reward else self.np_random.integers(3)
        return self.observe(), float(reward), False, self.time == 5, {}


def best_hybrid(observation, action):
    """Mode 2 at 35 kW where the first reading is positive, and otherwise mode 0 at 15 kW."""
    mode, power = (2, 35) if observation[0] > 0 else (0, 15)
    return (action["mode"] == mode) - abs(action["power"][0] - power) / 25


class MaskInObservation(Sampled):
    """It refuses an action that the mask forbids. The mask is `layout(allowed)` for the mode's options."""

    def __init__(self, action_space, mask_space, layout=lambda allowed: allowed, mode=lambda action: action):
        self._layout, self._mode = layout, mode
        super().__init__(spaces.Dict(action_mask=mask_space, observation=VECTOR), action_space)

    def _drawn(self):
        masks = [np.int8(mask) for mask in ([1, 0, 0], [0, 1, 1], [0, 0, 1], [1, 1, 0])]
        self._allowed = masks
        return [{"action_mask": self._layout(mask), "observation": np.zeros(2, np.float32)} for mask in masks]

    def allows(self, observation, action):
        index = next(index for index, own in enumerate(self._pool) if own is observation)
        return self._allowed[index][self._mode(action)]

    def step(self, action):
        assert self.allows(self.seen, action)
        return super().step(action)


FROM_ZERO = spaces.Dict(jobs=NESTED["jobs"], hand=spaces.Tuple([spaces.Discrete(3), VECTOR]))
"""SB3's own algorithms take no Discrete that starts elsewhere."""
gym.register("NestedHybrid-v0", lambda: Sampled(FROM_ZERO, HYBRID), disable_env_checker=True)
gym.register("Hybrid-v0", Sampled, disable_env_checker=True)
