"""Fisher products on either path and in chunks, and K-FAC's blocks."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_ac_family import NPG
from sb3_ac_family.nets import compiled, in_torch
from sb3_ac_family.nets.fisher import Fisher, kronecker_preconditioner
from tests.networks import ACTION_KINDS, VECTOR, on_path, plain, random_policy, randomize
from tests.probes import Probe

OBSERVATIONS = np.random.default_rng(0).normal(size=(10, 3)).astype(np.float32)


def normalized():
    return nn.Sequential(nn.LayerNorm(8), nn.Tanh())


@pytest.mark.parametrize("kind", ACTION_KINDS)
def test_tensors_and_chunks_give_the_same_products(kind, monkeypatch):
    def products(path):
        policy = on_path(path, random_policy(VECTOR, ACTION_KINDS[kind]))
        actor, rng = policy.networks().actor, np.random.default_rng(0)
        direction = {p: rng.normal(size=p.shape) for p in policy.parameters()}
        v = actor.own(np.concatenate([direction[p] for p in actor.parameters], axis=None))
        fisher = Fisher(actor.linearize(OBSERVATIONS), policy.distribution)
        product = fisher.product(v)
        assert type(product) is type(v)
        pieces = dict(zip(actor.parameters, actor.split(product), strict=True))
        return np.concatenate([fisher.predicted_kl(v), *(pieces[p] for p in direction if p in pieces)], axis=None)

    expected = products("NumPy")
    np.testing.assert_allclose(products("torch"), expected, rtol=1e-3, atol=1e-4)
    for backend in (compiled, in_torch):
        monkeypatch.setattr(backend, "CHUNK_ROWS", 3)
    monkeypatch.setattr(in_torch, "KEPT_NUMBERS", 18)
    for path in ("NumPy", "torch"):
        np.testing.assert_allclose(products(path), expected, rtol=1e-3, atol=1e-4)


def test_a_convolutions_product_by_differences_is_close_to_the_exact_one():
    policy = NPG("CnnPolicy", Probe(spaces.Box(0, 1, (6, 6, 3), bool)), seed=0).policy
    randomize(policy, 0.1)
    actor, images = policy.networks().actor, th.rand(64, 6, 6, 3) < 0.2
    v = actor.linearize(images).gradient(th.randn(64, 2))
    assert actor.prefers_differences
    quick = Fisher(actor.linearize(images), policy.distribution).product(v)
    actor.prefers_differences = False
    exact = Fisher(actor.linearize(images), policy.distribution).product(v)
    assert actor.has_second_derivative is not False
    assert (quick - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("chunk_rows", [512, 3])
def test_kfac_divides_layer_norms_parameters_by_their_own_curvature(chunk_rows, monkeypatch):
    monkeypatch.setattr(compiled, "CHUNK_ROWS", chunk_rows)
    policy = random_policy(net_arch=[8, 8], activation_fn=normalized)
    actor, actions = policy.networks().actor, np.arange(10) % 3
    current, v = actor.linearize(OBSERVATIONS), np.random.default_rng(0).normal(size=actor.size)
    scores = policy.distribution.score(current.outputs, actions[:, None])
    solved = kronecker_preconditioner(actor, current, scores, 0.1)(v)

    log_probs = policy.evaluate_actions(th.tensor(OBSERVATIONS), th.tensor(actions))[1]
    pieces = dict(zip(actor.parameters, zip(actor.split(v), actor.split(solved), strict=True), strict=True))
    norms = [module for module in policy.mlp_extractor.policy_net.modules() if isinstance(module, nn.LayerNorm)]
    assert len(norms) == 2
    for parameter in nn.ModuleList(norms).parameters():
        rows = th.stack([th.autograd.grad(entry, parameter, retain_graph=True)[0] for entry in log_probs])
        given, found = pieces[parameter]
        np.testing.assert_allclose(found, given / (rows.square().mean(0).numpy() + 0.1), rtol=1e-4)


def test_kfac_helps_a_network_with_layer_norm():
    def residual(kfac):
        options = {
            "cg_max_steps": 2,
            "cg_damping": 0.02,
            "policy_kwargs": plain(net_arch=[8], activation_fn=normalized),
        }
        model = NPG("MlpPolicy", "Pendulum-v1", n_steps=600, kfac=kfac, seed=0, **options)
        return model.learn(600).logger.name_to_value["train/cg_residual"]

    assert residual(True) < residual(False) / 2
