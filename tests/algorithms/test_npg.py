import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from scipy.special import softmax
from stable_baselines3.common.distributions import kl_divergence
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_ac_family import NPG
from sb3_ac_family.algorithms.npg import KL_LIMIT
from sb3_ac_family.envs import FiniteMDPVecEnv
from sb3_ac_family.maths.arrays import to_numpy
from sb3_ac_family.nets.fisher import Fisher, kronecker_preconditioner
from tests.algorithms.recording import small_mdp
from tests.networks import VECTOR, both_paths, on_path, plain, vector
from tests.probes import Probe, same, set_table, weights

EXACT = {
    "sub_sampling_factor": 1,
    "cg_damping": 0,
    "cg_max_steps": 50,
    "normalize_advantage": False,
    "momentum": 0,
    "entropy_floor": 0,
    "novelty_coef": 0,
    "policy_kwargs": plain(net_arch=[]),
}
DISTRIBUTIONS = {
    "Discrete": (spaces.Discrete(3), {}),
    "MultiDiscrete": (spaces.MultiDiscrete([2, 3]), {}),
    "MultiBinary": (spaces.MultiBinary(3), {}),
    "Box": (spaces.Box(-1, 1, (8,)), {}),
    "gSDE": (spaces.Box(-1, 1, (2,)), {"use_sde": True, "sde_sample_freq": 1}),
}


def joint_kl(old, new, observations):
    """By SB3 and torch, with nothing of ours."""
    tensors = th.as_tensor(observations)
    with th.no_grad():
        before = old.get_distribution(tensors)
    return kl_divergence(before, new.get_distribution(tensors)).sum() / len(tensors)


def twin(model):
    policy = type(model.policy)(**model.policy._get_constructor_parameters())
    policy.load_state_dict(model.policy.state_dict())
    return policy


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_fisher_products_equal_the_hessian_of_the_joint_kl(name):
    space, options = DISTRIBUTIONS[name]
    model = NPG("MlpPolicy", Probe(VECTOR, space), seed=0, policy_kwargs=plain(net_arch=[3]), **options)
    for parameter in model.policy.parameters():
        nn.init.normal_(parameter, std=0.5)
    observations = np.random.default_rng(0).normal(size=(7, 3)).astype(np.float32)
    actor = model.policy.networks().actor

    def flat_gradient(value):
        parts = th.autograd.grad(value, actor.parameters, create_graph=True, materialize_grads=True)
        return th.cat([part.ravel() for part in parts])

    gradient = flat_gradient(joint_kl(twin(model), model.policy, observations))
    dense = th.stack([flat_gradient(entry) for entry in gradient]).detach().numpy()
    fisher = Fisher(actor.linearize(observations), model.policy.distribution)
    np.testing.assert_allclose(
        [to_numpy(fisher.product(v)) for v in actor.own(np.eye(actor.size))], dense, atol=1e-4, rtol=1e-3
    )
    assert fisher.predicted_kl(actor.own(np.ones(actor.size))) == pytest.approx(dense.sum() / 2, rel=1e-3)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize("options", [{}, {"sub_sampling_factor": 3}], ids=["whole", "subsampled"])
def test_measured_kl_is_near_the_target(name, options):
    space, extra = DISTRIBUTIONS[name]
    if extra.get("use_sde"):  # Its spread is made of the features, so it changes with the policy's first units.
        extra = extra | {"policy_kwargs": extra.get("policy_kwargs", {}) | {"standardize": False}}
    model = NPG("MlpPolicy", Probe(VECTOR, space), n_steps=256, target_kl=0.005, seed=0, **options, **extra)
    before = twin(model)
    model.learn(256)
    kl = joint_kl(before, model.policy, model.rollout_buffer.observations[:, 0]).item()
    log = model.logger.name_to_value
    assert kl == pytest.approx(0.005, rel=0.2)
    assert log["train/measured_kl"] == pytest.approx(kl, rel=0.01)
    assert log["train/predicted_kl"] == pytest.approx(0.005)
    assert {"train/cg_residual", "train/step_size", "train/entropy", "train/explained_variance"} <= log.keys()


