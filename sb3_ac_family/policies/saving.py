"""A policy, saved without its model."""

from typing import Any, ClassVar, Self

import torch as th
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.utils import ConstantSchedule, get_device

from sb3_ac_family.files import archive
from sb3_ac_family.files.generators import global_draws_kept


class SavesSafely(BaseModel):
    earlier_defaults: ClassVar[dict[str, Any]] = {}
    """What the releases did whose files lack these arguments of the constructor."""

    def save(self, path: str) -> None:
        """Write the constructor's arguments and the weights."""
        arguments = self._get_constructor_parameters()
        arguments |= {"lr_schedule": None} if "lr_schedule" in arguments else {}
        archive.write(path, "", {"arguments": arguments, "state_dict": self.state_dict()})

    @classmethod
    def load(
        cls,
        path: str,
        device: th.device | str = "auto",
        *,
        custom_objects: dict[str, Any] | None = None,
        trusted: bool = False,
    ) -> Self:
        """As SB3's. It runs no code from the file unless that is `trusted`."""
        with archive.read(path, "", trusted, custom_objects) as file:
            arguments, weights = map(file.value, ("arguments", "state_dict")) if file.fields else file.pickled_policy()
        arguments |= {"lr_schedule": ConstantSchedule(0.0)} if "lr_schedule" in arguments else {}
        with global_draws_kept():  # The first weights are drawn only to be replaced.
            policy = cls(**cls.earlier_defaults | arguments)
        policy.load_state_dict(weights)
        return policy.to(get_device(device))
