"""SB3's actor-critic policies, with the networks `actor` and `critic`."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, ClassVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution as SB3Distribution
from stable_baselines3.common.policies import ActorCriticCnnPolicy, ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_ac_family import checks
from sb3_ac_family.maths.arrays import Array, like, n_rows, observations_of, take
from sb3_ac_family.maths.distributions import Mixed
from sb3_ac_family.nets.backend import Plan
from sb3_ac_family.nets.value_units import ValueHead
from sb3_ac_family.policies.acting import ActingPolicy
from sb3_ac_family.policies.agreement import INNER_METHODS
from sb3_ac_family.policies.base import ReadsObservations, add_layer_norm, is_users
from sb3_ac_family.policies.distributions import (
    EnvDistribution,
    MixedDistribution,
    in_env_units,
    require_known,
    unvalidated,
)
from sb3_ac_family.spaces.observations import Observations, zeros
from sb3_ac_family.spaces.parts import codec_for

FIRST_BIAS = 0.5
"""The spread of the biases of a first layer before LayerNorm, relative to that of its outputs."""


class MlpPolicy(ActingPolicy, ActorCriticPolicy):
    """SB3's `ActorCriticPolicy`, with all of its arguments.

    Its layers work on the scale of choices (see `spaces.actions`), so `log_std_init` means the same on any task.

    Args:
        standardize: Work in standard units of the observations and the values, which the policy keeps.
        layer_norm: Make the critic's hidden layers of Linear, LayerNorm and ReLU, or of the `activation_fn` given.
        actor_layer_norm: With `layer_norm`, the actor's too.
        critic_only: The names of parts of the observations that the actor never sees, and `predict` does not need.
        even_bins: See `ActionCodec`.
    """

    earlier_defaults: ClassVar = {"even_bins": False}
    n_unit_batches: th.Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *args: Any,
        standardize: bool = False,
        layer_norm: bool = False,
        actor_layer_norm: bool = False,
        critic_only: Sequence[Any] = (),
        even_bins: bool = True,
        **kwargs: Any,
    ) -> None:
        self.standardize, self.layer_norm = (
            checks.boolean("standardize", standardize),
            checks.boolean("layer_norm", layer_norm),
        )
        self.actor_layer_norm = checks.boolean("actor_layer_norm", actor_layer_norm) and layer_norm
        self._chose_activation = "activation_fn" in kwargs
        self.action_codec, self.critic_only = codec_for(action_space, even_bins), critic_only
        super().__init__(observation_space, self.action_codec.choice_space, *args, **kwargs)
        self.action_space, self.action_dist = (
            self.action_codec.policy_space,
            in_env_units(self.action_dist, self.action_codec),
        )

    def _build(self, lr_schedule: Schedule) -> None:
        if isinstance(self.distribution, Mixed):
            if self.use_sde:
                raise ValueError(f"use_sde=True needs Boxes of floats, not {self.action_codec.space}")
            self.action_dist = MixedDistribution(self.action_codec)
        if self.observation_codec.optional:
            self.features_extractor = self.pi_features_extractor = self.make_actors_extractor(self.features_dim)
        super()._build(lr_schedule)
        if type(self.mlp_extractor) is MlpExtractor:
            if self.layer_norm:
                self._normalize_layers(self.mlp_extractor.value_net)
            if self.actor_layer_norm:
                self._normalize_layers(self.mlp_extractor.policy_net)
        if self.standardize:
            self.value_net = ValueHead(self.value_net)
            self.register_buffer("n_unit_batches", th.tensor(0.0))
            # A new policy then acts alike on any input, so its first rollout is as good as if the units were known.
            for parameter in self.action_net.parameters():
                nn.init.zeros_(parameter)

    def _normalize_layers(self, layers: nn.Sequential, before: int | None = None) -> None:
        """Make hidden layers of Linear, LayerNorm and ReLU, or of the activation that the user chose."""
        add_layer_norm(layers, before)
        for index, module in enumerate(layers):
            if type(module) is nn.Tanh and not self._chose_activation:
                layers[index] = nn.ReLU()
        if len(layers) > 1 and isinstance(first := layers[0], nn.Linear):
            # With no bias, LayerNorm would make the network blind to the length of its input.
            nn.init.normal_(first.bias, std=FIRST_BIAS * float(first.weight.detach().norm(dim=1).mean()))

    def branches(self) -> dict[str, tuple[nn.Module, nn.Module, nn.Module]]:
        """For each network, its extractor, its hidden layers and its last layer."""
        mlp = self.mlp_extractor
        return {
            "actor": (self.pi_features_extractor, getattr(mlp, "policy_net", mlp), self.action_net),
            "critic": (self.vf_features_extractor, getattr(mlp, "value_net", mlp), self.value_net),
        }

    def first_layer(self, name: str) -> nn.Module | None:
        """What comes between a network's extractor and its hidden layers."""
        return None

    @property
    def latent_dim(self) -> int:
        """The width of what the hidden layers read."""
        return self.features_dim

    @property
    def needs_first_units(self) -> bool:
        return self.standardize and not self.n_unit_batches

    @property
    def needs_value_unit(self) -> bool:
        """Whether it has yet to see a reward other than 0."""
        return isinstance(self.value_net, ValueHead) and not self.value_net.n_batches

    def sample_with_sde(self, observations: Observations, draws_again: bool) -> tuple[Array, Array]:
        """The actor's outputs, and the choices under the present gSDE noise or under a new one."""
        with th.no_grad(), unvalidated():
            if draws_again:
                self.reset_noise(n_rows(observations))
            sde: Any = self.acting_distribution(self.networks().actor.own(observations))
            choices = self._on_choice_scale(sde.distribution.mean + sde.get_noise(sde._latent_sde))
            return self.outputs_of(sde), choices

    # The networks

    def _plans(self) -> dict[str, Plan]:
        def outputs(latent: th.Tensor) -> th.Tensor:
            means = self.action_net(self.mlp_extractor.forward_actor(latent))
            return (
                th.cat([means, self.log_std.expand(means.shape[0], -1)], dim=1) if self.action_codec.is_box else means
            )

        def directly(observations: Any) -> th.Tensor:
            """torch's distributions check their arguments, which takes time, and on a GPU waits for it."""
            return outputs(ReadsObservations.extract_features(self, observations, self.pi_features_extractor))

        def values(latent: th.Tensor) -> th.Tensor:
            return self.value_net(self.mlp_extractor.forward_critic(latent))

        branches, log_std = self.branches(), [self.log_std] if self.action_codec.is_box else []
        actor = self._plan(
            "actor",
            directly if self._computes_as_planned() else self._actor_outputs,
            outputs,
            [*branches["actor"][1:], *log_std],
        )
        actor.restrict = self.distribution.restricted
        return {"actor": actor, "critic": self._plan("critic", self._values, values, [*branches["critic"][1:]])}

    def _plan(self, name: str, function: Callable, top: Callable, parts: list[Any]) -> Plan:
        """`function` is the whole network. `top` is what follows its features, and is made of `parts`."""
        return Plan(function, zeros(self.observation_space, 1), self.branches()[name][0], [parts])

    def _computes_as_planned(self) -> bool:
        plain = type(self.mlp_extractor) is MlpExtractor and isinstance(self.action_dist, EnvDistribution)
        return plain and not self.use_sde and not any(map(self.overrides, (*INNER_METHODS, "forward")))

    def overrides(self, method: str) -> bool:
        """Whether a user's class, or an assignment, has replaced a method."""
        return method in vars(self) or any(is_users(kind) for kind in type(self).__mro__ if method in vars(kind))

    def acting_distribution(self, observations: Any) -> SB3Distribution:
        """The distribution that SB3 would act by: the one that `forward` sets up."""
        distribution: Any = self.action_dist
        distribution.distribution = None
        if self.overrides("forward"):
            self.forward(observations, deterministic=True)
        if distribution.distribution is None:
            distribution = self.get_distribution(observations)
        require_known(distribution)
        return distribution

    def _actor_outputs(self, observations: Any) -> th.Tensor:
        return self.outputs_of(self.acting_distribution(observations))

    def _values(self, observations: Any) -> th.Tensor:
        if self.overrides("forward"):
            return self.forward(observations, deterministic=True)[1]
        return self.predict_values(observations)

    def outputs_of(self, distribution: SB3Distribution) -> th.Tensor:
        """The parameters of one of SB3's distributions, as `self.distribution` takes them."""
        parts: Any = distribution.distribution
        if isinstance(distribution, MixedDistribution):
            return parts
        if self.action_codec.is_box:
            return th.cat([self._on_choice_scale(parts.loc), self._on_choice_scale(parts.scale, False).log()], dim=1)
        return th.cat([part.logits for part in parts], dim=1) if isinstance(parts, list) else parts.logits

    def _on_choice_scale(self, values: th.Tensor, is_position: bool = True) -> th.Tensor:
        codec = self.action_codec
        if self.squash_output or codec.has_bins:
            return values
        return (values - like(codec.centre, values) if is_position else values) / like(codec.radius, values)

    def update_batch_norm(self, observations: Observations) -> None:
        """Move the running statistics of any batch norm toward those of a batch."""
        networks = self.networks()
        if not networks.batch_norms:
            return
        for rows in networks.actor.spans(observations):
            if n_rows(chunk := take(observations, rows)) > 1:  # One row has no variance.
                for norm in networks.batch_norms:
                    norm.train()
                with th.no_grad():
                    self._run_every_network(networks.actor.own(observations_of(chunk)))
        self.set_training_mode(False)

    def _run_every_network(self, observations: Any) -> None:
        self(observations, deterministic=True)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {"share_features_extractor": self.share_features_extractor, "even_bins": self.action_codec.has_bins}
        own |= {name: getattr(self, name) for name in ("standardize", "layer_norm", "actor_layer_norm")}
        parameters = super()._get_constructor_parameters() | own
        return {name: value for name, value in parameters.items() if name != "activation_fn" or self._chose_activation}

    def __reduce_ex__(self, protocol: Any) -> Any:
        if parts := vars(type(self)).get("_joins"):  # A class that `extended` made has no name to be found by.
            return _new_extended, parts, self.__getstate__()
        return super().__reduce_ex__(protocol)


class CnnPolicy(MlpPolicy, ActorCriticCnnPolicy):
    """SB3's `ActorCriticCnnPolicy`, for images."""


class MultiInputPolicy(MlpPolicy, MultiInputActorCriticPolicy):
    """SB3's `MultiInputActorCriticPolicy`, for Dict and Tuple observations."""


@cache
def extended(policy_class: type, extension: type[MlpPolicy] = MlpPolicy) -> type[MlpPolicy]:
    """`policy_class`, which may be any actor-critic policy written for SB3, with the methods of `extension`."""
    if not (isinstance(policy_class, type) and issubclass(policy_class, ActorCriticPolicy)):
        raise ValueError(f"policy must be a name like 'MlpPolicy' or an ActorCriticPolicy class, got {policy_class!r}")
    if issubclass(policy_class, extension):
        return policy_class
    if issubclass(extension, policy_class):
        return extension
    return type(policy_class.__name__, (extension, policy_class), {"_joins": (policy_class, extension)})


def _new_extended(policy_class: type, extension: type[MlpPolicy]) -> MlpPolicy:
    return object.__new__(extended(policy_class, extension))
