"""The actor-critic whose weight is a learned Q(s, a), less a learned V(s)."""

from sb3_ac_family.checks import Count, Flag, Fraction, NonNegative, Rate
from sb3_ac_family.core.learning import FALLING_RATE, Stats
from sb3_ac_family.core.policy_gradient import Batch, PolicyGradientAlgorithm
from sb3_ac_family.declarations import setting, shared_among_envs, state, unused
from sb3_ac_family.maths import ranks
from sb3_ac_family.maths.action_features import action_features, mean_action_features
from sb3_ac_family.maths.arrays import Array, precise, root_mean_square
from sb3_ac_family.nets.value_units import ValueUnit
from sb3_ac_family.policies.action_values import QPolicy
from sb3_ac_family.spaces.observations import Observations


class QActorCritic(PolicyGradientAlgorithm):
    """Ψ = Q(s, a) − V(s), both learned. Sampled returns train the critics and never reach the actor."""

    default_timesteps = 150_000
    default_steps_per_env = 1600
    default_log_interval = 10
    policy_extension = QPolicy

    baseline: Flag = setting(default=True, doc="Subtract V(s). Otherwise Ψ = Q(s, a).")
    dueling: Flag = setting(default=True, doc="Q = V + A(s, a) − E_π A. Otherwise Q stands alone, as in the textbook.")
    gae_lambda: Fraction = setting(default=0.9, doc="λ of the critics' target: 0 is one-step TD, and 1 the return.")
    n_critic_updates: Count = setting(default=4, doc="Steps of the critics on each rollout.")
    normalize_advantage: Flag = setting(
        default=True, doc="Scale the weights of each update to a root mean square of 1."
    )
    saturation_penalty: NonNegative = setting(
        default=1.0, doc="How hard a Box action's mean is pulled back inside the bounds, relative to the size of Ψ."
    )
    n_steps: Count = shared_among_envs(256, least=8)
    learning_rate: Rate = FALLING_RATE
    actor_rate_factor: NonNegative | None = setting(  # type: ignore[assignment]
        default=None, doc="The actor's rate, as a multiple of `learning_rate`. None means 0.3 for Box actions, else 1."
    )
    novelty_coef: Rate = unused(0.0)

    policy: QPolicy = state()

    def update(self, batch: Batch) -> Stats:
        S, A, G = batch.observations, batch.actions, batch.returns
        networks, distribution = self.policy.networks(), self.policy.distribution

        # Both critics learn the λ-return G. In the dueling form V is held fixed, which leaves A to learn G − V.
        self.fit_values(S, G, self.n_critic_updates)
        V, features = precise(networks.critic(S).ravel()), action_features(distribution, A)
        if self.dueling:
            Q = V + self._fit_action_values(S, features - mean_action_features(distribution, networks.actor(S)), G - V)
        else:
            Q = self._fit_action_values(S, features, G)

        Ψ = Q - V if self.baseline else Q
        if self.normalize_advantage:
            Ψ = Ψ / (ranks.root_mean_square(Ψ) or 1.0)
        # Q of the executed action is flat beyond the bounds, so nothing else would bring a mean back from there.
        self.ascend(S, A, Ψ, restraint=self.saturation_penalty * ranks.root_mean_square(Ψ))
        return {"q_loss": root_mean_square(Q - G) ** 2}

    def _check_combination(self) -> None:
        if self.actor_rate_factor is None:
            self.actor_rate_factor = 0.3 if self.policy.action_codec.is_box else 1.0

    def train(self) -> None:
        if self.trajectory.edited == {"advantages"}:
            raise ValueError(
                "QActorCritic does not learn from rollout_buffer.advantages. Change the rewards or returns."
            )
        super().train()

    def _fit_action_values(self, S: Observations, features: Array, targets: Array) -> Array:
        """Step down the mean of (w(s)·features − target)², and return w(s)·features afterwards."""
        networks = self.policy.networks()
        descent = networks.descent(self.policy.optimizer, networks.action_critic)
        with ValueUnit([self.policy.q_net[-1]]).suited_to(targets) as unit:
            for _ in range(self.n_critic_updates):
                w = networks.action_critic.linearize(S)
                errors = (w.outputs * features).sum(1) - targets / unit
                descent.step(w.mean_gradient(errors[:, None] * features, 2))
        return (networks.action_critic(S) * features).sum(1)
