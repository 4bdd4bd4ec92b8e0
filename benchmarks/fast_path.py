"""What NPG pays for other activations and for leaving the kernels, and what one step of Adam costs in each form.

python -m benchmarks.fast_path
"""

import timeit

import numpy as np
import torch as th
from torch import nn

from benchmarks.speed import build, compare, training
from sb3_ac_family import NPG


def activations() -> None:
    for activation in (nn.ELU, nn.LeakyReLU, nn.SiLU, nn.GELU, nn.Mish, nn.Softsign):
        model = build(NPG, "CartPole-v1", policy_kwargs={"activation_fn": activation})
        title = f"{activation.__name__}, by {'kernels' if model.policy.networks().in_numpy else 'torch'} / the defaults"
        compare(title, training(model, 2048), training(build(NPG, "CartPole-v1"), 2048))


def adam() -> None:
    policy = build(NPG, "CartPole-v1").policy
    networks = policy.networks()
    gradient = np.random.default_rng(0).normal(0, 1e-3, networks.actor.size).astype(np.float32)
    flat = nn.Parameter(th.zeros(len(gradient)))
    flat.grad = th.as_tensor(gradient)
    descent, stock = networks.descent(policy.optimizer, networks.actor), th.optim.Adam([flat], fused=True)
    own, peer = (
        min(timeit.repeat(step, number=200, repeat=9)) for step in (lambda: descent.step(gradient), stock.step)
    )
    print(f"The kernel's Adam / torch's on one flat parameter: {peer / own:.1f} times as fast")


if __name__ == "__main__":
    activations()
    adam()
