"""Saving a model: its settings, what SB3 saves, and the state that is declared as saved. `files/` has the format."""

import math
from collections.abc import Iterable
from contextlib import suppress
from operator import attrgetter
from typing import Any

import cloudpickle
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule

from sb3_ac_family.core.resuming import under_way
from sb3_ac_family.experience.collector import Model
from sb3_ac_family.files import archive, known
from sb3_ac_family.files.atomic import File
from sb3_ac_family.files.schedules import tabulate
from sb3_ac_family.maths.arrays import on_host

PARAMETERS, UNDER_WAY, OWN_SCHEDULE = "parameters:", "under_way:", "lr_schedule:"
"""The fields that are no attributes."""
POSITION = ("_last_obs", "_last_episode_starts", "_masks")
"""The fields of the collector's position."""
MOST_EXACT_POINTS = 20_000


def save(model: Model, path: File, exclude: Iterable[str], include: Iterable[str]) -> None:
    model.collector.count_episodes(model)
    state_dicts, variables = model._get_torch_save_params()
    left_out = {*exclude, *model._excluded_save_params()}.difference(include)
    left_out |= {name.partition(".")[0] for name in (*state_dicts, *variables)}
    fields = vars(model) | dict(zip(POSITION, on_host(model.collector.position()), strict=True))
    fields = {name: value for name, value in fields.items() if name not in left_out}
    for name, item in model.settings.items():
        if getattr(item.rule, "takes_schedules", False) and name in fields:
            fields[name] = _as_data(model, fields[name])
    fields = {"algorithm_name": model.algorithm_name, **fields, PARAMETERS: model.get_parameters()}
    fields[PARAMETERS] |= {name: attrgetter(name)(model).detach() for name in variables}
    if _has_own_schedule(model):
        fields[OWN_SCHEDULE] = _as_data(model, model.lr_schedule)
    if model.n_ranks > 1:  # One rank's episodes are not the run's.
        fields |= dict.fromkeys(POSITION)
    elif "_last_obs" in fields and model.collector.is_under_way and (model._postponed or model.env):
        fields[UNDER_WAY] = model._postponed or under_way(model)
    archive.write(path, "zip", fields)


def _has_own_schedule(model: Model) -> bool:
    """Whether someone has assigned to `lr_schedule`, which otherwise follows from `learning_rate`."""
    if model.lr_schedule is None or model.learning_rate is None:
        return model.lr_schedule is not None
    own, given = _bare(model.lr_schedule), _bare(model.learning_rate)
    return own is not given and (type(own) is not ConstantSchedule or own(1.0) != given)


def _as_data(model: Model, rate: Any) -> Any:
    """A function becomes a table, which has its very values at the updates that the budget has left."""
    rate = _bare(rate)
    if not callable(rate) or (known.is_plain_object(type(rate)) and known.is_librarys(type(rate))):
        return rate
    copied = rate
    with suppress(Exception):  # Calling it may change it. One that cannot be copied can still be tabulated.
        copied = cloudpickle.loads(cloudpickle.dumps(rate))
    if copied(0.5) != copied(0.5):
        return rate
    total, stride = model._total_timesteps, model._steps_between_updates()
    first = max(model.num_timesteps - model._steps_into_rollout(), 0)
    steps = range(first, int(total), stride)[:MOST_EXACT_POINTS] if total < math.inf else ()
    return tabulate(copied, (1.0 - float(step) / float(total) for step in steps))


def _bare(schedule: Any) -> Any:
    return _bare(schedule.value_schedule) if type(schedule) is FloatSchedule else schedule
