"""Networks that are no plain stack of layers: tied weights, attention, no second derivative, and branches."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_ac_family import NPG, REINFORCE
from sb3_ac_family.nets.fisher import Fisher
from tests.networks import VECTOR, both_devices, plain, randomize, vector
from tests.probes import Probe, same


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.encoder = nn.Linear(1, 4), nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)

    def forward(self, x):
        return self.encoder(self.embed(x[:, :, None])).mean(1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 4, batch_first=True)

    def forward(self, x):
        return self.lstm(x[:, :, None])[0][:, -1]


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(4, 4)

    def forward(self, x):
        return self.bag((2 * x + 2).long().clamp(0, 3))


class Sine(th.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sin()

    @staticmethod
    @th.autograd.function.once_differentiable
    def backward(context, gradient):
        return gradient * context.saved_tensors[0].cos()


class OnceDifferentiable(nn.Linear):
    def __init__(self):
        super().__init__(3, 4)

    def forward(self, x):
        return Sine.apply(super().forward(x))


class Branch(nn.Module):
    """The observation of zeros does not reach `rare`."""

    def __init__(self, rare=lambda: nn.Linear(3, 4)):
        super().__init__()
        self.usual, self.rare = nn.Linear(3, 4), rare()

    def forward(self, x):
        is_rare = x[:, :1] > 0.1
        return th.where(is_rare, self.rare(x), self.usual(x)) if is_rare.any() else self.usual(x)


class Extractor(BaseFeaturesExtractor):
    def __init__(self, observation_space, make):
        super().__init__(observation_space, 4)
        self.inner = make()

    def forward(self, observations):
        return self.inner(observations)


def with_extractor(make, algorithm=NPG, **options):
    extractor = {"features_extractor_class": Extractor, "features_extractor_kwargs": {"make": make}}
    policy_kwargs = plain(net_arch=[], share_features_extractor=False, **extractor)
    return algorithm("MlpPolicy", Probe(VECTOR), n_steps=64, seed=0, policy_kwargs=policy_kwargs, **options)


def log_probabilities(policy, observations):
    return policy.get_distribution(th.as_tensor(observations, device=policy.device)).distribution.logits


def flat_gradient(value, parameters):
    return nn.utils.parameters_to_vector(th.autograd.grad(value, parameters, retain_graph=True, materialize_grads=True))


def assert_fisher_is_exact(policy, observations, v):
    """Against Σ π(a) ∇log π(a) ∇log π(a)ᵀ, which needs first derivatives only."""
    v = v.to(policy.device)
    actor = policy.networks().actor
    with th.backends.cudnn.flags(enabled=False):  # Its LSTM has no gradient outside training mode.
        log_p = log_probabilities(policy, observations).ravel()
    scores = th.stack([flat_gradient(entry, actor.parameters) for entry in log_p])
    expected = scores.T @ (log_p.detach().exp() * (scores @ v)) / len(observations)
    before, found = vector(policy), Fisher(actor.linearize(observations), policy.distribution).product(v)
    assert (found - expected).norm() < 0.01 * expected.norm()
    assert same(vector(policy), before)


@pytest.mark.parametrize("make", [Attention, Recurrent, Bag, OnceDifferentiable, Branch])
@pytest.mark.parametrize("is_new", [True, False], ids=["as initialised", "random"])
@both_devices
def test_fisher_products(make, is_new, device):
    policy = with_extractor(make, device=device).policy
    if not is_new:
        randomize(policy)
    # Along the extractor's weights alone, whose part in F is small while the last layer is.
    own, actor = set(policy.pi_features_extractor.parameters()), policy.networks().actor
    assert own <= set(actor.parameters)
    v = th.cat([th.randn(p.numel()) * (p in own) for p in actor.parameters])
    assert_fisher_is_exact(policy, th.rand(6, 3) * 2 - 1, v)


def test_a_later_batch_may_be_the_first_to_lack_a_second_derivative():
    policy = with_extractor(lambda: Branch(OnceDifferentiable)).policy
    randomize(policy)
    for sign in (-1, 1):
        assert_fisher_is_exact(policy, sign * th.rand(6, 3), th.randn(policy.networks().actor.size))


def test_attention_needs_no_differences():
    policy = with_extractor(Attention).policy
    actor = policy.networks().actor
    actor.compute = lambda _: pytest.fail("it took a difference")
    assert actor.linearize(th.rand(6, 3)).tangent(th.ones(actor.size)).any()


@pytest.mark.parametrize("make", [Attention, Recurrent, Bag, OnceDifferentiable, Branch])
@both_devices
def test_npg_steps_as_far_as_it_predicts_and_trains_every_layer(make, device):
    model = with_extractor(make, device=device, target_kl=0.001)
    randomize(model.policy)
    before = copy.deepcopy(model.policy).eval()
    observations = model.learn(64).rollout_buffer.observations[:, 0]
    old, new = (log_probabilities(policy, observations) for policy in (before, model.policy))
    assert (old.exp() * (old - new)).sum(1).mean().item() == pytest.approx(0.001, rel=0.2)
    for (name, parameter), start in zip(model.policy.named_parameters(), before.parameters(), strict=True):
        assert not th.equal(parameter, start), name


def test_the_critics_steps_leave_the_actors_branch_alone():
    model = with_extractor(Branch, REINFORCE).learn(128)  # Adam now has momentum, and would move on a zero gradient.
    before = vector(model.policy.pi_features_extractor)
    model.fit_values(np.ones((4, 3), np.float32), np.ones(4), n_epochs=1)
    assert same(vector(model.policy.pi_features_extractor), before)


def test_a_batch_that_reaches_no_trainable_weight_has_no_gradient():
    policy = with_extractor(Branch).policy.requires_grad_(False)
    policy.pi_features_extractor.inner.rare.requires_grad_(True)
    actor = policy.networks().actor.linearize(-th.ones(2, 3))
    assert actor.gradient(th.ones(2, 2)).tolist() == [0] * 16
    assert not actor.tangent(th.ones(16)).any()


TIES = {
    "within the actor": lambda mlp: setattr(mlp.policy_net[4], "weight", mlp.policy_net[2].weight),
    "one layer twice": lambda mlp: mlp.value_net.__setitem__(4, mlp.value_net[2]),
    "across actor and critic": lambda mlp: setattr(mlp.value_net[2], "weight", mlp.policy_net[2].weight),
}


def tied(algorithm, tie, **options):
    policy_kwargs = plain(net_arch=[4, 4, 4], optimizer_class=th.optim.SGD)
    model = algorithm("MlpPolicy", Probe(VECTOR), n_steps=32, seed=0, policy_kwargs=policy_kwargs, **options)
    randomize(model.policy)
    assert model.policy.networks().in_numpy
    TIES[tie](model.policy.mlp_extractor)
    return model


@pytest.mark.parametrize("tie", TIES)
def test_tied_weights_step_as_autograd_says(tie):
    model = tied(REINFORCE, tie, learning_rate=1.0, actor_rate_factor=1, max_grad_norm=None, ent_coef=0)
    policy, parameters = model.policy, list(model.policy.parameters())
    observations, actions, weights = th.randn(8, 3), th.randint(2, (8,)), th.tensor([1.0, -1] * 4)

    start, log_probs = vector(policy), policy.evaluate_actions(observations, actions)[1]
    expected = flat_gradient((weights * log_probs).mean(), parameters).detach()
    model.ascend(observations.numpy(), actions.numpy()[:, None], weights.numpy())
    np.testing.assert_allclose(vector(policy) - start, expected, atol=1e-5)

    start, errors = vector(policy), policy.predict_values(observations)[:, 0] - weights
    expected = flat_gradient(-errors.square().mean(), parameters).detach()
    model.fit_values(observations.numpy(), weights.numpy(), n_epochs=1)
    np.testing.assert_allclose(vector(policy) - start, expected, atol=1e-5)
    assert_fisher_is_exact(policy, observations, th.randn(policy.networks().actor.size))


def test_npgs_critic_leaves_a_weight_that_is_tied_to_the_actors():
    without, with_critic = (
        tied(NPG, "across actor and critic", n_critic_updates=count).learn(32).policy.mlp_extractor for count in (0, 3)
    )
    assert same(vector(without.policy_net), vector(with_critic.policy_net))
    assert not same(vector(without.value_net), vector(with_critic.value_net))


def test_convolutions_before_memory_keep_cudnn_and_its_precision_is_left_alone(monkeypatch):
    monkeypatch.setattr(th.backends.cudnn, "flags", None)  # It raises once a precision has been set for convolutions.
    model, seen = NPG("CnnLstmPolicy", Probe(spaces.Box(0, 255, (1, 5, 5), np.uint8)), n_steps=4), set()
    model.policy.pi_features_extractor.register_forward_hook(lambda *_: seen.add(th.backends.cudnn.enabled))
    model.learn(4)
    assert seen == {True}
    with_extractor(Recurrent).learn(1)
    assert th.backends.cudnn.enabled
