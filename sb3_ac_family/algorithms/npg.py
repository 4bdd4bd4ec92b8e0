"""Natural policy gradient (Kakade, 2001).

g = E[Ψ ∇log π]          the policy gradient, with the advantage Ψ
F = E[∇log π ∇log πᵀ]    the Fisher matrix
x = F⁻¹g                 the natural gradient
α = √(2δ / xᵀFx)         so that θ ← θ + αx changes the policy by a KL divergence of about δ
"""

import math
from typing import ClassVar

from gymnasium import spaces

from sb3_ac_family.checks import (
    Count,
    CountOrZero,
    Flag,
    Fraction,
    FractionRate,
    Integer,
    Limit,
    NonNegative,
    PositiveRate,
    Rate,
)
from sb3_ac_family.core.exploration import FADING_NOVELTY, FALLING_FLOOR
from sb3_ac_family.core.learning import Stats
from sb3_ac_family.core.policy_gradient import Batch, PolicyGradientAlgorithm
from sb3_ac_family.core.schedules import DefaultSchedule
from sb3_ac_family.core.self_play import plays_itself
from sb3_ac_family.declarations import auto, setting, shared_among_envs, state, unused
from sb3_ac_family.maths.arrays import Array, copied, like, norm
from sb3_ac_family.maths.conjugate_gradient import LinearMap, conjugate_gradient
from sb3_ac_family.maths.returns import standardize
from sb3_ac_family.nets.fisher import SampledFisher, kronecker_preconditioner
from sb3_ac_family.nets.network import Linearization, Network
from sb3_ac_family.spaces.actions import n_real_actions
from sb3_ac_family.spaces.structure import leaves_of


