"""Standard units for values, so that one learning rate suits rewards of any scale and any level."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch as th
from torch import nn

from sb3_ac_family.maths import ranks
from sb3_ac_family.maths.arrays import Array, precise

LEAST_WEIGHT = 0.05
"""The unit is a plain average of the first batches, and then one that forgets slowly."""


class ValueHead(nn.Linear):
    """A critic's last layer, whose weights count in `unit`s of reward. Its outputs are in the env's units."""

    unit: th.Tensor
    level: th.Tensor
    """What centring has added to the values, through the bias. The unit counts from there."""
    n_batches: th.Tensor

    def __init__(self, head: nn.Linear) -> None:
        """It takes over the parameters of `head`."""
        super().__init__(head.in_features, head.out_features, device="meta")
        self.weight, self.bias = head.weight, head.bias
        self.register_buffer("unit", th.tensor(1.0))
        self.register_buffer("level", th.tensor(0.0))
        self.register_buffer("n_batches", th.tensor(0.0))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if prefix + "unit" in state_dict:  # Format 2 did not centre.
            state_dict.setdefault(prefix + "level", th.tensor(0.0))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def forward(self, features: th.Tensor) -> th.Tensor:
        return self.unit * super().forward(features)


class ValueUnit:
    """The amount of reward that a critic's last layers, `heads`, count as 1. The critic is `unit` times their output.

    Adam's steps have a fixed length, too long for values of 1e-6 and too short for values of 1e6. So critics learn in
    a unit near the size of their targets. Changing the unit rescales the heads, which leaves the values as they are.
    """

    def __init__(self, heads: Iterable[nn.Module], unit: th.Tensor | None = None) -> None:
        self._heads = list(heads)
        self._unit = getattr(self._heads[0], "unit", th.ones((), dtype=th.float64)) if unit is None else unit

    def __float__(self) -> float:
        return float(self._unit)

    def change_to(self, unit: float) -> None:
        if 1e-20 < unit < 1e20 and all(isinstance(head, nn.Linear) for head in self._heads):
            old = float(self)
            self._unit.fill_(unit)
            for head in self._heads:
                for parameter in head.parameters():
                    parameter.detach().mul_(old / float(self))

    def follow(self, size: float, n_batches: th.Tensor) -> None:
        """Move toward `size`, as a running root mean square."""
        if 1e-15 < size < 1e15:
            n_batches += 1
            weight = max(1 / float(n_batches), LEAST_WEIGHT)
            self.change_to(math.sqrt((1 - weight) * float(self) ** 2 + weight * size**2))

    def size_of(self, targets: Array) -> float:
        """How far the targets lie from the head's level. That itself counts only as far as float32 rounds it."""
        level = float(getattr(self._heads[0], "level", 0.0))
        return math.hypot(ranks.root_mean_square(precise(targets) - level), 1e-5 * level)

    def shift(self, amount: float) -> float:
        """Add an amount of reward to all values, unless a head has no bias that may move. Returns what was added."""
        biases: list[Any] = [getattr(head, "bias", None) for head in self._heads]
        if not all(isinstance(bias, nn.Parameter) and bias.requires_grad for bias in biases):
            return 0.0
        for head, bias in zip(self._heads, biases, strict=True):
            bias.detach().add_(amount / float(self))
            if isinstance(head, ValueHead):
                head.level += amount
        return amount

    @contextmanager
    def suited_to(self, targets: Array) -> Iterator[float]:
        """For the block, change to the power of two nearest the size of `targets`. Changing back is then exact."""
        before, size = float(self) or 1.0, self.size_of(targets)
        if 0 < size < math.inf:
            self.change_to(before * 2.0 ** round(math.log2(size / before)))
        try:
            yield float(self)
        finally:
            self.change_to(before)