def logits(model, observations):
    with th.no_grad():
        return model.policy.get_distribution(th.as_tensor(observations)).distribution.logits.numpy()


def test_the_natural_gradient_of_a_table_is_the_advantage():
    probabilities = np.array([[0.5, 0.25, 0.25], [0.125, 0.125, 0.75]])
    advantages = np.array([[1.0, -2.0, 0.5], [3.0, 0.0, -1.0]])
    # Each action appears in proportion to its probability, and one state three times as often as the other.
    pairs = np.array([(s, a) for s in (0, 1, 1, 1) for a in range(3) for _ in range(int(8 * probabilities[s, a]))])
    model = NPG("MlpPolicy", Probe(spaces.Discrete(2), spaces.Discrete(3)), n_steps=32, step_size=0.5, **EXACT)
    model.learn(32)
    model.policy.action_net.weight.data[:], model.policy.action_net.bias.data[:] = th.tensor(np.log(probabilities).T), 0
    rollout = model.rollout_buffer
    rollout.observations[:, 0], rollout.choices[:, 0, 0] = pairs.T
    rollout.advantages[:, 0] = advantages[tuple(pairs.T)]
    model.train()
    excess = logits(model, np.arange(2)) - np.log(probabilities) - 0.5 * advantages
    np.testing.assert_allclose(np.ptp(excess, axis=1), 0, atol=1e-3)


@both_paths
def test_momentum_adds_a_share_of_the_last_direction(path):
    class Scripted(NPG):
        def solve(self, product, g, precondition):
            return 0 * g + next(solutions)

    solutions = iter([1.0, -2.0, 4.0])
    model = Scripted("MlpPolicy", Probe(), n_steps=8, step_size=0.01, momentum=0.5, policy_kwargs=plain(net_arch=[]))
    on_path(path, model)
    before = vector(model.policy.action_net)
    np.testing.assert_allclose(vector(model.learn(24).policy.action_net) - before, 0.01 * (1 - 1.5 + 3.25), atol=1e-6)


def test_the_sampled_gradient_and_fisher_products_are_the_exact_ones():
    mdp, table = small_mdp(), np.array([[0.5, -0.5], [0, 0.5], [-1, 0], [0, 0]])
    model = NPG("MlpPolicy", FiniteMDPVecEnv(mdp, 64), n_steps=256, gamma=1, gae_lambda=0.5, seed=0, **EXACT)
    policy, exact = model.policy, mdp.evaluate(softmax(table, axis=1))
    set_table(policy.action_net, table)
    set_table(policy.value_net, exact.v)
    direction = np.random.default_rng(0).normal(size=table.shape)
    gradients, products = [], []

    def record(batch):
        actor = policy.networks().actor.linearize(batch.observations)
        gradient = model.policy_gradient(actor, batch.actions, batch.advantages)
        product = Fisher(actor, policy.distribution).product(np.append(direction.T, [0, 0]))
        gradients.append(gradient[:8].reshape(2, 4).T)
        products.append(product[:8].reshape(2, 4).T)

    model.update = record
    model.learn(21 * 64 * 256)
    # A rollout's mean is over steps, and the exact gradient is a sum over an episode.
    steps_per_episode = mdp.solver.visits(exact.policy, 1.0)[:3].sum()
    expected = mdp.policy_gradient(table) / steps_per_episode, mdp.fisher(table) @ direction.ravel()
    for samples, truth in zip((gradients[1:], products[1:]), expected, strict=True):
        error = np.abs(np.mean(samples, axis=0) - truth.reshape(4, 2))
        assert (error <= 4 * np.std(samples, axis=0) / np.sqrt(20) + 1e-9).all()
        assert error.max() < 0.05 * np.abs(truth).max()


