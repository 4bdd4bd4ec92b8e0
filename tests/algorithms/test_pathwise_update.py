"""One update against exact answers."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Box
from scipy.special import entr
from scipy.stats import norm
from stable_baselines3 import DDPG
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_ac_family.experience.replay import Transitions
from sb3_ac_family.maths.arrays import take
from sb3_ac_family.maths.pathwise import Actions
from sb3_ac_family.policies.pathwise import Critic, MlpPolicy
from tests.algorithms.pathwise import STATES, Counter, probe, small
from tests.networks import both_paths, on_path, randomize, vector
from tests.probes import Recorder, leaves, same

BEST, CURVATURE = np.array([0.4, -0.7]), np.array([1.0, 3.0])
SGD = {"optimizer_class": th.optim.SGD, "standardize": False}


class Quadratic(Critic):
    def forward(self, obs, actions):
        """Q = −½ Σ c (a − a*·s₀)²."""
        gaps = actions - th.tensor(BEST) * obs[:, :1]
        return (-0.5 * (th.tensor(CURVATURE) * gaps**2).sum(1, keepdim=True).float(),)


class QuadraticPolicy(MlpPolicy):
    def make_critic(self, features_extractor=None):
        return Quadratic(**self._update_features_extractor(self.critic_kwargs, features_extractor))


def update_only(part, model, batch):
    """Update the "actor" or the "critic", with the other's rate at 0. Returns the statistics."""
    for name in ("actor", "critic"):
        getattr(model, name).optimizer.param_groups[0]["lr"] = float(name == part)
    networks = model.policy.networks()
    return model.update(networks, Transitions(*networks.actor.own(tuple(batch))))


def actor_step(model, states):
    """The change in each of the actor's parameters, which under SGD is the gradient, and the statistics."""
    before, column = copy.deepcopy(model.actor.state_dict()), np.zeros((len(states), 1), np.float32)
    stats = update_only("actor", model, Transitions(states, column.repeat(2, axis=1), column, column, states))
    return {name: (value - before[name]).numpy() for name, value in model.actor.state_dict().items()}, stats


def linear_actor(**settings):
    networks = SGD | {"net_arch": [], "state_dependent_std": False}
    model = small(policy=QuadraticPolicy, learning_rate=1.0, target_entropy=None, policy_kwargs=networks, **settings)
    randomize(model.actor)
    return model, *(parameter.detach().numpy().astype(float) for parameter in model.actor.mu.parameters())


@pytest.mark.parametrize("stochastic", [False, True])
def test_the_actors_gradient_on_a_quadratic_q_is_the_closed_form(stochastic):
    model, weight, bias = linear_actor(stochastic_actor=stochastic)
    states = np.random.default_rng(0).uniform(-1, 1, (50, 3)).astype(np.float32)
    offsets = 0
    if stochastic:
        _, noise = copy.deepcopy(model.rng).standard_normal((2, 50, 2), "f")  # The critic's target draws first.
        offsets = model.actor.log_std.detach().exp().numpy() * noise
    actions = np.tanh(states @ weight.T + bias + offsets)
    slopes = -CURVATURE * (actions - BEST * states[:, :1])
    inner = slopes * (1 - actions**2)

    step, stats = actor_step(model, states)
    np.testing.assert_allclose(step["mu.0.weight"], inner.T @ states / 50, atol=1e-5)
    np.testing.assert_allclose(step["mu.0.bias"], inner.mean(0), atol=1e-5)
    if stochastic:
        np.testing.assert_allclose(step["log_std"], (inner * offsets).mean(0), atol=1e-5)
    assert stats["dq_da"] == pytest.approx(np.sqrt(np.mean(slopes**2)), rel=1e-4)
    assert stats["q_mean"] == pytest.approx(-0.5 * (slopes**2 / CURVATURE).sum(1).mean(), rel=1e-4)
    assert stats["saturated_share"] == np.mean(np.abs(actions) > 0.99)


def test_the_stochastic_actor_climbs_the_expectation_of_q():
    model, weight, bias = linear_actor(stochastic_actor=True)
    mean, log_std = weight[:, 0] + bias, model.actor.log_std.detach().numpy().astype(float)
    nodes, shares = np.polynomial.hermite_e.hermegauss(40)

    def expected_q(mean, log_std):  # Of each dimension.
        actions = np.tanh(mean + np.exp(log_std) * nodes[:, None])
        return shares @ (-0.5 * CURVATURE * (actions - BEST) ** 2) / shares.sum()

    (step, _), h = actor_step(model, np.tile(np.float32([1, 0, 0]), (100_000, 1))), 1e-5
    at_mean = (expected_q(mean + h, log_std) - expected_q(mean - h, log_std)) / (2 * h)
    at_log_std = (expected_q(mean, log_std + h) - expected_q(mean, log_std - h)) / (2 * h)
    np.testing.assert_allclose(step["mu.0.bias"], at_mean, atol=0.01)
    np.testing.assert_allclose(step["log_std"], at_log_std, atol=0.01)


