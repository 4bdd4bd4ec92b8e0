"""Fitting a network by Adam until its error on held-out steps stops falling."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch as th

from sb3_ac_family.maths.arrays import Array, take, to_numpy
from sb3_ac_family.maths.sequences import Sequences, spaced_rows
from sb3_ac_family.nets.descent import Descent
from sb3_ac_family.nets.network import Network

Loss = Callable[[np.ndarray, np.ndarray], tuple[float, np.ndarray]]
"""From a network's outputs and their targets to the mean loss, and each row's gradient at its outputs."""
BATCH_ROWS, JUDGED_ROWS, FIRST_RATE = 128, 8192, 3e-3
PASS_BATCHES, MOST_PASSES, PATIENCE, RATE_CUTS = (40, 200), 150, 3, 4
"""The error is measured after each pass. Once it has not fallen for some passes, the rate is cut to a third."""


def fit(
    network: Network, inputs: Any, targets: np.ndarray, held_out: np.ndarray, loss: Loss, rng: np.random.Generator,
    on_pass: Callable[[], Any],
) -> tuple[np.ndarray, np.ndarray]:  # fmt: skip
    """Leaves the weights that were best. Returns their outputs on held-out rows, and the targets there."""
    judged, judged_targets = take(inputs, held_out), targets[held_out]
    judged, judged_targets = take(judged, rows := spaced_rows(judged, JUDGED_ROWS)), judged_targets[rows]
    inputs, targets = take(inputs, ~held_out), targets[~held_out]

    def outputs() -> np.ndarray:
        return to_numpy(network(network.own(judged)))

    if not network.size:
        return outputs(), judged_targets
    descent, batches = Descent(th.optim.Adam(network.parameters, FIRST_RATE), [network]), _batches(inputs, rng)
    best, lowest, since, n_cuts = network.get_vector(), loss(outputs(), judged_targets)[0], 0, 0
    try:
        for _ in range(MOST_PASSES):
            for _ in range(int(np.clip(len(targets) / BATCH_ROWS, *PASS_BATCHES))):
                batch = network.linearize(network.own(take(inputs, rows := next(batches))))
                slopes = loss(to_numpy(batch.outputs), targets[rows])[1]
                descent.step(batch.gradient(network.own((slopes / len(rows)).astype(np.float32))))
            error, since = loss(outputs(), judged_targets)[0], since + 1
            if error < lowest:
                best, lowest, since = network.get_vector(), error, since if error > 0.99 * lowest else 0
            on_pass()
            if since == PATIENCE:
                if (n_cuts := n_cuts + 1) == RATE_CUTS:
                    break
                descent.optimizer.param_groups[0]["lr"], since = FIRST_RATE / 3**n_cuts, 0
    finally:
        network.set_vector(best)
    return outputs(), judged_targets


def _batches(inputs: Any, rng: np.random.Generator) -> Iterator[Array]:
    """Without end, of whole sequences."""
    sequences = Sequences(inputs)
    size = BATCH_ROWS if sequences.are_rows else max(round(2 * BATCH_ROWS / sequences.lengths.mean()), 2)
    while True:
        order = rng.permutation(sequences.count)
        yield from map(sequences.rows, np.array_split(order, math.ceil(sequences.count / size)))
