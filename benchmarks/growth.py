"""How NPG's time and peak memory grow with the rollout, the envs, the parameters and the budget.

    python -m benchmarks.growth

Each row runs in a process of its own. Memory is what training adds to the peak resident size.
"""

import resource
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.measure import cpu_seconds
from sb3_ac_family import NPG


class Frames(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(256, size=(4, 84, 84), dtype=np.uint8), {}

    def step(self, action):
        return self.reset()[0], float(action), self.np_random.random() < 0.01, False, {}


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def vectors(n_steps: int = 2048, n_envs: int = 1, width: int = 64, budget: int = 40_960) -> str:
    NPG("MlpPolicy", "CartPole-v1", n_steps=16).learn(16)  # Loads what torch imports lazily.
    before, env = peak_megabytes(), make_vec_env("CartPole-v1", n_envs, seed=0)
    model = NPG("MlpPolicy", env, n_steps=n_steps, seed=0, policy_kwargs={"net_arch": [width, width]})
    seconds = cpu_seconds(lambda: model.learn(budget))
    return f"{1e6 * seconds / budget:.0f} | {peak_megabytes() - before:.0f}"


def batched(n_envs: int) -> str:
    NPG("MlpPolicy", "CartPole-v1", n_steps=16).learn(16)
    before, model = peak_megabytes(), NPG("MlpPolicy", gym.make_vec("CartPole-v1", n_envs), seed=0, device="cpu")
    seconds = cpu_seconds(lambda: model.learn(4 * 32 * n_envs))
    return f"{1e6 * seconds / model.num_timesteps:.1f} | {peak_megabytes() - before:.0f}"


def images(frames: int) -> str:
    """The stored frames are taken off the peak."""
    NPG("CnnPolicy", Frames(), n_steps=2, device="cpu").learn(2)
    before, env = peak_megabytes(), gym.wrappers.vector.RecordEpisodeStatistics(gym.vector.SyncVectorEnv([Frames] * 16))
    model = NPG("CnnPolicy", env, n_steps=frames // 16, n_critic_updates=1, cg_max_steps=3, seed=0, device="cpu")
    seconds = cpu_seconds(lambda: model.learn(frames))
    stored = model.trajectory.all_observations.nbytes / 2**20
    return f"{1e6 * seconds / frames:,.0f} | {peak_megabytes() - before - stored:,.0f}"


ROWS = {
    "defaults on CartPole-v1, 40,960 steps": (vectors, {}),
    "10× the rollout": (vectors, {"n_steps": 20_480}),
    "10× the envs, and so the rollout": (vectors, {"n_envs": 10}),
    "10× the parameters": (vectors, {"width": 210}),
    "10× the budget": (vectors, {"budget": 409_600}),
    "1,024 batched CartPoles": (batched, {"n_envs": 1024}),
    "10,240 of them": (batched, {"n_envs": 10_240}),
    "`CnnPolicy`, one update of 2,048 frames of 84×84×4": (images, {"frames": 2048}),
    "the same of 16,384": (images, {"frames": 16_384}),
}

if __name__ == "__main__":
    print("| | CPU µs a step | Peak MB |\n|---|--:|--:|")
    for name, (measure, options) in ROWS.items():
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            print(f"| {name} | {process.submit(measure, **options).result()} |", flush=True)
