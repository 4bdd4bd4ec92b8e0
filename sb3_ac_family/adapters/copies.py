"""Taking a `VecEnv` apart so that it can be copied or pickled.

SB3's wrappers cannot be: `VecNormalize` leaves out the env that it wraps, and the others recurse without end.
"""

import inspect
from typing import Any, NamedTuple

from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecEnvWrapper


class EnvParts(NamedTuple):
    inner: VecEnv | None
    wrappers: list[tuple[type, dict[str, Any]]]
    """The class and the attributes of each, from the inside out."""

    @classmethod
    def of(cls, env: VecEnv | None) -> "EnvParts":
        wrappers: list[tuple[type, dict[str, Any]]] = []
        while isinstance(env, VecEnvWrapper):
            own = {name: value for name, value in vars(env).items() if name not in ("venv", "class_attributes")}
            wrappers.insert(0, (type(env), own))
            env = env.venv
        if isinstance(env, SubprocVecEnv):  # Copying would fail midway, and the copied pipes would close the real ones.
            raise TypeError("A model cannot be copied or pickled with a SubprocVecEnv. Use save and load.")
        return cls(env, wrappers)

    def assembled(self) -> VecEnv | None:
        env = self.inner
        for kind, own in self.wrappers:
            wrapper: Any = object.__new__(kind)
            vars(wrapper).update(own, venv=env, class_attributes=dict(inspect.getmembers(kind)))
            env = wrapper
        return env