@both_paths
def test_the_default_actor_climbs_q_and_the_entropy_of_its_squashed_actions(path):
    model = on_path(path, small(learning_rate=1.0, saturation_penalty=0, policy_kwargs=SGD))
    randomize(model.policy)
    reference, states = copy.deepcopy(model.policy), th.rand(50, 3)
    _, noise = th.tensor(copy.deepcopy(model.rng).standard_normal((2, 50, 2), "f"))
    mean, log_std = reference.actor.unsquashed(states).chunk(2, dim=1)
    unsquashed = mean + log_std.exp() * noise
    log_slopes = th.distributions.TanhTransform().log_abs_det_jacobian(unsquashed, None)
    entropy = (log_slopes - th.distributions.Normal(mean, log_std.exp()).log_prob(unsquashed)).sum(1).mean()
    values = reference.critic.columns((states, unsquashed.tanh()))

    step, stats = actor_step(model, states.numpy())
    assert stats["temperature"] == pytest.approx(0.1)
    ((values.mean(1) + values.amin(1)).mean() / 2 + 0.1 * stats["dq_da"] * entropy).backward()
    for name, parameter in reference.actor.named_parameters():
        np.testing.assert_allclose(step[name], parameter.grad, atol=1e-5)


def test_the_entropy_is_that_of_the_squashed_density():
    actions = np.linspace(-1, 1, 20_001)[1:-1]
    density = norm.pdf(np.arctanh(actions), 0.8, 0.5) / (1 - actions**2)
    noise = norm.ppf((np.arange(10_000)[:, None] + 0.5) / 10_000)
    found = Actions(np.tile([0.8, np.log(0.5)], (10_000, 1)), noise).entropy()
    assert found == pytest.approx(np.trapezoid(entr(density), actions), abs=1e-3)


@pytest.mark.parametrize("std", [0.1, 0.3])
def test_the_temperature_brings_the_entropy_to_its_target(std):
    target, networks = 2 * norm.entropy(0, std), {"net_arch": [], "standardize": False}
    model = small(policy=QuadraticPolicy, learning_rate=0.02, target_entropy=target, policy_kwargs=networks)
    model.learn(17).train(1200, 64)
    actions = model.predict(np.zeros((2000, 3)))[0]  # Where the best action is 0, so that the tanh hardly bends.
    assert norm.entropy(0, actions.std(0)).sum() == pytest.approx(target, abs=0.3)


def test_the_actor_steps_once_in_every_policy_delay():
    model = small(policy_delay=3).learn(16 + 12)
    steps = [next(iter(part.optimizer.state.values()))["step"] for part in (model.actor, model.critic)]
    assert steps == [4, 12]


def test_the_penalty_pulls_a_saturated_action_back_in_proportion_to_the_slope():
    model, *_ = linear_actor(saturation_penalty=0.2, stochastic_actor=False)
    model.actor.mu[0].bias.detach().copy_(th.tensor([20.0, -12.5]))
    step, stats = actor_step(model, np.zeros((4, 3), np.float32))
    steepness = np.sqrt(np.mean(CURVATURE**2))
    np.testing.assert_allclose(step["mu.0.bias"], 0.2 * steepness * np.array([-17.5, 10]), rtol=1e-5)
    assert stats["saturated_share"] == 1


@pytest.mark.parametrize(("ending", "last_target"), [("truncated", 10), ("terminated", 1), ("both", 1)])
@pytest.mark.parametrize("through_sb3", [False, True])
def test_a_time_limit_bootstraps_and_a_termination_does_not(ending, last_target, through_sb3):
    model = small(Counter(length=2, ending=ending), gamma=0.9, gradient_steps=0).learn(20)
    if through_sb3:
        model.replay_buffer.sample = model.replay_buffer.sample
    for network in model.critic_target.q_networks:
        network[-1].bias.detach().fill_(10)
    batch = model.sample(100)
    np.testing.assert_array_equal(batch.next_observations, batch.observations + np.array([0, 0, 1]))
    expected = np.where(batch.observations[:, 2] == 1, last_target, 10)
    for row in range(10):  # Q is 0, so the loss on one transition is the square of its target.
        stats = update_only("actor", model, take(tuple(batch), [row]))
        assert stats["critic_loss"] == pytest.approx(expected[row] ** 2, rel=1e-6)
    assert update_only("actor", model, batch)["critic_loss"] == pytest.approx(np.mean(expected**2), rel=1e-6)
    assert set(model.replay_buffer.rewards[:20, 0]) == {1}