def test_a_linear_reparametrisation_leaves_the_step_unchanged():
    mixing = np.float32([[3, 1, 0], [0, 0.5, 0], [1, -1, 2]])
    points = np.random.default_rng(0).uniform(-1, 1, (5, 3)).astype(np.float32)

    def logits_after_a_step(matrix, damping):
        env = Probe(VECTOR, reward=lambda observation, action: observation[0] * action, length=1)
        env = TransformObservation(env, matrix.dot, spaces.Box(-9, 9, (3,)))
        model = NPG("MlpPolicy", env, n_steps=128, seed=0, **EXACT | {"cg_damping": damping})
        nn.init.zeros_(model.policy.action_net.weight)
        return logits(model.learn(128), points @ matrix.T)

    identity = np.eye(3, dtype=np.float32)
    np.testing.assert_allclose(logits_after_a_step(mixing, 0), logits_after_a_step(identity, 0), atol=1e-3)
    assert not np.allclose(logits_after_a_step(mixing, 1), logits_after_a_step(identity, 1), atol=1e-2)


def test_kfac_is_exact_where_inputs_and_scores_are_independent():
    model = NPG("MlpPolicy", Probe(VECTOR), policy_kwargs=plain(net_arch=[]))
    nn.init.zeros_(model.policy.action_net.weight)
    actor, distribution, rng = model.policy.networks().actor, model.policy.distribution, np.random.default_rng(0)
    current = actor.linearize(rng.normal(size=(5, 3)).repeat(2, axis=0))
    scores = distribution.score(current.outputs, np.tile([[0], [1]], (5, 1)))
    v = rng.normal(size=actor.size)
    damped = Fisher(current, distribution).product(v) + 0.1 * v
    np.testing.assert_allclose(kronecker_preconditioner(actor, current, scores, 0.1)(damped), v, atol=1e-4)


def test_kfac_solves_better_in_two_iterations():
    def residual(kfac):
        options = {"cg_max_steps": 2, "cg_damping": 0.02, "policy_kwargs": plain()}
        model = NPG("MlpPolicy", "Pendulum-v1", n_steps=512, kfac=kfac, seed=0, **options)
        return model.learn(512).logger.name_to_value["train/cg_residual"]

    assert residual(True) < residual(False) / 2


@pytest.mark.parametrize("options", [{"cg_damping": 0}, {"use_sde": True}])
def test_kfac_refuses_what_it_cannot_precondition(options):
    with pytest.raises(ValueError, match="kfac"):
        NPG("MlpPolicy", "Pendulum-v1", kfac=True, **options)


@pytest.mark.parametrize("reward", [0.0, 1.0])
def test_saturated_logits_without_damping_skip_the_step(reward):
    model = NPG("MlpPolicy", Probe(reward=lambda *_: reward), n_steps=32, cg_damping=0, seed=0)
    model.policy.action_net.bias.data[:] = th.tensor([50.0, -50.0])
    before = model.policy.networks().actor.get_vector()
    model.learn(32)
    assert same(model.policy.networks().actor.get_vector(), before)
    assert model.logger.name_to_value["train/step_skipped"] == 1


def test_one_bad_batch_cannot_move_the_policy_far():
    """A rare action with a huge advantage: the quadratic model of the KL is then wrong by orders of magnitude."""
    model = NPG("MlpPolicy", Probe(), n_steps=64, target_kl=0.01, seed=0, policy_kwargs=plain()).learn(64)
    model.policy.action_net.bias.data[:] = th.tensor([5.0, -5.0])
    rollout = model.rollout_buffer
    rollout.choices[:], rollout.advantages[:] = 0, 0
    rollout.choices[0], rollout.advantages[0] = 1, 1e6
    before = twin(model)
    model.train()
    assert joint_kl(before, model.policy, rollout.observations[:, 0]) <= KL_LIMIT * 0.01


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_any_reward_scale(scale):
    env = Probe(spaces.Discrete(2), reward=lambda observation, action: scale * (observation == action), length=1)
    model = NPG("MlpPolicy", env, n_steps=64, target_kl=0.01, seed=0).learn(64 * 15)
    assert np.exp(logits(model, np.arange(2))).diagonal().min() > 0.95
    np.testing.assert_allclose(model.policy.networks().critic(np.arange(2)) / scale, 1, atol=0.15)


class ValueNamedExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 4)
        self.value_layer = nn.Linear(3, 4)

    def forward(self, observations):
        return self.value_layer(observations)


