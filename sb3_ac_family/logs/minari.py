"""A Minari dataset as a log. Minari itself is not imported."""

from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd

from sb3_ac_family.logs.cells import each


def from_minari(dataset: Any, probability: str | None = "probability") -> pd.DataFrame:
    """The log of a Minari dataset.

    Args:
        dataset: A `MinariDataset` that was collected with `record_infos=True`.
        probability: The key under which each step's info holds the chance or density of the action that made the step.
            None leaves the column out.
    """
    columns: dict[str, list[Any]] = defaultdict(list)
    for episode in dataset.iterate_episodes():
        n_steps, infos, observations = len(episode.rewards), episode.infos or {}, list(each(episode.observations, True))
        if not n_steps:
            continue
        if probability is not None:
            if probability not in infos:
                raise ValueError(
                    f"The infos of episode {episode.id} have no {probability!r}, only {sorted(infos)}. If another key "
                    "holds the behaviour policy's probability of each action, use from_minari(dataset, key)."
                )
            columns["probability"] += np.ravel(infos[probability][-n_steps:]).tolist()  # The first info is the reset's.
        if len(masks := list(each(infos.get("action_mask", []), True))) > n_steps:
            columns["action_mask"] += masks[:n_steps]
        columns["episode"] += [episode.id] * n_steps
        columns["observation"] += observations[:-1]
        columns["action"] += each(episode.actions, True)
        columns["reward"] += each(episode.rewards)
        columns["truncated"] += [False] * (n_steps - 1) + [not episode.terminations[-1]]
        columns["unfinished"] += [False] * (n_steps - 1) + [not (episode.terminations[-1] or episode.truncations[-1])]
        columns["next_observation"] += observations[1:]
    return pd.DataFrame(columns)
