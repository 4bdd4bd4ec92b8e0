"""Reading an entry as its author meant it, and naming the key where the zoo would fail on it without saying why."""

import re
from collections.abc import Mapping
from inspect import Parameter
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from gymnasium.envs.registration import load_env_creator

from sb3_ac_family.spaces.flat import needs_flattening
from sb3_ac_family.spaces.structure import leaves_of, name_of
from sb3_ac_family.zoo.values import NUMBER_IN_TEXT, WORDS, interpret_all, number_in_text, parameters_of

# The zoo evaluates these as Python if they are text, and imports the next ones by their dotted paths.
EXPRESSIONS = ("normalize", "policy_kwargs", "monitor_kwargs", "replay_buffer_class", "replay_buffer_kwargs")
IMPORTS = ("policy", "env_wrapper", "vec_env_wrapper", "callback")
SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf", "delta_std")
COUNTS = {
    name: Parameter(name, Parameter.KEYWORD_ONLY, annotation=int)
    for name in ("n_timesteps", "n_envs", "frame_stack", "max_episode_steps")
}


def read_env_kwargs(env_id: str, env_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The env's arguments, each read as the type that its constructor takes."""
    creator = gym.spec(env_id).entry_point
    if creator is None or not env_kwargs:
        return dict(env_kwargs)
    parameters = parameters_of(load_env_creator(creator) if isinstance(creator, str) else creator)
    return interpret_all(env_kwargs, parameters | {"max_episode_steps": COUNTS["max_episode_steps"]})


def read_entry(entry: Mapping[str, Any], algorithm: type, env_id: str) -> dict[str, Any]:
    """`entry` in the form that the zoo takes. Raises a `ValueError` that begins with the key at fault."""
    rest = {name: value for name, value in entry.items() if name != "env_kwargs" or not isinstance(value, dict)}
    read = {**entry, **interpret_all(rest, parameters_of(algorithm) | COUNTS)}
    for name, value in list(read.items()):
        if name in EXPRESSIONS and isinstance(value, str) and value.lower() in WORDS:
            value = read[name] = WORDS[value.lower()]
        if isinstance(value, str) and NUMBER_IN_TEXT.match(value):
            raise number_in_text(name, value)
        if value is None and name in ("monitor_kwargs", "env_kwargs", "noise_type", "clip_range_vf"):
            del read[name]  # The zoo fails on a None here, where it means the same as no key.
            continue
        try:
            if name == "env_kwargs":
                read[name] = read_env_kwargs(env_id, _mapping(value))
            elif name in EXPRESSIONS:
                _check_expression(name, value)
            elif name in IMPORTS:
                for path in import_paths(value):
                    load_path(path)
            elif name in SCHEDULES:
                _check_schedule(value)
        except Exception as error:  # An expression or an import can raise anything.
            raise ValueError(f"{name} is {value!r}: {describe_cause(error)}") from error
    return read


def evaluate(value: Any) -> Any:
    """One of `EXPRESSIONS`, with the names that the zoo offers it, such as `nn` and `th`."""
    from rl_zoo3 import exp_manager

    return eval(value, dict(vars(exp_manager))) if isinstance(value, str) else value


def import_paths(value: Any) -> list[str]:
    """The dotted paths in one of `IMPORTS`: a path, a path with its arguments, or a list of those."""
    items = value if isinstance(value, list) else [value]
    names = [name for item in items for name in (item if isinstance(item, dict) else [item])]
    return [name for name in names if isinstance(name, str) and "." in name.strip(".")]


def load_path(path: str) -> Any:
    """What a dotted path names."""
    return load_env_creator(":".join(path.rsplit(".", 1)))


def check_observations(space: gym.Space) -> None:
    """Name a part that is no array, such as MiniGrid's mission, for which a `VecEnv` has no buffer."""
    for path, part in leaves_of(space).items():
        if part.shape is None and not isinstance(part, spaces.Sequence):
            name = f"The observation's part {name_of(path)!r}" if path else "The observation"
            raise ValueError(
                f"{name} is a {type(part).__name__}, and the algorithms take only arrays and numbers. Drop or convert "
                "it with an env_wrapper, such as gymnasium.wrappers.FilterObservation or "
                "gymnasium.wrappers.FlattenObservation, or for MiniGrid minigrid.wrappers.FlatObsWrapper."
            )
    if needs_flattening(space):
        raise ValueError(f"A VecEnv cannot hold {space}. Add sb3_ac_family.FlattenSpaces to the entry's env_wrapper.")


def describe_cause(error: Exception) -> str:
    """The message of an error, after its type unless that is a plain `ValueError`."""
    return str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"


def _mapping(value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError("it should hold names and values, as in {name: value}.")
    return value


def _check_expression(name: str, value: Any) -> None:
    result = evaluate(value)
    if value is None or name == "replay_buffer_class" or (name == "normalize" and isinstance(value, int)):
        return
    for key, item in _mapping(result).items():
        if str(key).endswith(("_class", "_fn")) and isinstance(item, str):
            raise ValueError(f'{key} is text. To give a class, write all of it as Python: "dict({key}={item})".')


def _check_schedule(value: Any) -> None:
    # The zoo takes any prefix for "lin", so that const_0.01 would fall to 0.
    is_linear = isinstance(value, str) and re.fullmatch(r"lin(ear)?_[\d.]+([eE][-+]?\d+)?", value)
    if not is_linear and not isinstance(value, int | float):
        raise ValueError("the zoo takes a number, or lin_0.001 for one that falls linearly to 0.")
