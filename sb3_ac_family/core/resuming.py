"""What a file holds so that a run goes on exactly as it would have, in an env that is in the same state."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch as th
from stable_baselines3.common.utils import set_random_seed

from sb3_ac_family.declarations import PlainData
from sb3_ac_family.experience.collector import Model
from sb3_ac_family.files.generators import global_draws, set_global_draws
from sb3_ac_family.maths.arrays import map_arrays


class Part(Protocol):
    """A part of a model that gives and takes its own share of the episodes under way, as plain data."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


def under_way(model: Model) -> dict[str, Any]:
    """The state that is declared as resumed, the global generators, and the state of each part."""
    resumed = {name: getattr(model, name) for name, item in model.states.items() if item.resumed}
    draws = model._global_draws or global_draws(model.device)
    return {"states": resumed, "global_draws": draws} | {name: part.state() for name, part in model._parts().items()}


def take_env(model: Model) -> None:
    """The model has a new env. Resume in it if a file is waiting for one, and it is taken to be in the same state."""
    saved, model._postponed = model._postponed, None
    model.collector.attach(model.env)
    if not model.collector.is_under_way and (seen := getattr(model.policy, "seen_masks", None)):
        seen.is_inherited = True
    if saved and model.collector.is_under_way:
        model.collector.adapter.restore(saved["env"])
        model._match_env_device()
        saved = _moved_to(model.device, saved)
        model.__dict__.update(saved["states"], _global_draws=saved["global_draws"])
        for name, part in model._parts().items():
            if name != "env":
                part.restore(saved[name])


def _moved_to(device: th.device, value: Any) -> Any:
    """A file's tensors are on the CPU."""
    if isinstance(value, PlainData):
        vars(value).update(_moved_to(device, vars(value)))
    elif isinstance(value, list):
        return [_moved_to(device, item) for item in value]
    elif isinstance(value, dict | tuple):
        return map_arrays(partial(_moved_to, device), value)
    return value.to(device) if isinstance(value, th.Tensor) else value


def own_generator(seed: int | None) -> np.random.Generator:
    """Spawned, because default_rng(seed) is the very stream that Gymnasium gives the env."""
    entropy = np.random.randint(2**31) if seed is None else seed  # noqa: NPY002 (follows SB3's global seeding)
    return np.random.default_rng(entropy).spawn(1)[0]


@contextmanager
def global_generators_resumed(model: Model, is_continuing: bool) -> Iterator[None]:
    """For a call of `learn`. SB3's buffers and noise draw from the global generators, which anyone may have moved."""
    draws, model._global_draws = model._global_draws, None
    if is_continuing and draws:
        set_global_draws(draws, model.device)
    elif model.seed is not None:
        set_random_seed(int(model.rng.integers(2**31)))
    elif not is_continuing:  # Loading draws nothing, so two models from one file would otherwise explore alike.
        if model.n_ranks > 1:  # The script may have given the global generators one seed on all ranks.
            set_random_seed(secrets.randbits(31))
        model.rng = own_generator(None)
    yield
    model._global_draws = None if model.seed is None else global_draws(model.device)


@contextmanager
def noise_kept(model: Model) -> Iterator[None]:
    """SB3 resets the action noise at each `learn`, also in the middle of an episode."""
    noise, model.__dict__["action_noise"] = model.action_noise, None
    try:
        yield
    finally:
        model.__dict__["action_noise"] = noise
