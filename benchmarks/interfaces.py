"""NPG's speed over a peer's through each interface that users call, on a small task and a large one.

    python -m benchmarks.interfaces

The small task has 4 observations and the default networks, and the large one 256 and networks of 256×256. The env costs
next to nothing, so the ratios are the algorithms' own. The peer is TRPO, or `MaskablePPO` with masks.
"""

import contextlib
import io
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from sb3_contrib import TRPO, MaskablePPO
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.measure import ZooRun, cpu_seconds
from sb3_ac_family import NPG

STEPS, TURNS = 2048, 3
SIZES = {"Small": (4, [64, 64]), "Large": (256, [256, 256])}


class Noise(gym.Env):
    """Episodes of 100 steps through observations that were drawn beforehand."""

    action_space = spaces.Discrete(4)

    def __init__(self, space: spaces.Space) -> None:
        self.observation_space, self._observations = space, [space.sample() for _ in range(101)]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        self._time = 0
        return self._observations[0], {}

    def step(self, action: Any) -> tuple:
        self._time += 1
        return self._observations[self._time], float(action == self._time % 4), self._time == 100, False, {}


def cases(size: int, widths: list[int], folder: Path) -> dict[str, Callable[[Any], Callable[[], Any]]]:
    """For each interface, a function from an algorithm to the work that is timed."""
    box = spaces.Box(-1, 1, (size,))

    def build(kind: Any, env: Any = None, policy: str = "MlpPolicy") -> Any:
        return kind(policy, env or Noise(box), seed=0, device="cpu", policy_kwargs={"net_arch": widths})

    def learning(model: Any, callback: Any = None) -> Callable[[], Any]:
        return partial(model.learn, STEPS, callback, reset_num_timesteps=False)

    def saving_and_loading(kind: Any) -> Callable[[], Any]:
        model = build(kind).learn(STEPS)
        return lambda: (model.save(folder / "model"), kind.load(folder / "model", device="cpu"))

    def masked(kind: Any) -> Any:
        return build(NPG if kind is NPG else MaskablePPO, ActionMasker(Noise(box), lambda _: np.arange(4) > 0))

    parts = spaces.Dict(position=box, gear=spaces.Discrete(3))
    return {
        "the constructor": lambda kind: partial(build, kind),
        "`learn`": lambda kind: learning(build(kind)),
        "with a callback": lambda kind: learning(build(kind), lambda *_: True),
        "under `VecNormalize`": lambda kind: learning(build(kind, VecNormalize(make_vec_env(partial(Noise, box))))),
        "with masks": lambda kind: learning(masked(kind)),
        "Dict observations": lambda kind: learning(build(kind, Noise(parts), "MultiInputPolicy")),
        "Discrete observations": lambda kind: learning(build(kind, Noise(spaces.Discrete(size)))),
        "`evaluate_policy`": lambda kind: partial(evaluate_policy, (model := build(kind)), model.get_env(), 5),
        "`save` and `load`": saving_and_loading,
    }


def ratio(ours: Callable[[], Any], peer: Callable[[], Any]) -> str:
    """The two take turns, and the first turn warms up."""
    turns = [cpu_seconds(peer) / cpu_seconds(ours) for _ in range(TURNS + 1)]
    return f"{statistics.median(turns[1:]):.1f}×"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        columns = [cases(*size, Path(name)) for size in SIZES.values()]
        print(f"| | {' | '.join(SIZES)} |\n|---|--:|--:|")
        for interface in columns[0]:
            ratios = [ratio(own[interface](NPG), own[interface](TRPO)) for own in columns]
            print(f"| {interface} | {' | '.join(ratios)} |", flush=True)
    with contextlib.redirect_stdout(io.StringIO()):
        entries = [lambda key=key: ZooRun(key, "CartPole-v1", 0, 4 * STEPS).learn() for key in ("npg", "trpo")]
        zoo = ratio(*entries)
    print(f"| the zoo's entries for CartPole-v1 | {zoo} | |")