def test_critic_steps_leave_a_shared_extractor_to_the_actor():
    def trained(n_critic_updates):
        options = plain(features_extractor_class=ValueNamedExtractor, share_features_extractor=True)
        model = NPG(
            "MlpPolicy", Probe(VECTOR), n_steps=64, n_critic_updates=n_critic_updates, seed=0, policy_kwargs=options
        )
        start = copy.deepcopy(model.policy.features_extractor.value_layer.weight)
        assert not th.equal(model.learn(64).policy.features_extractor.value_layer.weight, start)
        return model

    without, with_critic = trained(0), trained(5)
    assert same(logits(without, np.eye(3, dtype="f")), logits(with_critic, np.eye(3, dtype="f")))
    assert not same(weights(without), weights(with_critic))


def test_a_schedule_of_target_kl_is_read_at_the_start_of_the_rollout():
    model = NPG("MlpPolicy", Probe(), n_steps=40, target_kl="lin_0.01", seed=0).learn(100)
    assert model.logger.name_to_value["train/predicted_kl"] == pytest.approx(0.002)


@pytest.mark.parametrize(
    ("actions", "σ"), [(spaces.Box(-1, 1, (3,)), 1), (spaces.Box(0, 9, (12,)), 0.5), (spaces.Box(0, 9, (12,), int), 1)]
)
def test_many_real_actions_get_less_noise(actions, σ, tmp_path):
    NPG("MlpPolicy", Probe(VECTOR, actions)).save(tmp_path / "model")
    model = NPG.load(tmp_path / "model")
    np.testing.assert_allclose(model.policy.log_std.detach().exp(), σ * np.exp(-0.5), rtol=1e-6)


@pytest.mark.parametrize(
    ("actions", "given", "γ", "λ"),
    [
        (spaces.Discrete(12), {}, 0.99, 0.95),
        (spaces.Box(0, 9, (12,), int), {}, 0.99, 0.95),
        (spaces.Box(-1, 1, (1,)), {}, 0.995, 0.95),
        (spaces.Box(-1, 1, (2, 3)), {}, 0.995, 0.9),
        (spaces.Box(-1, 1, (17,)), {}, 0.995, 0.85),
        (spaces.Box(-1, 1, (17,)), {"gamma": 0.9, "gae_lambda": 1}, 0.9, 1),
    ],
)
def test_real_actions_choose_the_discount_and_lambda_unless_they_are_given(actions, given, γ, λ, tmp_path):
    NPG("MlpPolicy", Probe(VECTOR, actions), **given).save(tmp_path / "model")
    model = NPG.load(tmp_path / "model", make_vec_env(lambda: Probe(VECTOR, actions), 2))
    assert (model.gamma, model.gae_lambda) == pytest.approx((γ, λ))
    assert (model.rollout_buffer.gamma, model.rollout_buffer.gae_lambda) == pytest.approx((γ, λ))


def test_squashed_gsde_stays_inside_the_bounds_and_learns():
    env = Probe(VECTOR, spaces.Box(10, 20), lambda _, action: -abs(action[0] - 18), length=1)
    model = NPG(
        "MlpPolicy", env, n_steps=64, use_sde=True, sde_sample_freq=1, seed=0, policy_kwargs=plain(squash_output=True)
    )
    model.target_kl = 0.05
    model.learn(2000)
    assert model.predict(np.full(3, 0.5), deterministic=True)[0] == pytest.approx([18], abs=0.7)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))])
def test_the_default_budget_solves_cartpole(seed):
    model = NPG("MlpPolicy", "CartPole-v1", seed=seed).learn()
    assert evaluate_policy(model, make_vec_env("CartPole-v1", 10, seed=1000), 10)[0] >= 475


@pytest.mark.parametrize(("task", "damping"), [("CartPole-v1", 0.01), ("Pendulum-v1", 0.1), ("Blackjack-v1", 0.1)])
def test_the_damping_is_low_only_for_discrete_actions_on_real_observations(task, damping):
    assert NPG("MlpPolicy", task).cg_damping == damping
