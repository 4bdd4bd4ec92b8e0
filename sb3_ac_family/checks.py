"""Rules for hyperparameters and for what an env returns.

A rule takes a name and a value, and returns the value as a plain Python object or raises an error that names both.
The types at the end of this file carry a rule each, which is how a setting gets its check.
"""

import difflib
import math
from collections.abc import Callable, Collection, Iterable
from functools import wraps
from numbers import Real
from typing import Annotated, Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import Schedule, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import FloatSchedule, LinearSchedule

Rule = Callable[[str, Any], Any]


def number(wanted: str, accepts: Callable[[float], bool], convert: Callable[[Any], Any] = float) -> Rule:
    """The rule for a finite number that `accepts` passes, described to the user as `wanted`."""

    def rule(name: str, value: Any) -> Any:
        if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
            hint = " (YAML reads 1e-3 as text: write 1.0e-3)" if isinstance(value, str) else ""
            raise ValueError(f"{name} must be {wanted}, got {value!r}{hint}")
        if not accepts(float(value)):
            raise ValueError(f"{name} must be {wanted}, got {value}")
        return convert(value)

    return rule


fraction = number("a number in [0, 1]", lambda x: 0 <= x <= 1)
positive = number("a number above 0", lambda x: x > 0)
non_negative = number("a number of at least 0", lambda x: x >= 0)
positive_int = number("a whole number of at least 1", lambda x: x >= 1 and x.is_integer(), int)


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def or_infinite(rule: Rule) -> Rule:
    """Like `rule`, and infinity passes too."""
    return lambda name, value: math.inf if isinstance(value, Real) and value == math.inf else rule(name, value)


def optional(rule: Rule) -> Rule:
    """Like `rule`, and None passes too."""
    return wraps(rule)(lambda name, value: None if value is None else rule(name, value))


def scheduled(rule: Rule) -> Rule:
    """The rule for a number or a schedule whose first value passes `rule` and whose last is not negative."""

    def check(name: str, value: Any) -> Any:
        if isinstance(value, str) and value.startswith("lin_"):
            try:
                value = LinearSchedule(float(value.removeprefix("lin_")), 0.0, 1.0)
            except ValueError:
                raise ValueError(f"{name} must be a number, a schedule or like 'lin_0.01', got {value!r}") from None
        if not callable(value):
            return rule(name, value)
        schedule = FloatSchedule(value)
        rule(name, schedule(1.0))
        non_negative(f"the last value of {name}", schedule(1e-9))
        return value

    check.takes_schedules = True  # type: ignore[attr-defined]
    return check


def refuse_unknown(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    """Raise `TypeError` for the first keyword that is not known, with the nearest one that is."""
    for name in given:
        if name not in known:
            public = sorted(key for key in known if not key.startswith("_"))
            nearest = difflib.get_close_matches(name, public, n=1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else f"It takes: {', '.join(public)}."
            raise TypeError(f"{owner} got an unexpected keyword argument {name!r}. {hint}")


def frequency(name: str, value: Any) -> TrainFreq:
    """SB3's `train_freq`: a number of steps, `(n, "step")` or `(n, "episode")`."""
    count, unit = value if isinstance(value, tuple | list) and len(value) == 2 else (value, "step")
    if unit not in ("step", "episode", *TrainFrequencyUnit):
        raise ValueError(f"{name} counts in 'step' or 'episode', got {unit!r}")
    return TrainFreq(positive_int(name, count), TrainFrequencyUnit(unit))


def require_finite(name: str, values: Any, *path: Any) -> None:
    """Raise `ValueError` if an array, or a dict or tuple of arrays, from the env holds NaN or infinity."""
    if isinstance(values, np.ndarray):
        # This runs every step, and a sum is several times cheaper than isfinite().all().
        if values.dtype.kind == "f" and not math.isfinite(
            sum(values.ravel().tolist()) if values.size <= 32 else np.vdot(values, values)
        ):
            bad = values[~np.isfinite(values)]
            if bad.size:
                name = " ".join([name, *map(repr, path)])
                raise ValueError(f"The env returned a NaN or infinite {name} ({bad[0]}). It was not learned from.")
    elif isinstance(values, dict):
        for key, part in values.items():
            require_finite(name, part, *path, key)
    elif isinstance(values, th.Tensor):
        if not values.isfinite().all():
            require_finite(name, values.detach().cpu().numpy(), *path)
    else:
        require_finite(name, dict(enumerate(values)) if isinstance(values, tuple) else np.asarray(values), *path)


Flag = Annotated[bool, boolean]
Fraction = Annotated[float, fraction]
PositiveFraction = Annotated[float, number("a number in (0, 1]", lambda x: 0 < x <= 1)]
NonNegative = Annotated[float, non_negative]
Limit = Annotated[float, or_infinite(positive)]
Integer = Annotated[int, number("a whole number", float.is_integer, int)]
Count = Annotated[int, positive_int]
CountOrZero = Annotated[int, number("a whole number of at least 0", lambda x: x >= 0 and x.is_integer(), int)]
CountOrAll = Annotated[int, number("a whole number of at least -1", lambda x: x >= -1 and x.is_integer(), int)]
Seed = Annotated[int, number("a whole number in [0, 2³²)", lambda x: 0 <= x < 2**32 and x.is_integer(), int)]
Frequency = Annotated[int | tuple[int, str] | TrainFreq, frequency]
Rate = Annotated[float | str | Schedule, scheduled(non_negative)]
"""A constant, a function of the progress remaining, or the zoo's `"lin_0.01"`, which falls from 0.01 to 0."""
PositiveRate = Annotated[float | str | Schedule, scheduled(positive)]
FractionRate = Annotated[float | str | Schedule, scheduled(fraction)]
