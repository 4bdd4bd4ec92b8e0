"""Returns and speed on actions with parts, sets, and a true state for the critic alone. All run at their defaults.

python -m benchmarks.spaces [battery] [dispatcher] [critic_only] [speed] [--seeds 1100 1101 1102] [--algos NPG PPO]
"""

import argparse
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import FlattenObservation, TransformAction, TransformObservation
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks import speed as timing
from benchmarks.interfaces import Noise
from benchmarks.measure import EVALUATION_SEED, cpu_seconds
from examples import battery as battery_example
from examples import dispatcher as dispatcher_example
from sb3_ac_family import NPG

STEPS, EPISODES, PADDED_JOBS = 100_000, 30, 24
ONLY = ["NPG", "PPO"]
Make = Callable[[], gym.Env]


def mean_return(env: gym.Env, act: Callable[[Any], Any]) -> float:
    total = 0.0
    for episode in range(EPISODES):
        observation, ended = env.reset(seed=EVALUATION_SEED + episode)[0], False
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            total, ended = total + float(reward), terminated or truncated
    return total / EPISODES


def report(
    title: str, kind: type, make: Make, seeds: list[int], others: tuple[Make, ...] = (), **settings: Any
) -> None:
    """PPO is given `VecNormalize`, since these tasks are in raw units."""
    if kind.__name__ not in ONLY:
        return
    returns, seconds = [], []
    for seed in seeds:
        env = VecNormalize(make_vec_env(make, seed=seed)) if kind is PPO else make()
        model = kind("MlpPolicy", env, seed=seed, **settings)
        seconds.append(cpu_seconds(lambda model=model: model.learn(STEPS)))

        def act(observation: Any, model: Any = model, env: Any = env) -> Any:
            return model.predict(env.normalize_obs(observation) if kind is PPO else observation, deterministic=True)[0]

        returns.append([mean_return(own(), act) for own in (make, *others)])
    print(
        f"{title}: {np.mean(returns, 0).round(2)} ({np.round(returns, 2).T.tolist()}), {np.mean(seconds):.0f} s",
        flush=True,
    )


def battery(seeds: list[int]) -> None:
    def in_levels() -> gym.Env:
        def action(pair: Any) -> dict[str, Any]:
            return {"mode": pair[0], "power_kw": np.float32([2 * (pair[1] + 1)])}

        return TransformAction(FlattenObservation(battery_example.Battery()), action, spaces.MultiDiscrete([3, 5]))

    print(f"battery, the rule: {mean_return(battery_example.Battery(), battery_example.rule):.2f}")
    report("NPG, Dict action", NPG, battery_example.Battery, seeds)
    for kind in (NPG, PPO):
        report(f"{kind.__name__}, MultiDiscrete", kind, in_levels, seeds)


def dispatcher(seeds: list[int]) -> None:
    def padded(rate: float = 0.4) -> gym.Env:
        def vector(observation: Any) -> np.ndarray:
            jobs = observation["jobs"][:PADDED_JOBS].ravel()
            return np.concatenate([observation["van_km"], jobs, np.zeros(4 * PADDED_JOBS - len(jobs), np.float32)])

        return TransformObservation(task(rate), vector, spaces.Box(-100, 100, (2 + 4 * PADDED_JOBS,)))

    task = dispatcher_example.Dispatcher
    print("dispatcher, the rule:", [round(mean_return(task(rate), dispatcher_example.rule)) for rate in (0.4, 0.8)])
    report("NPG, a set", NPG, task, seeds, (lambda: task(0.8),))
    for kind in (NPG, PPO):
        report(f"{kind.__name__}, padded", kind, padded, seeds, (lambda: padded(0.8),))


class NoisyPendulum(gym.ObservationWrapper):
    """Each reading has noise of a third of its range's radius. The true one comes beside it if that is `told`."""

    def __init__(self, told: bool) -> None:
        super().__init__(gym.make("Pendulum-v1"))
        self._std, free = np.float32([1 / 3, 1 / 3, 8 / 3]), spaces.Box(-np.inf, np.inf, (3,))
        self.observation_space = spaces.Dict({"sensors": free} | ({"true_state": free} if told else {}))

    def observation(self, state: np.ndarray) -> dict[str, np.ndarray]:
        parts = {"sensors": state + self._std * self.np_random.standard_normal(3, np.float32), "true_state": state}
        return {key: parts[key] for key in self.observation_space}


def critic_only(seeds: list[int]) -> None:
    for told in (False, True):
        curves = []
        for seed in seeds:
            options = {"critic_only": ["true_state"]} if told else {}
            env = gym.wrappers.RecordEpisodeStatistics(NoisyPendulum(told), buffer_length=STEPS)
            NPG("MultiInputPolicy", env, seed=seed, policy_kwargs=options).learn(STEPS)
            curves.append(np.reshape(list(env.return_queue)[:500], (5, 100)).mean(1))
        print(f"critic_only={told}, training return in each 20,000 steps: {np.mean(curves, 0).round()}", flush=True)


def speed(_: list[int]) -> None:
    class Idle(Noise):
        def step(self, action: Any) -> tuple:
            return super().step(0)

    def rate(observations: spaces.Space, actions: spaces.Space) -> Callable[[], float]:
        (env := Idle(observations)).action_space = actions
        return timing.training(NPG("MlpPolicy", env, seed=0), 8192)

    def box(size: int) -> spaces.Box:
        return spaces.Box(0, 10, (size,))

    nested = spaces.Dict(own=box(4), market=spaces.Dict(prices=box(8), clock=box(4)))
    parts = rate(nested, spaces.Dict(mode=spaces.Discrete(3), power=box(2)))
    timing.compare("a Dict action and nested observations / flat Boxes", parts, rate(box(16), box(3)))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (battery, dispatcher, critic_only, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1100, 1101, 1102])
    parser.add_argument("--algos", nargs="+", default=list(ONLY))
    arguments = parser.parse_args()
    ONLY[:] = arguments.algos
    for name in arguments.parts:
        parts[name](arguments.seeds)
