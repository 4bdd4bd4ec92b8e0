"""The episodes under way in a file of format 2, laid out by part as they are now."""

from typing import Any

import numpy as np

from sb3_ac_family.adapters.batched import Totals, finished_episodes
from sb3_ac_family.adapters.step import Step, step_of
from sb3_ac_family.declarations import PlainData
from sb3_ac_family.experience.collector import Model


class Format2Step(PlainData):
    """Its attributes are `new_obs`, `rewards`, `dones`, `_infos`, `choices` and `breaks`."""


def under_way_of_format_2(model: Model, saved: dict[str, Any]) -> dict[str, Any]:
    states, trajectory, env = saved["states"], saved["trajectory"], saved["env"]
    if "_backlog" in states:
        states["_queues"] = states.pop("_backlog")
    if "monitor" in env:
        env["monitors"] = [env.pop("monitor")]
    if "batched" in env:
        device, totals, latest = env["batched"]
        env["batched"] = (device, *totals, latest and latest["ends"])
    for totals in saved["uncounted"]:
        model._count_episodes(len(ended := finished_episodes(Totals(*totals), 0.0, model.n_envs)), ended)
    return {
        "states": states,
        "global_draws": saved["global_draws"],
        "env": env | {"normalizer": saved.get("normalizer")},
        "collector": _pending(vars(saved["step"]), trajectory) if saved["step"] else {},
        "trajectory": trajectory | ({"sde": saved["sde"]} if saved.get("sde") else {}),
        "policy": saved["tails"],
    }


def _pending(old: dict[str, Any], trajectory: dict[str, Any]) -> dict[str, Any]:
    row, infos, observations, rewards = trajectory["pos"], old["_infos"], old["new_obs"], old["rewards"]
    trajectory["choices"][row], trajectory["dones"][row] = old["choices"], old["breaks"]
    # Only replay reads how a pending step's episodes ended, and only its files have the infos.
    step = Step(observations, rewards, old["dones"], old["dones"], old["dones"], observations)
    if infos:
        step = step_of(observations, rewards, np.array(["terminal_observation" in info for info in infos]), infos)
        step.starts, step.idle = (
            old["dones"],
            trajectory["notes"]["idle"][row] if "idle" in trajectory["notes"] else None,
        )
    return {"step": step.arrays(), "infos": infos}
