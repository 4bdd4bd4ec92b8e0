"""NPG at its defaults with masks, with memory and on small grids, beside sb3-contrib's and SB3's PPO.

python -m benchmarks.masks_and_memory [taxi] [rates] [velocities] [cue]
"""

import sys
import time
from typing import Any

import gymnasium as gym
import numpy as np
from sb3_contrib import MaskablePPO
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.cue import Cue
from benchmarks.measure import EVALUATION_SEED, ZooRun
from benchmarks.speed import compare, training
from sb3_ac_family import NPG, exact_return, with_masks

SEEDS = (1011, 1012, 1013)


def report(title: str, values: Any) -> None:
    print(f"{title}: mean {np.mean(values):.4g} ({', '.join(f'{value:.4g}' for value in values)})", flush=True)


def taxi_mask(env: Any) -> np.ndarray:
    return env.unwrapped.action_mask(env.unwrapped.s)


class Strict(gym.Wrapper):
    def step(self, action: Any) -> Any:
        if not taxi_mask(self)[action]:
            raise ValueError("A forbidden action")
        return super().step(action)


def taxi() -> None:
    models = (NPG("MlpPolicy", Strict(gym.make("Taxi-v4")), seed=seed).learn(1_000_000) for seed in (1014, 1015, 1016))
    report("Taxi-v4, exact return at 1M steps", [exact_return(model, "Taxi-v4") for model in models])


def rates() -> None:
    ours = training(NPG("MlpPolicy", "Taxi-v4", seed=0), 4096)
    peer = MaskablePPO("MlpPolicy", ActionMasker(gym.make("Taxi-v4"), taxi_mask), seed=0, device="cpu")
    compare("NPG / MaskablePPO, Taxi-v4", ours, training(peer, 2048))
    compare(
        "NPG, with masks / without", ours, training(NPG("MlpPolicy", "Taxi-v4", seed=0, use_action_mask=False), 4096)
    )


class TimeTo475(BaseCallback):
    """The CPU seconds of training until the greedy policy first scores 475 in 10 episodes, tried every 8,192 steps."""

    def __init__(self, env: Any, stops: bool) -> None:
        super().__init__()
        self.env, self.stops, self.seconds, self.start = env, stops, np.inf, time.process_time()

    def _on_step(self) -> bool:
        if self.num_timesteps % 8192 == 0 and self.seconds == np.inf:
            paused = time.process_time()
            if isinstance(self.env, VecNormalize):
                self.env.obs_rms = self.model.get_vec_normalize_env().obs_rms
            if evaluate_policy(self.model, self.env, 10)[0] >= 475:
                self.seconds = paused - self.start
            self.start += time.process_time() - paused
        return not (self.stops and self.seconds < np.inf)


def velocities() -> None:
    task, rows = "CartPoleNoVel-v1", []
    for seed in SEEDS:
        env = make_vec_env(task, 10, seed=EVALUATION_SEED)
        model = NPG("MlpLstmPolicy", task, seed=seed).learn(200_000, ours := TimeTo475(env, stops=False))
        run = ZooRun("ppo_lstm", task, seed)
        run.learn(theirs := TimeTo475(run.manager.create_envs(10, eval_env=True), stops=True))
        rows.append((evaluate_policy(model, env, 20)[0], ours.seconds, theirs.seconds))
    for title, values in zip(
        ("return at 200k steps", "seconds to 475", "RecurrentPPO's"), np.transpose(rows), strict=True
    ):
        report(f"{task}, {title}", values)


def cue() -> None:
    for policy in ("MlpLstmPolicy", "MlpPolicy"):
        models = (NPG(policy, Cue(), seed=seed).learn(50_000) for seed in SEEDS)
        report(f"cue, {policy}, share right", [evaluate_policy(model, with_masks(Cue()), 400)[0] for model in models])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (taxi, rates, velocities, cue)}
    for name in sys.argv[1:] or parts:
        parts[name]()
