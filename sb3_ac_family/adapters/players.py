"""Asking any trained model, or a policy, for actions in the env's own terms."""

import inspect
from typing import Any

import numpy as np

from sb3_ac_family.inputs.models import inputs_of
from sb3_ac_family.spaces.flat import in_form_of
from sb3_ac_family.spaces.parts import PartsCodec
from sb3_ac_family.spaces.structure import original_of


class Player:
    """It applies the statistics that the model learned under, and gives it masks if it takes them."""

    def __init__(self, model: Any) -> None:
        self.model, self._inputs = model, inputs_of(model)
        self._takes_masks = "action_masks" in inspect.signature(model.predict).parameters
        own = original_of(model.action_space)  # One of SB3's may have learned behind `FlattenSpaces`.
        self._codec = None if own is model.action_space else PartsCodec(own)

    @staticmethod
    def suits(candidate: Any) -> bool:
        return hasattr(candidate, "predict") and hasattr(candidate, "action_space")

    def act(self, observation: Any, state: Any, masks: Any, **options: Any) -> tuple[Any, Any]:
        """As `predict`, for one observation or a batch."""
        options |= {"action_masks": masks} if self._takes_masks and masks is not None else {}
        observation = self._inputs.normalize(in_form_of(self.model.observation_space, observation))
        actions, state = self.model.predict(observation, state, **options)
        if self._codec is None:
            return actions[()] if isinstance(actions, np.ndarray) else actions, state
        decoded = self._codec.decode(self._codec.from_flat(np.atleast_2d(actions)))
        return decoded if actions.ndim > 1 else decoded[0], state
