"""SB3's action distributions, given a network's outputs on the scale of choices, and speaking the env's actions."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self, cast

import torch as th
from stable_baselines3.common import distributions as sb3
from torch import nn
from torch.distributions import Normal

from sb3_ac_family.maths.arrays import like
from sb3_ac_family.maths.distributions import Mixed
from sb3_ac_family.policies.base import TorchNoise
from sb3_ac_family.spaces.actions import ActionCodec


class EnvDistribution(sb3.Distribution):
    codec: ActionCodec
    action_dim: int

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what the last forward pass left here. It is part of a graph, which torch cannot copy."""
        own = {name: value.detach() if th.is_tensor(value) else value for name, value in vars(self).items()}
        return own | dict.fromkeys(own.keys() & {"distribution", "weights_dist", "_latent_sde"})


class Choices(EnvDistribution):
    """Discrete actions, which may start off zero."""

    def sample(self) -> th.Tensor:
        return self.codec.unclipped(super().sample())  # type: ignore[safe-super]

    def mode(self) -> th.Tensor:
        return self.codec.unclipped(super().mode())  # type: ignore[safe-super]

    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        flat = actions.flatten(1) if actions.dim() > 2 else actions
        return super().log_prob(flat - like(self.codec.start[0], flat))  # type: ignore[safe-super]


class Categorical(Choices, sb3.CategoricalDistribution): ...


class MultiCategorical(Choices, sb3.MultiCategoricalDistribution): ...


class Bernoulli(Choices, sb3.BernoulliDistribution):
    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        return super().log_prob(actions.float())  # The env's bits are integers, which torch does not take here.


class Stretched(EnvDistribution):
    """A normal distribution, stretched from [−1, 1] to a Box's bounds."""

    distribution: Any

    def proba_distribution(self, *args: Any, **kwargs: Any) -> Self:
        normal = super().proba_distribution(*args, **kwargs).distribution  # type: ignore[safe-super]
        self.distribution = Normal(self.codec.unclipped(normal.loc), like(self.codec.radius, normal.loc) * normal.scale)
        return self

    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        return super().log_prob(actions.flatten(1) if actions.dim() > 2 else actions)  # type: ignore[safe-super]


class Gaussian(Stretched, sb3.DiagGaussianDistribution): ...


class StateDependentNoise(Stretched, sb3.StateDependentNoiseDistribution):
    def get_noise(self, latent_sde: th.Tensor) -> th.Tensor:
        return like(self.codec.radius, latent_sde) * super().get_noise(latent_sde)


class SquashedNoise(EnvDistribution, sb3.StateDependentNoiseDistribution):
    """As in SB3, squashed actions stay in [−1, 1], and the policy's `unscale_action` takes them to the bounds."""


class BinnedGaussian(Choices, sb3.DiagGaussianDistribution):
    """Whole numbers in a Box: the bin into which a normal variable falls."""

    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        return log_bin_mass(self.codec, self.distribution.loc, self.distribution.scale, actions)

    def entropy(self) -> None:
        """It has no closed form."""


class MixedDistribution(EnvDistribution, sb3.DiagGaussianDistribution):
    """Of the choices for an action with discrete parts and Boxes. `distribution` holds the actor's outputs.

    Its parent tells SB3's policies to give it `log_std`, and a last layer's outputs: the logits and the means.
    """

    distribution: Any

    def __init__(self, codec: ActionCodec) -> None:
        self.codec, self._mixed = codec, cast(Mixed, codec.distribution)
        super().__init__(int(self._mixed.discrete.edges[-1]) + len(self._mixed.real.low))

    def proba_distribution_net(self, latent_dim: int, log_std_init: float = 0.0) -> tuple[nn.Module, nn.Parameter]:
        log_std = nn.Parameter(th.full((len(self._mixed.real.low),), float(log_std_init)))
        return nn.Linear(latent_dim, self.action_dim), log_std

    def proba_distribution(self, mean_actions: th.Tensor, log_std: th.Tensor) -> Self:
        self.distribution = th.cat([mean_actions, log_std.expand(mean_actions.shape[0], -1)], dim=1)
        return self

    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        return self._mixed.log_prob(self.distribution, actions)

    def entropy(self) -> th.Tensor:
        return self._mixed.entropy(self.distribution)

    def sample(self) -> th.Tensor:
        noise = self._mixed.noise(TorchNoise, (len(self.distribution),))  # type: ignore[arg-type]
        return self._mixed.sample(self.distribution, like(noise, self.distribution))

    def mode(self) -> th.Tensor:
        return self._mixed.sample(self.distribution, 0.0)


@contextmanager
def unvalidated() -> Iterator[None]:
    """torch's distributions check their arguments. On a GPU that waits for it, and a graph cannot hold it."""
    validates = getattr(th.distributions.Distribution, "_validate_args", True)
    th.distributions.Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        th.distributions.Distribution.set_default_validate_args(validates)


def log_bin_mass(codec: ActionCodec, mean: th.Tensor, std: th.Tensor, actions: th.Tensor) -> th.Tensor:
    flat = actions.reshape(mean.shape).to(mean)
    low, high = ((codec.bin_edges(edge).clamp(-1e3, 1e3) - mean) / std for edge in (flat, flat + 1))
    # The normal distribution is symmetric, and its lower tail is the one that floats resolve.
    mirrored = low + high > 0
    low, high = th.special.log_ndtr(th.where(mirrored, -high, low)), th.special.log_ndtr(th.where(mirrored, -low, high))
    return (high + th.log(-th.expm1(low - high))).sum(1)


SPEAKING_ENV: dict[type, type[EnvDistribution]] = {
    sb3.CategoricalDistribution: Categorical,
    sb3.MultiCategoricalDistribution: MultiCategorical,
    sb3.BernoulliDistribution: Bernoulli,
    sb3.DiagGaussianDistribution: Gaussian,
    sb3.StateDependentNoiseDistribution: StateDependentNoise,
}
KNOWN = {*SPEAKING_ENV, *SPEAKING_ENV.values(), SquashedNoise, BinnedGaussian, MixedDistribution}


def require_known(distribution: sb3.Distribution) -> None:
    if type(distribution) not in KNOWN:
        raise ValueError(
            f"The policy's actions follow a {type(distribution).__name__}. These algorithms know the gradient and the "
            f"Fisher matrix only of SB3's {', '.join(kind.__name__ for kind in SPEAKING_ENV)}."
        )


def in_env_units(distribution: Any, codec: ActionCodec) -> EnvDistribution:
    """The counterpart here of one of SB3's distributions, with the same settings."""
    require_known(distribution)
    if isinstance(distribution, MixedDistribution):
        return distribution
    kind = SPEAKING_ENV[type(distribution)]
    if kind is StateDependentNoise:
        if codec.has_bins:
            raise ValueError(f"use_sde=True needs a Box of floats, not {codec.space}")
        # gSDE's spread depends on the hidden layers, and a Fisher matrix that ignored it would mispredict the KL.
        distribution.learn_features = True
        kind = SquashedNoise if distribution.bijector else kind
    counterpart = object.__new__(BinnedGaussian if codec.has_bins else kind)
    vars(counterpart).update(vars(distribution), codec=codec)
    return counterpart