@pytest.mark.parametrize(("unit", "pessimism"), [(1.0, 1.0), (4.0, 0.0), (4.0, 1.5)])
def test_several_critics_count_by_the_pessimism_and_losses_in_their_unit(unit, pessimism):
    def combined(values):
        return th.lerp(values.mean(1, keepdim=True), values.amin(1, keepdim=True), pessimism)

    settings = {"pessimism": pessimism, "stochastic_actor": False, "saturation_penalty": 0}
    model = small(gradient_steps=0, learning_rate=1.0, policy_kwargs=SGD | {"n_critics": 3}, **settings).learn(50)
    randomize(model.policy)
    for critic in (model.critic, model.critic_target):
        critic.unit.fill_(unit)
    batch, reference = model.sample(64), copy.deepcopy(model.policy)
    states, actions, rewards, discounts, next_states = map(th.as_tensor, batch)
    next_values = th.cat(reference.critic_target(next_states, reference.actor_target(next_states)), dim=1)
    values = th.cat(reference.critic(states, reference.actor(states)), dim=1)
    assert len(next_values.argmin(1).unique()) > 1 < len(values.argmin(1).unique())

    (combined(values).mean() / unit).backward()
    step, _ = actor_step(model, batch.observations)
    for name, parameter in reference.actor.named_parameters():
        np.testing.assert_allclose(step[name], parameter.grad, atol=1e-5)

    reference.zero_grad()
    targets = (rewards + discounts * combined(next_values)).detach()
    sum((((q - targets) / unit) ** 2).mean() for q in reference.critic(states, actions)).backward()
    update_only("critic", model, batch)
    for moved, start in zip(model.critic.parameters(), reference.critic.parameters(), strict=True):
        np.testing.assert_allclose((start - moved).detach(), start.grad, atol=1e-4)


@pytest.mark.parametrize(("ending", "pessimism"), [("truncated", 0.5), ("terminated", 1.0)])
def test_the_default_pessimism_for_six_actions_is_greater_where_episodes_terminate(ending, pessimism):
    models = [
        small(probe(action_space=Box(-1, 1, (6,)), length=5, ending=ending), pessimism=given).learn(30)
        for given in (None, pessimism, 0.75)
    ]
    assert [same(vector(model.policy), vector(models[0].policy)) for model in models[1:]] == [True, False]


class Learned(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 4)
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))

    def forward(self, observations):
        return self.layers(observations)


@pytest.mark.parametrize("shared", [None, False, True], ids=["no extractor", "own extractors", "shared extractor"])
def test_the_actors_step_leaves_the_critic_untouched(shared):
    extractor = {} if shared is None else {"features_extractor_class": Learned, "share_features_extractor": shared}
    model = small(policy_kwargs=extractor).learn(40)

    def critic(*_):
        seen.append(dict(leaves([model.critic.state_dict(), model.critic.optimizer.state_dict()])))

    seen, actor = [], vector(model.actor.mu)
    model.critic.optimizer.register_step_post_hook(critic)
    model.update(model.policy.networks(), model.sample(16))
    critic()
    after_its_own_step, after_the_actors = seen
    assert same(after_the_actors, after_its_own_step)
    assert not same(vector(model.actor.mu), actor)


@pytest.mark.parametrize("n_envs", [1, 3])
def test_targets_are_constant_between_copies_and_equal_the_live_networks_at_one(n_envs):
    model = small(make_vec_env(probe, n_envs), target_update_interval=70)
    states, actions = th.rand(5, 3), th.rand(5, 2)

    def outputs(actor, critic):
        with th.no_grad():
            return th.cat([actor(states), *critic(states, actions)], dim=1).numpy()

    live, targets, train = {}, {}, model.train

    def train_one_at_a_time(gradient_steps, batch_size):
        for _ in range(gradient_steps):
            train(1, batch_size)
            live[model._n_updates] = outputs(model.actor, model.critic)
            targets[model._n_updates] = outputs(model.actor_target, model.critic_target)

    model.train = train_one_at_a_time
    model.learn(240)
    assert model._n_updates == 240 - 16 // n_envs * n_envs, "one gradient step for each transition"
    assert [n for n in targets if n > 1 and not same(targets[n], targets[n - 1])] == [70, 140, 210]
    assert [n for n in targets if same(targets[n], live[n])] == [70, 140, 210]


