"""A convolutional network for images that are too small for SB3's, such as MiniGrid's and MinAtar's."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor
from torch import nn

NATURE_CNN_SIDE = 36
"""SB3's `NatureCNN` needs images of at least this height and width."""
WIDEST_MAP = 12


def is_grid(space: spaces.Space) -> bool:
    """Whether it is a small image: of bytes, booleans, other whole numbers, or floats in [0, 1]."""
    if not (isinstance(space, spaces.Box | spaces.MultiBinary) and len(space.shape) == 3):
        return False
    sides = space.shape[:2] if _has_channels_last(space) else space.shape[1:]
    return min(sides) < NATURE_CNN_SIDE


def _has_channels_last(space: Any) -> bool:
    """SB3's images have theirs first. Otherwise they are the axis that differs from a square, or the shorter."""
    first, middle, last = space.shape
    if is_image_space(space) and not (first == middle != last):
        return False
    return first == middle or (middle != last and last < first)


class SmallCNN(BaseFeaturesExtractor):
    """3×3 convolutions and a linear layer, as in MinAtar (Young and Tian, 2019). Larger images get more, with strides.

    Args:
        features_dim: The width of the linear layer.
        channels: Of the first convolution.
        normalized_image: Whether bytes come as they are, not divided by 255.
        layer_norm: Divide each channel by the root of the share of its cells that are not 0, and put LayerNorm before
            each ReLU. Otherwise a channel with one small object, such as a ball, counts for little beside a wall.
    """

    def __init__(
        self,
        observation_space: Any,
        features_dim: int = 128,
        channels: int = 16,
        normalized_image: bool = False,
        layer_norm: bool = True,
    ) -> None:
        super().__init__(observation_space, features_dim)
        self._moves_channels = _has_channels_last(observation_space)
        shape = np.roll(observation_space.shape, int(self._moves_channels)).tolist()
        layers: list[nn.Module] = []
        while not layers or max(shape[1:]) > WIDEST_MAP:
            stride, padding = 1 + (max(shape[1:]) - 2 > WIDEST_MAP), int(min(shape[1:]) < 3)
            layers += [nn.Conv2d(shape[0], channels, 3, stride, padding), nn.ReLU()]
            shape, channels = [channels, *((side + 2 * padding - 3) // stride + 1 for side in shape[1:])], 2 * channels
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(int(np.prod(shape)), features_dim), nn.ReLU())
        # Bytes in a grid are often codes, such as MiniGrid's 0 to 10, which SB3's division by 255 would flatten.
        self._holds_bytes = is_image_space(observation_space) and not normalized_image
        self.layer_norm = layer_norm
        self.register_buffer("has_layer_norm", th.tensor(float(layer_norm)))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if prefix + "layers.0.weight" in state_dict:  # Format 2 had no LayerNorm, and its weights suit only that.
            self.layer_norm = bool(state_dict.setdefault(prefix + "has_layer_norm", th.tensor(0.0)))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def forward(self, images: th.Tensor) -> th.Tensor:
        if self._holds_bytes:
            images = th.log1p(255 * images) / 2
        x = images.permute(0, 3, 1, 2) if self._moves_channels else images
        if not self.layer_norm:
            return self.layers(x)
        x = x * ((x != 0).to(x.dtype).mean((2, 3), keepdim=True) + 1e-6).rsqrt()
        for layer in self.layers:
            x = layer(nn.functional.layer_norm(x, x.shape[1:]) if isinstance(layer, nn.ReLU) else x)
        return x


class CombinedWithGrids(CombinedExtractor):
    """SB3's `CombinedExtractor`, with a `SmallCNN` for each part that its `NatureCNN` would fail on."""

    def __init__(
        self, observation_space: spaces.Dict, cnn_output_dim: int = 256, normalized_image: bool = False
    ) -> None:
        small = small_images(observation_space, normalized_image)
        flat = [
            (key, spaces.Box(0, 1, (cnn_output_dim,)) if key in small else part)
            for key, part in observation_space.items()
        ]
        super().__init__(spaces.Dict(flat), cnn_output_dim, normalized_image)
        self._observation_space = observation_space
        for key in small:
            self.extractors[key] = SmallCNN(observation_space[key], cnn_output_dim, normalized_image=normalized_image)


def small_images(space: spaces.Dict, normalized_image: bool) -> list[str]:
    return [
        key for key, part in space.items() if is_image_space(part, normalized_image=normalized_image) and is_grid(part)
    ]
