"""Add a saved model of each class that has none in the present format: `python -m tests.saved.write`.

Beside each goes a record of its settings and its behaviour, which later releases must reproduce.
"""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np

import sb3_ac_family
from sb3_ac_family.files.archive import FORMAT_VERSION
from tests.probes import snapshot

FOLDER = Path(__file__).parent
CLASSES = {name: kind for name, kind in vars(sb3_ac_family).items() if hasattr(kind, "default_timesteps")}
TABLES = ("q_values", "visit_counts", "state_values", "cumulative_weights", "q_standard_errors", "exploration_rate")


def env_id(name):
    return "FrozenLake-v1" if "MC" in name else "Pendulum-v1" if name in ("PathwisePG", "NPG") else "CartPole-v1"


def describe(model):
    """What a user can see of a model, as plain lists and numbers."""
    space = model.observation_space
    observations = np.arange(16) if space.shape == () else np.linspace(-1, 1, 8 * space.shape[0]).reshape(8, -1)
    seen = {name: getattr(model, name, None) for name in (*sorted(model.all_keywords()), *TABLES, "num_timesteps")}
    seen |= snapshot(model) | {"actions": model.predict(observations, deterministic=True)[0]}
    arrays = {name: np.asarray(value) for name, value in seen.items() if isinstance(value, int | float | np.ndarray)}
    return {name: array.tolist() for name, array in arrays.items()}


def write(model, path):
    path.parent.mkdir(exist_ok=True)
    model.save(path)
    path.with_suffix(".json").write_text(json.dumps(describe(model)) + "\n")


if __name__ == "__main__":
    for name, kind in CLASSES.items():
        path = FOLDER / f"format_{FORMAT_VERSION}_json" / f"{name}.zip"
        if path.exists():
            continue
        options = {} if "MC" in name else {"policy_kwargs": {"net_arch": [4]}}
        options |= {"buffer_size": 300, "learning_starts": 100} if name == "PathwisePG" else {}
        policy = "TabularPolicy" if "MC" in name else "MlpPolicy"
        model = kind(policy, env_id(name), gamma=0.9, seed=0, **options).learn(3000 if "MC" in name else 600)
        write(model, path)
        if name == "PathwisePG":
            model.save_replay_buffer(path.with_suffix(".pkl"))
    # Under a short time limit, the prediction classes also save the tails of their returns.
    for name in ("MCPrediction", "OffPolicyMCPrediction"):
        path = FOLDER / f"format_{FORMAT_VERSION}_json_tails" / f"{name}.zip"
        if not path.exists():
            env, target = gym.make(env_id(name), max_episode_steps=10), [[0.2, 0.3, 0.3, 0.2]] * 16
            write(CLASSES[name]("TabularPolicy", env, gamma=0.9, seed=0, target_policy=target).learn(15_000), path)
