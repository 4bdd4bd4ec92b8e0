"""An actor-critic policy with a third network, for the values of actions."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, create_mlp
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_ac_family.maths.action_features import action_features
from sb3_ac_family.nets.backend import Plan
from sb3_ac_family.policies.actor_critic import MlpPolicy
from sb3_ac_family.policies.base import ReadsObservations


class SharedLayers(BaseFeaturesExtractor):
    def __init__(self, inner: BaseFeaturesExtractor, widths: list[int], activation_fn: type[nn.Module]) -> None:
        super().__init__(inner._observation_space, widths[-1])
        self.layers = nn.Sequential(inner, *create_mlp(inner.features_dim, 0, widths, activation_fn))

    def forward(self, observations: Any) -> th.Tensor:
        return self.layers(observations)


class QPolicy(MlpPolicy):
    """Adds `q_net`, which has the hidden layers of V and outputs the weights w(s) of the action's features.

    Args:
        shared_arch: Widths of first layers that the actor and both critics share.
    """

    def __init__(self, *args: Any, shared_arch: list[int] | None = None, **kwargs: Any) -> None:
        self.shared_arch = shared_arch
        if shared_arch:
            kwargs["share_features_extractor"] = True
        super().__init__(*args, **kwargs)

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        extractor = super().make_features_extractor()
        return SharedLayers(extractor, self.shared_arch, self.activation_fn) if self.shared_arch else extractor

    def _build(self, lr_schedule: Schedule) -> None:
        n_outputs = action_features(self.distribution, np.zeros((1, get_action_dim(self.action_space)), int)).size
        widths = self.net_arch.get("vf", []) if isinstance(self.net_arch, dict) else self.net_arch
        shared = self.share_features_extractor
        self.q_features_extractor = self.features_extractor if shared else self.make_features_extractor()
        self.q_net = nn.Sequential(*create_mlp(self.latent_dim, n_outputs, widths, self.activation_fn))
        if self.ortho_init:
            for module in (self.q_features_extractor, self.q_net):
                module.apply(lambda layer: self.init_weights(layer, gain=np.sqrt(2)))
        if self.layer_norm:
            self._normalize_layers(self.q_net, before=-1)
        for parameter in self.q_net[-1].parameters():
            nn.init.zeros_(parameter)
        super()._build(lr_schedule)  # Last, because it makes the optimiser.

    def branches(self) -> dict[str, tuple[nn.Module, nn.Module, nn.Module]]:
        return super().branches() | {"action_critic": (self.q_features_extractor, self.q_net, self.q_net[-1])}

    def _plans(self) -> dict[str, Plan]:
        """The network `action_critic` gives w(s). For Discrete actions that is a value for each action."""
        plan = self._plan("action_critic", self._action_weights, self.q_net, [self.q_net])
        return super()._plans() | {"action_critic": plan}

    def _action_weights(self, observations: Any) -> th.Tensor:
        return self.q_net(self._q_features(observations))

    def _q_features(self, observations: Any) -> th.Tensor:
        return ReadsObservations.extract_features(self, observations, self.q_features_extractor)

    def _run_every_network(self, observations: Any) -> None:
        super()._run_every_network(observations)
        if not (self.share_features_extractor or self.memory_size):
            self._q_features(observations)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**super()._get_constructor_parameters(), "shared_arch": self.shared_arch}