class NPG(PolicyGradientAlgorithm):
    """θ ← θ + α F⁻¹g: the steepest ascent for a given change in the action distribution."""

    def update(self, batch: Batch) -> Stats:
        networks = self.policy.networks()
        stats = self._improve_actor(networks.actor, batch)
        critic = networks.apart(networks.critic, networks.actor)  # Its steps must not move the policy.
        self.fit_values(batch.observations, batch.returns, self.n_critic_updates, self.batch_size, critic)
        return stats

    def _improve_actor(self, actor: Network, batch: Batch) -> Stats:
        S, A, distribution = batch.observations, batch.actions, self.policy.distribution
        Ψ = standardize(batch.advantages) if self.normalize_advantage else batch.advantages
        π = actor.linearize(S)

        g = self.policy_gradient(π, A, Ψ)
        F = SampledFisher(actor, S, π, distribution, self.cg_damping, self.sub_sampling_factor, self.rng)
        x = self.solve(F.damped_product, g, self._preconditioner(actor, π, A))
        residual, x = F.residual(x, g), self._with_momentum(actor, x)
        xFx = F.curvature(x)
        α, kl = self._step(actor, F, self._step_size(xFx), x)
        self._diagnosis.count_update(is_skipped=α == 0)
        self._direction = self._direction if α else {}

        return {
            "step_size": α,
            "step_skipped": int(α == 0),
            "predicted_kl": α**2 * xFx / 2,
            "measured_kl": kl,
            "cg_residual": residual,
        }

    def solve(self, product: LinearMap, g: Array, precondition: LinearMap | None) -> Array:
        """x with (F + damping) x = g, from that matrix's `product` with a vector. A subclass may differ."""
        slack = self.cg_tolerance * self.cg_damping
        return conjugate_gradient(product, g, self.cg_max_steps, precondition, slack=slack)

    def _with_momentum(self, actor: Network, x: Array) -> Array:
        """x plus `momentum` times the last direction. The noise of successive rollouts partly cancels."""
        last, self._direction = self._direction, {}
        if self.momentum and norm(x) > 0:
            names = {parameter: name for name, parameter in self.policy.named_parameters()}
            x = copied(x)
            for parameter, piece in zip(actor.parameters, actor.split(x), strict=True):
                if names[parameter] in last:
                    piece += self.momentum * like(last[names[parameter]], piece)
                self._direction[names[parameter]] = piece
        return x

    def _step_size(self, xFx: float) -> float:
        if self.step_size is not None:
            return self.value_of(self.step_size)
        return math.sqrt(2 * self.value_of(self.target_kl) / xFx) if xFx > 0 else 0.0

    # Settings

    default_steps_per_env = 1536
    normalized_actors = ()
    earlier_defaults: ClassVar = PolicyGradientAlgorithm.earlier_defaults | {"cg_tolerance": 0.0, "momentum": 0.0}
    after_imitation: ClassVar = PolicyGradientAlgorithm.after_imitation | {
        "target_kl": DefaultSchedule(0.005, 0.002, 1.0)
    }

    target_kl: PositiveRate | None = setting(
        default=DefaultSchedule(0.03, 0.002, 1.0), doc="α is set so that a step's predicted KL is this."
    )
    step_size: PositiveRate | None = setting(default=None, doc="A fixed α, or a schedule, in place of `target_kl`.")
    momentum: Fraction = setting(
        default=auto(
            "0.5 with over 3 real actions and from 1,024 rows, else 0", lambda model: model._default_momentum()
        ),
        doc="The share of the last direction that is added to F⁻¹g.",
    )
    cg_damping: NonNegative = setting(
        default=auto(
            "0.1, or 0.01 for discrete actions on real observations outside self-play",
            lambda model: model._default_damping(),
        ),
        doc="Added to the diagonal of F.",
    )
    cg_max_steps: Count = setting(default=10, doc="Conjugate-gradient iterations for F⁻¹g.")
    cg_tolerance: Fraction = setting(default=0.1, doc="They end early once F⁻¹g is surely within this relative error.")
    kfac: Flag = setting(default=False, doc="Precondition them by K-FAC. It needs a plain MLP on the CPU.")
    sub_sampling_factor: Count = setting(
        default=auto("rows / 1024, or / 128 for large images, at least 2", lambda model: model._default_factor()),
        doc="Solve with the F of one state in so many.",
    )
    normalize_advantage: Flag = setting(default=True, doc="Standardise the advantages of each rollout.")
    gamma: Fraction = auto("0.99, or 0.995 with real actions", lambda model: 0.995 if model._n_real_actions else 0.99)
    gae_lambda: Fraction = auto("1 − real actions / 60, from 0.85 to 0.95", lambda model: model._default_lambda())
    n_steps: Count = auto("2048 / n_envs, or 8192 in self-play, at least 32", lambda model: model._default_n_steps())
    learning_rate: Rate = setting(default=3e-3, doc="Of the critic.")
    n_critic_updates: CountOrZero = setting(
        default=auto(
            "20,480 / rows, from 1 to 5; at most 2 for images, and 1 for large ones",
            lambda model: model._default_passes(),
        ),
        doc="Passes of the critic over each rollout.",
    )
    batch_size: Count = setting(
        default=auto("rows / 64, at least 256", lambda model: max(model._rows_per_update() // 64, 256)),
        doc="Rows in one step of the critic.",
    )
    entropy_floor: FractionRate = FALLING_FLOOR
    std_floor: FractionRate = 0.45
    novelty_coef: Rate = FADING_NOVELTY
    use_sde: Flag = setting(default=False, fixed=True, doc="Explore with gSDE.")
    sde_sample_freq: Integer = setting(default=-1, doc="Steps between draws of gSDE's noise, or -1 for once a rollout.")
    max_grad_norm: Limit | None = unused(None)
    actor_rate_factor: NonNegative = unused(1.0)

    _direction: dict[str, Array] = state(saved=True)
    """The last update's, by parameter."""

    # Safeguards

    def _step(self, actor: Network, F: SampledFisher, α: float, x: Array) -> tuple[float, float]:
        """θ ← θ + αx, unless the measured KL shows that its prediction failed. Returns the α taken, and that KL."""
        θ = actor.get_vector()
        limit = math.inf if self.step_size is not None else KL_LIMIT * self.value_of(self.target_kl)
        kl = math.nan
        try:
            if 0 < α * float(abs(x).max()) < 1e6:
                actor.set_vector(θ + α * x)
                kl = F.measured_kl()
            if limit < kl < math.inf:
                α *= math.sqrt(limit / KL_LIMIT / kl)
                actor.set_vector(θ + α * x)
                kl = F.measured_kl()
        finally:
            if not (α > 0 and kl <= limit and math.isfinite(kl)):
                actor.set_vector(θ)
                α = kl = 0.0
        return α, kl

    def _preconditioner(self, actor: Network, π: Linearization, A: Array) -> LinearMap | None:
        if not self.kfac:
            return None
        return kronecker_preconditioner(actor, π, self.policy.distribution.score(π.outputs, A), self.cg_damping)

    # Defaults that follow the task

    @property
    def _n_pixels(self) -> int:
        shapes = (part.shape or () for part in leaves_of(self.observation_space).values())
        return sum(math.prod(shape) for shape in shapes if len(shape) >= 3)

    def _default_damping(self) -> float:
        """A logit's Fisher information is small. But rare positions, or states with their own input, move on noise."""
        is_finite = all(isinstance(part, spaces.Discrete) for part in leaves_of(self.observation_space).values())
        return 0.1 if self._n_real_actions or is_finite or plays_itself(self) else 0.01

    def _default_n_steps(self) -> int:
        """Who wins a game says little about any one move, so a step needs more games."""
        return shared_among_envs(8192 if plays_itself(self) else 2048, least=32).choose(self)

    def _default_factor(self) -> int:
        return max(self._rows_per_update() // (128 if self._n_pixels >= MANY_PIXELS else 1024), 2)

    def _default_passes(self) -> int:
        most = 1 if self._n_pixels >= MANY_PIXELS else 2 if self._n_pixels else 5
        return min(math.ceil(20_480 / self._rows_per_update()), most)

    @property
    def _n_real_actions(self) -> int:
        return n_real_actions(getattr(self, "action_space", None))

    def _default_momentum(self) -> float:
        """Many actions make a gradient noisy. With few, or with a small rollout, momentum overshoots."""
        return 0.5 if self._n_real_actions > FEW_ACTIONS and self._rows_per_update() >= 1024 else 0.0

    def _default_lambda(self) -> float:
        """Each further action adds noise to the later rewards, so λ falls and the critic replaces more of them."""
        return min(max(1 - 0.05 * self._n_real_actions / FEW_ACTIONS, 0.85), 0.95)

    def _noise_scale(self) -> float:
        """Noise in many actions adds up, so σ starts smaller."""
        return 1.0 if self.use_sde else math.sqrt(FEW_ACTIONS / max(self._n_real_actions, FEW_ACTIONS))

    def _choose_defaults(self) -> None:
        super()._choose_defaults()
        self._direction = {}
        self.policy_defaults["log_std_init"] += math.log(self._noise_scale())

    # What the base asks

    def _can_keep_tensors(self) -> bool:
        return super()._can_keep_tensors() and not self.kfac

    def _has_work_for_a_gpu(self) -> bool:
        return super()._has_work_for_a_gpu() and not self.kfac

    def _is_frozen(self) -> bool:
        return False  # `learning_rate` is only the critic's.

    def _units_kl(self) -> tuple[float, float]:
        if self.step_size is not None:
            return super()._units_kl()
        return self.value_of(self.target_kl) / 10, self.value_of(self.target_kl) / 2

    def _check_combination(self) -> None:
        if self.target_kl is None and self.step_size is None:
            raise ValueError("target_kl and step_size are both None: give one of them a number above 0")
        if self.kfac and self.distributed:
            raise ValueError("kfac=True does not go with distributed=True, since each rank's factors would differ")
        if self.kfac and not (self.cg_damping > 0 and self.policy.networks().in_numpy and not self.policy.memory_size):
            raise ValueError(
                "kfac=True needs cg_damping above 0, and networks of Linear layers and common activations on the CPU, "
                "with no gSDE, no memory and no learned feature extractor"
            )


KL_LIMIT = 3.0
"""No step is kept whose measured KL divergence is more than this many times `target_kl`."""
MANY_PIXELS = 10_000
"""From so many numbers in an observation's images, passes through the networks are nearly all of the time."""
FEW_ACTIONS = 3
"""With more Box actions, the first σ shrinks, so that the noise vector keeps its length."""
