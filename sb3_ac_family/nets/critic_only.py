"""An actor's features, where some parts of the observations are for the critic alone."""

from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor


class ActorFeatures(BaseFeaturesExtractor):
    """`extractor` gets only the parts of its own space. Zeros follow, since SB3 wants the critic's width."""

    def __init__(self, extractor: BaseFeaturesExtractor, features_dim: int) -> None:
        super().__init__(extractor._observation_space, features_dim)
        if extractor.features_dim > features_dim:
            raise ValueError("With critic_only, the extractor must give no more features for fewer parts.")
        self.extractor = extractor

    def forward(self, observations: Any) -> th.Tensor:
        features = self.extractor({key: observations[key] for key in self._observation_space})  # type: ignore[attr-defined]
        return th.nn.functional.pad(features, (0, self.features_dim - self.extractor.features_dim))
