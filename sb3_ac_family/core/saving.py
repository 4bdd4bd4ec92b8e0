"""The saved-model format: SB3's zip, whose `data` also holds the algorithm's name and a format version."""

import copy
import inspect
import io
import json
import os
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.save_util import open_path
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_ac_family import checks
from sb3_ac_family.core.files import atomic_write
from sb3_ac_family.declarations import state
from sb3_ac_family.experience.collector import Collector
from sb3_ac_family.experience.env_copies import EnvParts
from sb3_ac_family.maths.arrays import n_rows, on_host
from sb3_ac_family.policies.moved import moved_modules

FORMAT_VERSION = 2
File = str | Path | io.BufferedIOBase


class Saveable(Collector):
    """Saves its settings, what SB3 saves, and the state that is declared as saved."""

    algorithm_name: ClassVar[str]
    """Written into saved files, so that a user's subclass and its parent open each other's."""
    earlier_defaults: ClassVar[dict[str, Any]] = {}
    """What the releases did whose files lack these settings."""

    format_version: int = state(saved=True)
    """Only a model that has been saved or loaded has one."""
    _is_built: bool = state(False)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        parent = next(base for base in cls.__bases__ if issubclass(base, Saveable))
        if cls.__module__.startswith("sb3_ac_family.") or parent.__module__.startswith("sb3_ac_family.core."):
            cls.algorithm_name = cls.__name__

    @classmethod
    def _keywords(cls) -> set[str]:
        """The declared keywords, and those that the constructors of a user's subclasses add."""
        own = (
            vars(kind)["__init__"] for kind in cls.__mro__ if issubclass(kind, Saveable) and "__init__" in vars(kind)
        )
        parameters = [parameter for init in own for parameter in list(inspect.signature(init).parameters.values())[3:]]
        named = {p.name for p in parameters if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD)}
        refused = {name for name, item in cls.settings.items() if item.keyword is None}
        return (named | cls.keywords().keys()) - refused

    def _excluded_save_params(self) -> list[str]:
        unsaved = (name for name, item in self.states.items() if not item.saved)
        return [*super()._excluded_save_params(), *unsaved]

    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save as SB3 does. An existing file is replaced only once the new one is whole."""
        vars(self).update(algorithm_name=type(self).algorithm_name, format_version=FORMAT_VERSION)
        before, step = (self._last_obs, self._last_episode_starts, self._masks), self._step_under_way
        now = (step.new_obs, step.dones, self._masks) if step else before  # Where the env now is.
        self._last_obs, self._last_episode_starts, self._masks = on_host(now)
        try:
            with safe_destination(path, "zip") as file:
                super().save(file, exclude, include)
        finally:
            self._last_obs, self._last_episode_starts, self._masks = before
            del vars(self)["algorithm_name"]

    @classmethod
    def load(
        cls, path: File, env: GymEnv | None = None, device: th.device | str = "auto", *args: Any, **kwargs: Any
    ) -> Self:
        """Load as SB3 does, and check the file's algorithm, its format version and every hyperparameter."""
        known = cls._keywords() | inspect.signature(BaseAlgorithm.load).parameters.keys()
        checks.refuse_unknown(f"{cls.__name__}.load", kwargs, known)
        saved = check_saved_model(path, cls.algorithm_name)
        earlier = {"use_action_mask": False} | cls.earlier_defaults
        kwargs = {name: value for name, value in earlier.items() if name not in saved} | kwargs
        kwargs["_automatic"] = [name for name in saved.get("_automatic", ()) if name not in kwargs]
        names = {keyword: item.name for keyword, item in cls.keywords().items()}
        with moved_modules():
            model = super().load(path, env, device, *args, **{names.get(key, key): kwargs[key] for key in kwargs})
        if model._last_obs is not None and n_rows(model._last_obs) != model.n_envs:
            model._last_obs = None  # It was asked to go on without a reset, in another number of envs.
        model._left_at = model._last_obs
        del vars(model)["algorithm_name"]
        return model

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Set parameters as SB3 does, from a dict or from a file of the same algorithm."""
        if not isinstance(load_path_or_dict, dict):
            check_saved_model(load_path_or_dict, self.algorithm_name)
        else:  # torch's optimisers keep the tensors they are given, which would tie two models together.
            load_path_or_dict = copy.deepcopy(load_path_or_dict)
        super().set_parameters(load_path_or_dict, exact_match, device)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has everything but the logger, whose files are the original's."""
        kept = super().__getstate__() | {"_logger": Logger(None, []), "_custom_logger": False}
        if self._step_under_way:  # The env has made a step that is not recorded yet, so the copy must reset it.
            kept |= {"_last_obs": None, "_step_under_way": None}
        return kept | {"env": EnvParts.of(self.env), "_vec_normalize_env": None}

    def __setstate__(self, kept: dict[str, Any]) -> None:
        vars(self).update(kept, env=kept["env"].assembled())
        self._vec_normalize_env = None if self.env is None else unwrap_vec_normalize(self.env)


@contextmanager
def safe_destination(path: File, suffix: str) -> Iterator[io.BufferedIOBase]:
    """Open `path` for an atomic write, adding `suffix` where SB3 would. An open file is passed through."""
    if not isinstance(path, str | os.PathLike):
        yield path
        return
    target = Path(path)
    with atomic_write(target if target.suffix else f"{target}.{suffix}") as file:
        yield file


def check_saved_model(path: File, algorithm_name: str) -> dict[str, Any]:
    """Refuse a file of another algorithm or a later format, or return its JSON. It runs no pickled code."""
    file = open_path(path, "r", suffix="zip")
    try:
        with zipfile.ZipFile(file) as archive:
            data = json.loads(archive.read("data"))
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(
            f"{path} is not a saved model: expected the zip file that {algorithm_name}.save writes"
        ) from error
    finally:
        if file is not path:
            file.close()
    saved_by = data.get("algorithm_name")
    if saved_by is None:
        raise ValueError(
            f"{path} was saved by an algorithm from outside sb3-ac-family (such as A2C, PPO, TRPO or DDPG), "
            f"not by {algorithm_name}. Load it with the class that saved it."
        )
    if saved_by != algorithm_name:
        raise ValueError(f"{path} was saved by {saved_by}, not by {algorithm_name}. Use {saved_by}.load.")
    if data["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {data['format_version']}, and this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade sb3-ac-family."
        )
    return data
