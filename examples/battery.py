"""A home battery that trades against an hourly price. Its action is a mode and a power, and all is in its own units.

python examples/battery.py
"""

import math

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_ac_family import NPG, FlattenSpaces

REST, CHARGE, DISCHARGE = range(3)
CAPACITY_KWH, MOST_KW = 20.0, 10.0
STANDBY_EURO, LOSS_PER_KW = 0.03, 0.012
"""The inverter costs something in each hour that it runs, and loses a share of the energy that grows with the power."""


class Battery(gym.Env):
    """A week, hour by hour. The reward is in euros."""

    observation_space = spaces.Dict(
        stored_kwh=spaces.Box(0, CAPACITY_KWH, (1,)),
        market=spaces.Dict(euro_per_mwh=spaces.Box(-500, 1000, (1,)), clock=spaces.Box(-1, 1, (2,))),
    )
    action_space = spaces.Dict(mode=spaces.Discrete(3), power_kw=spaces.Box(0, MOST_KW, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour, self.stored, self.surprise = 0, 0.0, 0.0
        return self.observe(), {}

    def step(self, action):
        power, earned = float(action["power_kw"][0]), 0.0
        if action["mode"] == CHARGE:
            power = min(power, CAPACITY_KWH - self.stored)
            self.stored += power
            earned = -self.price / 1000 * power * (1 + LOSS_PER_KW * power) - STANDBY_EURO
        elif action["mode"] == DISCHARGE:
            power = min(power, self.stored)
            self.stored -= power
            earned = self.price / 1000 * power * (1 - LOSS_PER_KW * power) - STANDBY_EURO
        self.hour += 1
        self.surprise = 0.8 * self.surprise + self.np_random.normal(0, 15)
        return self.observe(), earned, False, self.hour == 168, {}

    def observe(self):
        angle = 2 * math.pi * self.hour / 24
        self.price = 150 - 40 * math.cos(angle) - 45 * math.cos(2 * angle - 1) + self.surprise
        market = {"euro_per_mwh": np.float32([self.price]), "clock": np.float32([math.cos(angle), math.sin(angle)])}
        return {"stored_kwh": np.float32([self.stored]), "market": market}


def rule(observation, cheap=100, dear=160, power_kw=5.0):
    """Buy while it is cheap and there is room, and sell while it is dear and there is something to sell."""
    price, stored = observation["market"]["euro_per_mwh"][0], observation["stored_kwh"][0]
    mode = CHARGE if price < cheap and stored < CAPACITY_KWH else DISCHARGE if price > dear and stored > 0 else REST
    return {"mode": mode, "power_kw": np.float32([power_kw])}


if __name__ == "__main__":
    model = NPG("MultiInputPolicy", Battery(), seed=0).learn()
    observation, _ = Battery().reset(seed=0)
    print("At midnight, with an empty battery:", model.predict(observation, deterministic=True)[0])
    print(f"A week earns {evaluate_policy(model, Monitor(FlattenSpaces(Battery())))[0]:.2f} euros.")
