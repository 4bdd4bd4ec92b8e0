"""Every hand-written derivative against torch.distributions and autograd."""

import numpy as np
import pytest
import torch as th
from torch import distributions as D

from sb3_ac_family.maths.action_features import action_features, mean_action_features
from sb3_ac_family.maths.distributions import Bernoulli, Categorical, Gaussian

FAMILIES = {
    "one choice": (Categorical([4]), lambda z: [D.Independent(D.Categorical(logits=z[:, None]), 1)]),
    "two choices": (
        Categorical([1, 3]),
        lambda z: [D.Independent(D.Categorical(logits=p[:, None]), 1) for p in z.split([1, 3], 1)],
    ),
    "bits": (Bernoulli(4), lambda z: [D.Independent(D.Bernoulli(logits=z), 1)]),
    "normal": (Gaussian(2), lambda z: [D.Independent(D.Normal(z[:, :2], z[:, 2:].exp()), 1)]),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_against_torch(name):
    ours, reference = FAMILIES[name]
    rng = np.random.default_rng(0)
    outputs, other = rng.normal(size=(2, 5, 4))
    actions = ours.sample(outputs, ours.noise(rng, (5,)))
    z = th.tensor(outputs, requires_grad=True)
    parts = reference(z)
    log_prob = sum(p.log_prob(a) for p, a in zip(parts, th.tensor(actions).double().chunk(len(parts), 1), strict=True))
    entropy = sum(part.entropy() for part in parts)
    kl = sum(map(D.kl_divergence, parts, reference(th.tensor(other))))

    np.testing.assert_allclose(
        ours.score(outputs, actions), th.autograd.grad(log_prob.sum(), z, retain_graph=True)[0], atol=1e-7
    )
    np.testing.assert_allclose(ours.log_prob(outputs, actions), log_prob.detach())
    np.testing.assert_allclose(ours.entropy(outputs), entropy.detach())
    np.testing.assert_allclose(ours.entropy_gradient(outputs), th.autograd.grad(entropy.sum(), z)[0], atol=1e-12)
    np.testing.assert_allclose(ours.kl(outputs, other), kl.detach())


@pytest.mark.parametrize("name", FAMILIES)
def test_sampled_scores_have_mean_zero_and_the_fisher_matrix_as_covariance(name):
    ours, n = FAMILIES[name][0], 100_000
    outputs = np.tile([0.5, -1.0, 0.2, 0.4], (n, 1))
    scores = ours.score(outputs, ours.sample(outputs, ours.noise(np.random.default_rng(0), (n,))))
    products = scores[:, :, None] * scores[:, None]
    for samples, exact in ((scores, 0), (products, ours.fisher(outputs[:4])(np.eye(4)))):
        assert (np.abs(samples.mean(0) - exact) <= 4 * samples.std(0) / np.sqrt(n) + 1e-9).all()


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tensors_give_what_arrays_do(name, dtype):
    ours, rng = FAMILIES[name][0], np.random.default_rng(0)
    outputs, other = 2 * rng.normal(size=(2, 5, 4)).astype(dtype)
    actions = ours.sample(outputs, ours.noise(rng, (5,)))

    def everything(z, other, actions):
        return [
            ours.log_prob(z, actions), ours.score(z, actions), ours.entropy(z), ours.entropy_gradient(z),
            ours.kl(z, other), ours.fisher(z)(other), ours.excess(z),
            action_features(ours, actions), mean_action_features(ours, z),
        ]  # fmt: skip

    arrays = (outputs, other, actions)
    for tensor, array in zip(everything(*map(th.tensor, arrays)), everything(*arrays), strict=True):
        assert isinstance(tensor, th.Tensor)
        np.testing.assert_allclose(tensor, array, rtol=1e-4, atol=1e-6)
