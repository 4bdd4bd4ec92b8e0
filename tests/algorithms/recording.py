"""Reading the gradients that an algorithm hands to its optimiser, at weights that never move."""

import numpy as np
import torch as th

from sb3_ac_family.mdp import FiniteMDP
from tests.networks import plain


class RecordingOptimizer(th.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.ascents = {parameter: [] for parameter in self.param_groups[0]["params"]}

    def step(self, closure=None):
        for parameter, ascents in self.ascents.items():
            if parameter.grad is not None:
                ascents.append(-parameter.grad.numpy().T.astype(float))


FROZEN_TABLE = plain(net_arch=[], optimizer_class=RecordingOptimizer)


def ascents(model, layer):
    """Of shape (optimiser steps, states, outputs)."""
    return np.array(model.policy.optimizer.ascents[layer.weight])


def small_mdp(seed=0):
    """Three states and an end, which each step reaches with a chance that depends on the action."""
    rng = np.random.default_rng(seed)
    transitions = rng.dirichlet([1, 1, 1, 1.5], size=(4, 2))
    rewards = rng.uniform(1, 3, size=(4, 2))
    transitions[3], rewards[3] = [0, 0, 0, 1], 0
    return FiniteMDP.from_arrays(transitions, rewards, initial=[0.6, 0.3, 0.1, 0])
