"""The kernels are the default, agree with torch, and step aside for anything they do not know exactly."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_ac_family import A3C, NPG, REINFORCE, FourierBasis, PathwisePG, QActorCritic, TDLambdaActorCritic, TileCoding
from sb3_ac_family.maths.arrays import to_numpy
from sb3_ac_family.nets.backend import HOOKS
from sb3_ac_family.policies.actor_critic import MlpPolicy
from tests.networks import VECTOR, on_path, plain, random_policy
from tests.probes import Probe, same, weights


@pytest.mark.parametrize(
    ("observation_space", "action_space", "options"),
    [
        (VECTOR, spaces.Discrete(3), {}),
        (spaces.Box(-1, 1, (2, 2), np.float64), spaces.Box(-1, 1, (2,)), {"activation_fn": nn.ReLU}),
        (spaces.Discrete(4, start=2), spaces.MultiDiscrete([2, 3]), {"net_arch": []}),
        (spaces.Tuple([spaces.MultiDiscrete([2, 3]), VECTOR, spaces.MultiBinary(2)]), spaces.MultiBinary(3), {}),
        (VECTOR, spaces.Discrete(2), {"features_extractor_class": TileCoding}),
        (VECTOR, spaces.Discrete(2), {"features_extractor_class": FourierBasis}),
    ],
)
def test_numpy_agrees_with_torch(observation_space, action_space, options):
    policy, rng = random_policy(observation_space, action_space, **options), np.random.default_rng(0)
    batch = batch_space(observation_space, 6)
    batch.seed(0)
    observations = policy.encode(batch.sample())
    fast, slow = (on_path(path, policy).networks() for path in ("NumPy", "torch"))
    np.testing.assert_allclose(fast.critic(observations), slow.critic(observations), atol=1e-5)
    # Logits are fixed only up to a constant, so actors are compared by what the algorithms compute from them.
    distribution = policy.distribution
    np.testing.assert_allclose(
        distribution.kl(fast.actor(observations), to_numpy(slow.actor(observations))), 0, atol=1e-5
    )
    actions = distribution.sample(fast.actor(observations), distribution.noise(rng, (6,)))
    direction = {p: rng.normal(size=p.shape) for p in policy.parameters()}

    def products(networks):
        actor, critic = networks.actor, networks.critic
        pi, v = actor.linearize(observations), critic.linearize(observations)
        along = actor.own(np.concatenate([direction[p] for p in actor.parameters], axis=None))
        vectors = [
            (actor, pi.gradient(distribution.score(pi.outputs, actor.own(actions)))),
            (actor, pi.gradient(distribution.fisher(pi.outputs)(pi.tangent(along)))),
            (critic, v.gradient(v.outputs)),
        ]
        return [dict(zip(network.parameters, network.split(vector), strict=True)) for network, vector in vectors]

    for ours, theirs in zip(products(fast), products(slow), strict=True):
        assert ours.keys() == theirs.keys()
        for parameter in ours:
            np.testing.assert_allclose(ours[parameter], theirs[parameter], atol=2e-4, rtol=1e-3)


class DoubledLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    "change",
    [
        lambda policy: policy.action_net.register_forward_hook(lambda _, __, output: 2 * output),
        lambda policy: setattr(policy, "action_net", DoubledLinear(4, 3)),
        lambda policy: policy.mlp_extractor.policy_net.append(nn.Softsign()),
        lambda policy: policy.action_net.bias.requires_grad_(False),
        lambda policy: nn.utils.parametrizations.weight_norm(policy.action_net),
        lambda policy: setattr(policy.action_net.weight, "data", policy.action_net.weight.data.T.contiguous().T),
    ],
    ids=["hook", "subclass", "other activation", "frozen", "parametrised", "transposed"],
)
def test_anything_unknown_runs_in_torch(change):
    policy = random_policy()
    assert policy.networks().in_numpy
    change(policy)
    assert not policy.networks().in_numpy


class AlwaysFirst(ActorCriticPolicy):
    def _get_action_dist_from_latent(self, latent_pi):
        return self.action_dist.proba_distribution(self.action_net(latent_pi) + th.tensor([30.0, 0.0]))


def test_a_policy_class_written_for_sb3_is_obeyed(tmp_path):
    env = Probe(action_space=spaces.Discrete(2, start=4))
    NPG(AlwaysFirst, env, n_steps=32, seed=0).learn(32).save(tmp_path / "model")
    assert set(map(int, env.actions)) == {4}
    assert isinstance(NPG.load(tmp_path / "model").policy, AlwaysFirst)


def test_replaced_weights_are_used():
    env = Probe()
    model = NPG("MlpPolicy", env, n_steps=32, seed=0).learn(32)
    model.policy = copy.deepcopy(model.policy)
    nn.utils.vector_to_parameters(th.tensor([30.0, -30.0]), [model.policy.action_net.bias])
    model.learn(32)
    assert not np.any(env.actions[32:])


def test_a_policy_saves_on_its_own(tmp_path):
    policy = random_policy(spaces.Discrete(2, start=7), spaces.Box(10, 20), share_features_extractor=False)
    policy.save(tmp_path / "policy")
    loaded = MlpPolicy.load(tmp_path / "policy", device="cpu")
    assert same(loaded.predict(8, deterministic=True), policy.predict(8, deterministic=True))


def test_both_paths_train_alike():
    options = {"n_steps": 128, "cg_max_steps": 3, "seed": 0, "policy_kwargs": plain()}
    fast, slow = (on_path(path, NPG("MlpPolicy", "Pendulum-v1", **options)) for path in ("NumPy", "torch"))
    expected = weights(slow.learn(256))
    for name, values in weights(fast.learn(256)).items():
        np.testing.assert_allclose(values, expected[name], atol=2e-3)


@pytest.mark.parametrize("name", HOOKS)
def test_without_torchs_private_lists_of_hooks_torch_computes(name, monkeypatch):
    # A module that is never called, so that torch itself does not miss the name.
    policy = random_policy()
    policy.spare = nn.Identity()
    assert policy.networks().in_numpy
    delattr(policy.spare, name)
    policy.forget_networks()
    assert not policy.networks().in_numpy

    others = {key: value for key, value in vars(nn.modules.module).items() if key != f"_global{name}"}
    monkeypatch.setattr(nn.modules, "module", SimpleNamespace(**others))
    assert not random_policy().networks().in_numpy


@pytest.mark.parametrize("algorithm", [NPG, A3C, QActorCritic, REINFORCE, TDLambdaActorCritic, PathwisePG])
def test_on_the_torch_path_no_gradient_passes_through_numpy(algorithm, monkeypatch):
    options = {PathwisePG: {"learning_starts": 8}, TDLambdaActorCritic: {}}.get(algorithm, {"n_steps": 8})
    options |= {"processes": False} if algorithm is A3C else {}
    model = on_path("torch", algorithm("MlpPolicy", Probe(VECTOR, VECTOR), seed=0, **options))
    update, updates = model.update, []

    def refuse(*_, **__):
        pytest.fail("a tensor became an array")

    def update_without_numpy(*arguments):
        with monkeypatch.context() as patch:
            # REINFORCE's baseline is made in NumPy, like its returns, from V alone.
            if algorithm is REINFORCE:
                patch.setattr(model, "learned_baseline", False)
            for name in ("numpy", "__array__", "tolist"):
                patch.setattr(th.Tensor, name, refuse)
            updates.append(update(*arguments))
        return updates[-1]

    model.update = update_without_numpy
    model.learn(16)
    assert updates
