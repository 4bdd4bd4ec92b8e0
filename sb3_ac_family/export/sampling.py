"""What a program needs to sample as a policy does, under the names of an exported graph's outputs."""

import torch as th

from sb3_ac_family.maths.arrays import like
from sb3_ac_family.spaces.actions import ActionCodec
from sb3_ac_family.spaces.masks import option_counts
from sb3_ac_family.spaces.structure import name_of

Named = dict[str, th.Tensor]


def of_options(codec: ActionCodec, probabilities: th.Tensor) -> Named:
    """For each discrete part, laid out like its mask."""
    widths = {path: sum(option_counts(part.space)) for path, part in codec.parts.items() if not part.is_box}
    pieces = zip(widths, probabilities.split(list(widths.values()), dim=1), strict=True)
    return {name_of(("probabilities", *path)): piece for path, piece in pieces}


def of_normals(codec: ActionCodec, mean: th.Tensor, std: th.Tensor, is_squashed: bool) -> Named:
    """For each Box, in the env's units. A sample that is squashed has no units yet, and other names."""
    boxes, named = {path: part for path, part in codec.parts.items() if part.is_box}, {}
    widths, suffix = [part.low.size for part in boxes.values()], "_before_tanh" * is_squashed
    for (path, part), μ, σ in zip(boxes.items(), mean.split(widths, dim=1), std.split(widths, dim=1), strict=True):
        if part.has_bins:
            raise ValueError(f"distribution=True takes no Box of whole numbers, as {part.space}. Use MultiDiscrete.")
        if not is_squashed:
            μ, σ = part.unclipped(μ), like(part.radius, σ) * σ
        for name, values in (("mean", μ), ("std", σ)):
            named[name_of((name + suffix, *path))] = values.reshape(-1, *(part.space.shape or ()))
    return named