@both_paths
def test_polyak_averaging_moves_the_targets_every_step_unless_told_otherwise(path):
    model = on_path(path, small(tau=0.25)).learn(30)
    before = [vector(model.actor_target), vector(model.critic_target)]
    model.train(1, 16)
    pairs = [(model.actor, model.actor_target), (model.critic, model.critic_target)]
    for old, (live, target) in zip(before, pairs, strict=True):
        np.testing.assert_allclose(vector(target), 0.75 * old + 0.25 * vector(live), atol=1e-6)
    assert [(own.tau, own.target_update_interval) for own in (small(), small(tau=1))] == [(0.02, 1), (1, 100)]
    assert small(tau=0.25, target_update_interval=7).target_update_interval == 7


@both_paths
@pytest.mark.parametrize("n_steps", [1, 3])
def test_at_ddpgs_settings_an_update_equals_sb3s(path, n_steps):
    shared = {"tau": 0.005, "gamma": 0.9, "n_steps": n_steps, "gradient_steps": 0, "buffer_size": 100}
    networks = {"net_arch": [16, 16], "activation_fn": nn.ELU}
    ddpg = DDPG("MlpPolicy", probe(), **shared, policy_kwargs=dict(networks), seed=0, device="cpu").learn(60)
    ddpg.set_logger(Logger(None, []))
    randomize(ddpg.policy)
    plain = {"layer_norm": False, "standardize": False, "n_critics": 1}
    model = small(**shared, saturation_penalty=0, stochastic_actor=False, policy_kwargs=networks | plain)
    assert not model.policy.load_state_dict(ddpg.policy.state_dict(), strict=False).unexpected_keys
    on_path(path, model).learn(1)  # It refuses to train on an empty buffer.

    for _ in range(3):  # Adam's first step shows only the gradient's sign.
        batch = type(ddpg.replay_buffer).sample(ddpg.replay_buffer, 32)
        ddpg.replay_buffer.sample = model.replay_buffer.sample = lambda *_, batch=batch, **__: batch
        for algorithm in (ddpg, model):
            algorithm.train(1, 32)
        for name, expected in ddpg.policy.state_dict().items():
            np.testing.assert_allclose(model.policy.state_dict()[name], expected, atol=2e-6, err_msg=name)
        for key in ("train/critic_loss", "train/actor_loss"):
            assert model.logger.name_to_value[key] == pytest.approx(ddpg.logger.name_to_value[key], rel=1e-4)


@pytest.mark.parametrize("stochastic", [False, True])
def test_numpy_and_torch_learn_the_same(stochastic):
    options = {"n_critics": 2, "optimizer_class": th.optim.SGD}
    fast, hooked = (small(stochastic_actor=stochastic, target_update_interval=5, policy_kwargs=options) for _ in "ab")
    randomize(fast.policy)
    hooked.policy.load_state_dict(fast.policy.state_dict())
    calls = []
    for network in hooked.policy.children():
        network.features_extractor.register_forward_hook(lambda *_: calls.append(1))
    start = vector(fast.policy)
    for model in (fast, hooked):
        model.learn(40)
    assert len(calls) > 5 * 24
    np.testing.assert_allclose(vector(hooked.policy) - start, vector(fast.policy) - start, rtol=1e-2, atol=1e-6)


@pytest.mark.parametrize("change", ["load_from_vector", "set_parameters"])
def test_a_callback_may_replace_the_weights(change):
    def replace(callback):
        if callback.n_calls == 30 and change == "load_from_vector":
            callback.model.policy.load_from_vector(vector(callback.model.policy))
        elif callback.n_calls == 30:
            callback.model.set_parameters(callback.model.get_parameters())

    disturbed, alone = small().learn(50, Recorder(replace)), small().learn(50)
    assert same(*(dict(leaves(model.get_parameters())) for model in (disturbed, alone)))


@pytest.mark.parametrize("stochastic", [False, True])
def test_the_policy_saves_alone_and_only_a_stochastic_one_samples(stochastic, tmp_path):
    model, state = small(stochastic_actor=stochastic).learn(40), STATES.sample()
    model.policy.save(tmp_path / "policy")
    policy = MlpPolicy.load(tmp_path / "policy", device="cpu")
    assert same(policy.predict(state, deterministic=True), model.predict(state, deterministic=True))
    assert same(policy.predict(state), policy.predict(state)) != stochastic


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_divergence_is_a_value_error():
    with pytest.raises(ValueError, match="diverged"):
        small(learning_rate=1e30, policy_kwargs=SGD).learn(100)
