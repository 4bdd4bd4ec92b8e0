"""Dict and Tuple actions: how a policy's flat choices become the env's own structure."""

import math
from collections.abc import Iterator
from itertools import accumulate
from operator import itemgetter
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ac_family.maths.arrays import Array, like, map_arrays, n_rows
from sb3_ac_family.maths.distributions import Categorical, Gaussian, Mixed
from sb3_ac_family.spaces.actions import ActionCodec
from sb3_ac_family.spaces.masks import option_counts
from sb3_ac_family.spaces.structure import Path, leaves_of, nested, original_of, part_at, parts_of


class Actions:
    """A batch of Dict or Tuple actions. `actions[i]` is what env i takes, which is how SB3's `VecEnv`s read a batch.

    `parts` has an array for each part, as Gymnasium's vector envs take it. A Dict's parts are also found by their keys.
    """

    def __init__(self, parts: Any) -> None:
        self.parts = parts

    def __len__(self) -> int:
        return n_rows(self.parts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return self.parts[index]
        # A copy, since an env may edit its action in place.
        rows = map_arrays(lambda part: part[index].copy() if part.ndim > 1 else part[index], self.parts)
        return rows if isinstance(index, int | np.integer) else Actions(rows)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"Actions({self.parts})"

    def squeeze(self, axis: int) -> Any:
        """The one action of a batch of one."""
        return self[0]


class PartsCodec(ActionCodec):
    """A choice holds the options of all discrete parts, and then the numbers of all Boxes."""

    def __init__(self, space: spaces.Space) -> None:
        self._codecs = [ActionCodec(leaf) for leaf in leaves_of(space).values()]
        self._layout = nested(space, iter(range(len(self._codecs))))
        order = sorted(self._codecs, key=lambda codec: codec.is_box)
        widths = [math.prod(codec.choice_space.shape or ()) for codec in order]
        spans = {codec: slice(end - n, end) for codec, n, end in zip(order, widths, accumulate(widths), strict=True)}
        self._spans, self.sizes = [spans[codec] for codec in self._codecs], option_counts(space)
        normals = [codec.distribution for codec in order if isinstance(codec.distribution, Gaussian)]
        super().__init__(spaces.Box(-1, 1, (sum(widths),)) if normals else spaces.MultiDiscrete(self.sizes))
        self.space = space
        if normals:
            real = Gaussian.joined(normals)
            self.distribution = Mixed(Categorical(self.sizes), real) if self.sizes else real

    @property
    def policy_space(self) -> spaces.Space:
        """SB3's methods of a policy know no parts, so to them the choices are the actions."""
        return self.choice_space

    @property
    def parts(self) -> dict[Path, ActionCodec]:
        return dict(zip(leaves_of(self.space), self._codecs, strict=True))

    def decode(self, choices: Array) -> Any:
        return Actions(map_arrays(lambda part: self._codecs[part].decode(choices[:, self._spans[part]]), self._layout))

    def encode(self, actions: Any) -> np.ndarray:
        parts = [(codec.is_box, codec.encode(part_at(actions, path))) for path, codec in self.parts.items()]
        return np.hstack([choices for _, choices in sorted(parts, key=itemgetter(0))])

    def from_flat(self, actions: np.ndarray) -> np.ndarray:
        """The choices for actions of `FlattenSpaces`, where a discrete part beside a Box is a number from −1 to 1."""
        choices, sizes = np.array(actions), np.array(self.sizes)
        if isinstance(self.distribution, Mixed):
            choices[:, : len(sizes)] = np.floor((choices[:, : len(sizes)] + 1) / 2 * sizes).clip(0, sizes - 1)
        return choices


class JointCodec(PartsCodec):
    """For a table: one choice for each combination of the parts' options, with the last part changing fastest."""

    def __init__(self, space: spaces.Space) -> None:
        super().__init__(space)
        self.choice_space = spaces.Discrete(count := math.prod(self.sizes))
        self._options = np.stack(np.unravel_index(np.arange(count), self.sizes), axis=1)
        self._mask_columns = self._options + np.cumsum([0, *self.sizes[:-1]])

    def decode(self, choices: Array) -> Any:
        return super().decode(like(self._options, choices)[choices.reshape(-1)])

    def choice_masks(self, masks: Array) -> Array:
        return masks[:, like(self._mask_columns, masks)].all(2)


def codec_for(space: spaces.Space, even_bins: bool = True) -> ActionCodec:
    return PartsCodec(own) if parts_of(own := original_of(space)) else ActionCodec(space, even_bins)
