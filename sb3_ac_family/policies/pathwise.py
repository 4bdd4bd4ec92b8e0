"""SB3's TD3 policy, with what PathwisePG adds to its actor and critics."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ContinuousCritic
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.td3 import policies as td3
from torch import nn

from sb3_ac_family import checks
from sb3_ac_family.maths.pathwise import LOG_STD_RANGE, Actions
from sb3_ac_family.nets.backend import Plan
from sb3_ac_family.nets.units import Standardized, first_standardized
from sb3_ac_family.nets.value_units import ValueUnit
from sb3_ac_family.policies.base import NetworkPolicy, ReadsObservations, add_layer_norm
from sb3_ac_family.spaces.observations import Observations, zeros
from sb3_ac_family.spaces.parts import codec_for


class Actor(td3.Actor, ReadsObservations):
    """a = tanh(μ(s)), or tanh(μ(s) + σ·ε) with ε ~ N(0, I) given a `log_std_init`. As in SB3, a is in [−1, 1].

    With `state_dependent_std`, log σ is the second half of what `mu` gives. Otherwise it is the parameter `log_std`.
    """

    def __init__(
        self,
        *args: Any,
        log_std_init: float | None = None,
        state_dependent_std: bool = False,
        layer_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.log_std_init, self.state_dependent_std, self.layer_norm = log_std_init, state_dependent_std, layer_norm
        del self.mu[-1]  # The tanh comes after the noise.
        last: Any = self.mu[-1]
        size, self.log_std = last.out_features, None
        if log_std_init is not None and state_dependent_std:
            self.mu[-1] = last = nn.Linear(last.in_features, 2 * size)
        elif log_std_init is not None:
            self.log_std = nn.Parameter(th.full((size,), float(log_std_init)))
        for parameter in last.parameters():
            parameter.detach().mul_(0.1)  # The first actions are near the middle of the range.
        last.bias.detach()[size:] = log_std_init or 0.0
        if layer_norm:
            add_layer_norm(self.mu, before=len(self.mu) - 1)

    def unsquashed(self, obs: Any) -> th.Tensor:
        """μ(s), with log σ beside it for a stochastic actor."""
        outputs = self.mu(self.extract_features(obs, self.features_extractor))
        return outputs if self.log_std is None else th.cat([outputs, self.log_std.expand_as(outputs)], dim=1)

    def set_std(self, std: np.ndarray) -> None:
        """The same σ in every state."""
        last: Any = self.mu[-1]
        log_std = th.as_tensor(np.log(std))
        if self.log_std is not None:
            self.log_std.detach().copy_(log_std)
        elif self.log_std_init is not None:
            last.weight.detach()[len(std) :].zero_()
            last.bias.detach()[len(std) :].copy_(log_std)

    def forward(self, obs: Any, deterministic: bool = True) -> th.Tensor:
        if self.log_std_init is None:
            return self.unsquashed(obs).tanh()
        mean, log_std = self.unsquashed(obs).chunk(2, dim=1)
        return (mean if deterministic else mean + log_std.clip(*LOG_STD_RANGE).exp() * th.randn_like(mean)).tanh()

    def _predict(self, observation: Any, deterministic: bool = False) -> th.Tensor:
        return self(observation, deterministic)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("log_std_init", "state_dependent_std", "layer_norm")}
        return super()._get_constructor_parameters() | own


class Critic(ContinuousCritic, ReadsObservations):
    """Q(s, a) for each of `n_critics` networks, which count in `unit`s of reward. As in SB3, a is in [−1, 1]."""

    unit: th.Tensor
    n_batches: th.Tensor
    q_networks: list[nn.Sequential]  # type: ignore[assignment]

    def __init__(self, *args: Any, layer_norm: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_buffer("unit", th.tensor(1.0))
        self.register_buffer("n_batches", th.tensor(0.0))
        for network in self.q_networks:
            for parameter in network[-1].parameters():
                nn.init.zeros_(parameter)  # Q starts at 0, which is in proportion to rewards of any size.
            if layer_norm:
                add_layer_norm(network, before=len(network) - 1)

    def forward(self, obs: Any, actions: th.Tensor) -> tuple[th.Tensor, ...]:
        inputs = th.cat([self.extract_features(obs, self.features_extractor), actions], dim=1)
        return tuple(self.unit * network(inputs) for network in self.q_networks)

    def q1_forward(self, obs: Any, actions: th.Tensor) -> th.Tensor:
        return self(obs, actions)[0]

    def columns(self, pairs: tuple[Any, th.Tensor]) -> th.Tensor:
        return th.cat(self(*pairs), dim=1)

    def follow_size(self, size: float, shift: float = 0.0) -> None:
        """Move the unit toward `size`, which leaves Q as it is, and add `shift` to Q."""
        unit = ValueUnit([network[-1] for network in self.q_networks], self.unit)
        unit.follow(size, self.n_batches)
        unit.shift(shift)


class MlpPolicy(NetworkPolicy, td3.TD3Policy):
    """An actor, `n_critics` critics and a target copy of each. It takes the arguments of SB3's `TD3Policy`, and:

    Args:
        critic_only: The names of parts of the observations that the actor never sees, and `predict` does not need.
        layer_norm: Put LayerNorm, without a gain or a bias, in each hidden layer of the critics.
        actor_layer_norm: With `layer_norm`, put it in the actor too.
        standardize: Learn in standard units of the observations and of Q.
        damp_sparse: With `standardize`, scale down the inputs that often have one value, if there are many.
        stochastic: Give the actor Gaussian noise of a learned size, before its tanh.
        log_std_init: The logarithm of that noise's first standard deviation.
        state_dependent_std: Have the actor compute that size from the observation.
    """

    actor: Actor
    actor_target: Actor
    critic: Critic
    critic_target: Critic

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *args: Any,
        critic_only: Sequence[Any] = (),
        layer_norm: bool = True,
        actor_layer_norm: bool = False,
        standardize: bool = True,
        damp_sparse: bool = False,
        stochastic: bool = False,
        log_std_init: float = -1.0,
        state_dependent_std: bool = False,
        n_critics: int = 1,
        **kwargs: Any,
    ) -> None:
        self.layer_norm = checks.boolean("layer_norm", layer_norm)
        self.actor_layer_norm = checks.boolean("actor_layer_norm", actor_layer_norm)
        self.state_dependent_std = checks.boolean("state_dependent_std", state_dependent_std)
        self.standardize = checks.boolean("standardize", standardize)
        self.damp_sparse = checks.boolean("damp_sparse", damp_sparse)
        self.stochastic = checks.boolean("stochastic", stochastic)
        self.log_std_init = checks.number("a number in [−20, 2]", lambda x: -20 <= x <= 2)("log_std_init", log_std_init)
        kwargs["n_critics"] = checks.positive_int("n_critics", n_critics)
        self.action_codec, self.critic_only = codec_for(action_space), critic_only
        super().__init__(observation_space, self.action_codec.policy_space, *args, **kwargs)

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> Actor:
        features_extractor = self.make_actors_extractor() if self.observation_codec.optional else features_extractor
        arguments = self._update_features_extractor(self.actor_kwargs, features_extractor)
        arguments["observation_space"] = self.observation_codec.env_space
        return Actor(
            **arguments,
            log_std_init=self.log_std_init if self.stochastic else None,
            state_dependent_std=self.state_dependent_std,
            layer_norm=self.layer_norm and self.actor_layer_norm,
        )

    def make_critic(self, features_extractor: BaseFeaturesExtractor | None = None) -> Critic:
        arguments = self._update_features_extractor(self.critic_kwargs, features_extractor)
        arguments["observation_space"] = self.observation_codec.env_space
        return Critic(**arguments, layer_norm=self.layer_norm)

    def _build(self, lr_schedule: Any) -> None:
        super()._build(lr_schedule)
        # A shared extractor learns from the critic's loss alone, so that the actor's step leaves Q as it is.
        self.actor.optimizer, self.critic.optimizer = (
            self.optimizer_class(parameters, lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]
            for parameters in (self.actor_parameters(), self.critic.parameters())
        )

    def actor_parameters(self) -> list[nn.Parameter]:
        """The parameters that the actor's step may move: those of the actor that no critic uses."""
        shared = set(self.critic.parameters())
        return [parameter for parameter in self.actor.parameters() if parameter not in shared]

    def _predict(self, observation: Any, deterministic: bool = False) -> th.Tensor:
        return self.actor(observation, deterministic)

    def _actions_from(self, outputs: np.ndarray, rng: Any) -> np.ndarray:
        shape = (len(outputs), self.action_codec.low.size)
        noise = rng.standard_normal(shape, np.float32) if rng and self.stochastic else None
        return self.action_codec.decode(Actions(outputs[:, : shape[1]] if noise is None else outputs, noise).values)

    def _plans(self) -> dict[str, Plan]:
        """Batch norm and dropout are in training mode in `learning_actor` and `learning_critic`, and in no other."""
        observations = zeros(self.observation_space, 1)
        pairs = (observations, zeros(self.action_codec.choice_space, 1))

        def plan(module: Actor | Critic, **options: Any) -> Plan:
            if isinstance(module, Actor):
                parts: list[Any] = [module.mu] if module.log_std is None else [module.mu, module.log_std]
                return Plan(module.unsquashed, observations, module.features_extractor, [parts], **options)
            heads = [[network, module.unit] for network in module.q_networks]
            return Plan(module.columns, pairs, module.features_extractor, heads, **options)  # type: ignore[arg-type]

        in_critic = list(self.critic.modules())
        in_actor = [module for module in self.actor.modules() if module not in in_critic]
        plans = {name: plan(getattr(self, name)) for name in ("actor", "critic", "actor_target", "critic_target")}
        return plans | {
            "learning_actor": plan(self.actor, learning=in_actor, held=list(self.critic.parameters())),
            "learning_critic": plan(self.critic, learning=in_critic),
        }

    def _computes_as_planned(self) -> bool:
        for module, own in ((self, MlpPolicy), (self.actor, Actor)):
            for name in ("forward", "_predict", "predict", "obs_to_tensor"):
                if getattr(getattr(module, name), "__func__", None) is not getattr(own, name):
                    raise ValueError(
                        f"{type(module).__name__}.{name} is overridden, so predict would differ from the policy that "
                        "PathwisePG trains. Override the actor's `unsquashed` or `extract_features` instead."
                    )
        modules = (self.actor, self.actor_target, self.critic, self.critic_target)
        return all(type(module) in (Actor, Critic) for module in modules)

    def critic_pairs(self) -> list[tuple[th.Tensor, th.Tensor]]:
        """Each weight and statistic of the critics' target, with the live one that it follows."""
        return _pairs(self.critic_target, self.critic)

    def actor_pairs(self) -> list[tuple[th.Tensor, th.Tensor]]:
        """The same for the actor, less what it shares with the critics."""
        shared = {target for target, _ in self.critic_pairs()}
        return [pair for pair in _pairs(self.actor_target, self.actor) if pair[0] not in shared]

    def follow_observations(self, observations: Observations, keeps_actor: bool = False) -> None:
        """Average a batch into the statistics of each network. The actor's first layer may be rescaled to suit."""
        readers = {}
        for actor in (self.actor, self.actor_target) if keeps_actor else ():
            if units := first_standardized(actor):
                layers = (own for own in actor.modules() if isinstance(own, nn.Linear) and own not in units.modules())
                readers[units] = [next(layers)]
        for module in self.modules():
            if isinstance(module, Standardized):
                module.observe(observations, readers.get(module, ()), damps_sparse=self.damp_sparse)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = (
            "layer_norm", "actor_layer_norm", "standardize", "damp_sparse", "stochastic", "log_std_init",
            "state_dependent_std",
        )  # fmt: skip
        return super()._get_constructor_parameters() | {name: getattr(self, name) for name in own}


def _pairs(target: nn.Module, live: nn.Module) -> list[tuple[th.Tensor, th.Tensor]]:
    return list(zip(*([*side.parameters(), *side.buffers()] for side in (target, live)), strict=True))


class CnnPolicy(MlpPolicy, td3.CnnPolicy):
    """The same with SB3's `NatureCNN`, for images."""


class MultiInputPolicy(MlpPolicy, td3.MultiInputPolicy):
    """The same with SB3's `CombinedExtractor`, for Dict and Tuple observations."""
