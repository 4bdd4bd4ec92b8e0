"""Saving and loading a model. `files/` has the format."""

import copy
import inspect
import math
import os
from collections.abc import Iterable
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar, Self

import cloudpickle
import numpy as np
import psutil
import torch as th
from gymnasium.spaces import flatdim
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, check_for_correct_spaces, get_system_info

from sb3_ac_family import checks
from sb3_ac_family.core.resuming import Resumable, plain
from sb3_ac_family.declarations import state
from sb3_ac_family.export.writing import export
from sb3_ac_family.files import archive, known
from sb3_ac_family.files.atomic import File
from sb3_ac_family.files.schedules import tabulate
from sb3_ac_family.inputs.models import followed, inputs_of, require_same_units
from sb3_ac_family.inputs.wrappers import RawInputs
from sb3_ac_family.maths.arrays import leaves, n_rows, on_host
from sb3_ac_family.spaces.observations import parts_of

PARAMETERS, UNDER_WAY, OWN_SCHEDULE = "parameters:", "under_way:", "lr_schedule:"
"""The fields that are no attributes."""
MOST_EXACT_POINTS = 20_000


class Saveable(Resumable):
    """Saves its settings, what SB3 saves, and the state that is declared as saved."""

    algorithm_name: ClassVar[str]
    """Written into saved files, so that a user's subclass and its parent open each other's."""
    earlier_defaults: ClassVar[dict[str, Any]] = {}
    """What the releases did whose files lack these settings."""

    format_version: int = state(saved=True)
    """Only a model that has been loaded has one."""
    _is_built: bool = state(False)
    _raw_inputs: RawInputs | None = state(None, saved=True)
    """What the wrappers of the env that it learned in did to the observations."""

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
        return [*super()._excluded_save_params(), *unsaved, "lr_schedule", "format_version"]

    # Saving

    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save as SB3 does, but as JSON and arrays. An existing file is replaced only once the new one is whole."""
        self._follow_wrappers()
        state_dicts, variables = self._get_torch_save_params()
        left_out = {*(exclude or ()), *self._excluded_save_params()}.difference(include or ())
        left_out |= {name.partition(".")[0] for name in (*state_dicts, *variables)}
        step, now = self._step_under_way, {"_masks": self._masks}
        now["_last_obs"], now["_last_episode_starts"] = (
            (step.new_obs, step.dones) if step else (self._last_obs, self._last_episode_starts)
        )
        fields = vars(self) | on_host(now | {"_last_obs": plain(now["_last_obs"])})
        fields = {name: value for name, value in fields.items() if name not in left_out}
        for name, item in self.settings.items():
            if getattr(item.rule, "takes_schedules", False) and name in fields:
                fields[name] = self._as_data(fields[name])
        fields = {"algorithm_name": self.algorithm_name, **fields, PARAMETERS: self.get_parameters()}
        fields[PARAMETERS] |= {name: attrgetter(name)(self).detach() for name in variables}
        if self._has_own_schedule():
            fields[OWN_SCHEDULE] = self._as_data(self.lr_schedule)
        if fields.get("_last_obs") is not None and self._last_obs is self._left_at:
            fields[UNDER_WAY] = self._postponed or self._under_way()
        archive.write(path, "zip", fields)

    def _has_own_schedule(self) -> bool:
        """Whether someone has assigned to `lr_schedule`, which otherwise follows from `learning_rate`."""
        if self.lr_schedule is None or self.learning_rate is None:
            return self.lr_schedule is not None
        own, given = _bare(self.lr_schedule), _bare(self.learning_rate)
        return own is not given and (type(own) is not ConstantSchedule or own(1.0) != given)

    def _as_data(self, rate: Any) -> Any:
        """A function becomes a table, which has its very values at the updates that the budget has left."""
        rate = _bare(rate)
        if not callable(rate) or (known.is_plain_object(type(rate)) and known.is_librarys(type(rate))):
            return rate
        copied = rate
        with suppress(Exception):  # Calling it may change it. One that cannot be copied can still be tabulated.
            copied = cloudpickle.loads(cloudpickle.dumps(rate))
        if copied(0.5) != copied(0.5):
            return rate
        total, stride = self._total_timesteps, self._steps_between_updates()
        first = max(self.num_timesteps - self._steps_into_round(), 0)
        steps = range(first, int(total), stride)[:MOST_EXACT_POINTS] if total < math.inf else ()
        return tabulate(copied, (1.0 - float(step) / float(total) for step in steps))

    def _steps_between_updates(self) -> int:
        return self.n_envs

    def _steps_into_round(self) -> int:
        """The steps of all envs since the schedules were last read."""
        is_open = self._is_showing_rollout or not self.trajectory.closed
        return self.n_envs * (self.trajectory.n_steps * is_open + (self._step_under_way is not None))

    def _follow_wrappers(self, has_learned: bool = False) -> None:
        self._raw_inputs = followed(self, has_learned)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the greedy policy, from raw observations to the env's actions, as a `.onnx` or a `.pt2` file."""
        export(self.policy, self.observation_space, inputs_of(self), Path(path))

    # Loading

    @classmethod
    def load(
        cls,
        path: File,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        trusted: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """Load as SB3 does, but run no code from the file and import no module that it names.

        Args:
            path: The file.
            env: An env to go on learning in.
            device: Where the networks are to be.
            custom_objects: Replacements for fields of the file, and for classes in it by their names.
            print_system_info: Print the versions that are installed, and those that wrote the file.
            force_reset: With False, `env` is taken to be as it was, and the run goes on exactly where it was saved.
            trusted: Let the file run code. Only a file that holds some needs this, and the error says so.
            **kwargs: Settings to change.
        """
        checks.refuse_unknown(f"{cls.__name__}.load", kwargs, cls._keywords())
        changes = {cls.keywords()[key].name if key in cls.keywords() else key: kwargs[key] for key in kwargs}
        with archive.read(path, "zip", trusted, custom_objects) as file:
            cls._require_own(file)
            if print_system_info:
                print(
                    f"Here:\n{get_system_info(False)[1]}\nSaved with:\n{file.archive.read('system_info.txt').decode()}"
                )
            # What is replaced is not read. To make an env from an id can import a module.
            unread = {"algorithm_name", "lr_schedule", "env", *changes} - {"policy_kwargs"}
            data = {name: file.value(name) for name in file.fields if name not in unread and not name.endswith(":")}
            data.setdefault("policy_kwargs", {})
            with file.reading("it"):
                known.require_data(cls, () if file.trusted else data)
                if env is None and file.fields.get("env") and not (file.trusted or "env" in (custom_objects or {})):
                    raise known.NeedsTrust("the field 'env'")
            env = file.value("env") if env is None and "env" in file.fields else env
            parameters = _parameters_in(file)
            with file.reading("its settings"):
                _require_plausible(data, parameters)
            if changes.get("policy_kwargs", data["policy_kwargs"]) != data["policy_kwargs"]:
                raise ValueError(f"policy_kwargs must be those that were saved, {data['policy_kwargs']}")

            n_saved_envs = data["n_envs"]
            if env is not None:
                env = cls._wrap_env(env, data.get("verbose", 0))
                check_for_correct_spaces(env, data["observation_space"], data["action_space"])
                require_same_units(data.get("_raw_inputs"), env)
                data |= {"n_envs": env.num_envs} | ({"_last_obs": None} if force_reset else {})
            if data.get("_last_obs") is not None and n_rows(data["_last_obs"]) != data["n_envs"]:
                data["_last_obs"] = None
            given = {*changes, *(custom_objects or ())}
            data["_automatic"] = [name for name in data.get("_automatic", ()) if name not in given]
            model = cls(policy=data["policy_class"], env=env, device=device, _init_setup_model=False)  # type: ignore[call-arg]
            vars(model).update({"use_action_mask": False} | cls.earlier_defaults | data | changes)
            model._setup_model()
            model._take_parameters(parameters, exact_match=True)
            model._left_at = model._last_obs
            if model.use_sde:
                model.policy.reset_noise(model.n_envs)
            if OWN_SCHEDULE in file.fields and not given & {"learning_rate", "lr_schedule"}:
                model.lr_schedule = FloatSchedule(file.value(OWN_SCHEDULE))
            if UNDER_WAY in file.fields and model._last_obs is not None and model.n_envs == n_saved_envs:
                model._postponed = file.value(UNDER_WAY)
                if "seed" in changes:
                    model._postponed["states"].pop("rng")
                    model._postponed["global_draws"] = None
                model._resume_if_ready()
        return model

    @classmethod
    def _require_own(cls, file: archive.Reader) -> None:
        saved_by, name = file.fields.get("algorithm_name"), cls.algorithm_name
        if "policy_class" not in file.fields and saved_by is None:
            raise ValueError(f"{file.path} is not a saved model: expected the zip file that {name}.save writes")
        if saved_by is None:
            raise ValueError(
                f"{file.path} was saved by an algorithm from outside sb3-ac-family (such as A2C, PPO, TRPO or DDPG), "
                f"not by {name}. Load it with the class that saved it."
            )
        if saved_by != name:
            raise ValueError(f"{file.path} was saved by {saved_by}, not by {name}. Use {saved_by}.load.")

    def set_parameters(
        self,
        load_path_or_dict: Any,
        exact_match: bool = True,
        device: th.device | str = "auto",
        *,
        trusted: bool = False,
    ) -> None:
        """Set parameters as SB3 does, from a dict or from a file of the same algorithm."""
        if isinstance(load_path_or_dict, dict):
            # torch's optimisers keep the tensors they are given, which would tie two models together.
            return super().set_parameters(copy.deepcopy(load_path_or_dict), exact_match, device)
        with archive.read(load_path_or_dict, "zip", trusted) as file:
            self._require_own(file)
            self._require_same_networks(file)
            learned = file.value("_raw_inputs") if "_raw_inputs" in file.fields else None
            require_same_units(learned, self.env)
            self._take_parameters(_parameters_in(file), exact_match)
            self._raw_inputs = learned

    def _require_same_networks(self, file: archive.Reader) -> None:
        """Refuse weights that would fit these networks, and mean something else in them."""

    def _take_parameters(self, parameters: dict[str, Any], exact_match: bool) -> None:
        state_dicts, variables = self._get_torch_save_params()
        super().set_parameters({name: parameters[name] for name in state_dicts if name in parameters}, exact_match)
        for name in parameters.keys() & variables:
            attrgetter(name)(self).data = parameters[name].to(self.device)


def _bare(schedule: Any) -> Any:
    return _bare(schedule.value_schedule) if type(schedule) is FloatSchedule else schedule


def _parameters_in(file: archive.Reader) -> dict[str, Any]:
    if PARAMETERS in file.fields:
        return file.value(PARAMETERS)
    members = file.torch_members()
    return (members.pop("pytorch_variables", None) or {}) | members


def _require_plausible(data: dict[str, Any], parameters: dict[str, Any]) -> None:
    """A model is built before its weights go in, so a damaged size must be caught before it is allocated."""
    if missing := {"observation_space", "action_space", "policy_class", "n_envs"} - data.keys():
        raise ValueError(f"{min(missing)} is missing")
    space, rows = data["observation_space"], data["n_envs"] * data.get("n_steps", 1)
    parts = [*(parts_of(space).values() or [space]), data["action_space"]]
    if sum(rows * math.prod(part.shape) + 64 * flatdim(part) for part in parts) > psutil.virtual_memory().total:
        raise ValueError(f"{rows:,} steps of {space} would not fit in this machine's memory")
    size = sum(np.prod(weights.shape) for weights in leaves(dict(parameters["policy"])) if hasattr(weights, "shape"))
    widths = data["policy_kwargs"].get("net_arch") or []
    for layers in widths.values() if isinstance(widths, dict) else [widths]:
        if any(isinstance(width, int) and width > size for width in layers):
            raise ValueError(f"net_arch is {widths}, but there are only {size:,} weights")
