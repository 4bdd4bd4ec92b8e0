"""Colour frames as Gymnasium's `FrameStackObservation` stacks them, on an axis of their own."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space_channels_first
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor


def is_frame_stack(space: spaces.Space) -> bool:
    is_bytes = isinstance(space, spaces.Box) and space.dtype == np.uint8
    return is_bytes and len(space.shape) == 4 and not space.low.any() and (space.high == 255).all()  # type: ignore[attr-defined, arg-type]


class StackedFrames(BaseFeaturesExtractor):
    """The extractor that `make` gives for one image with the channels of all frames.

    SB3 takes the stack for no image, so it is here that bytes are divided by 255.
    """

    def __init__(self, space: Any, make: Callable[[spaces.Box], BaseFeaturesExtractor], normalizes: bool) -> None:
        n_frames, *frame = space.shape
        moves_channels = not is_image_space_channels_first(spaces.Box(0, 255, frame, np.uint8))
        channels, height, width = np.roll(frame, int(moves_channels)).tolist()
        extractor = make(spaces.Box(0, 255, (n_frames * channels, height, width), np.uint8))
        super().__init__(space, extractor.features_dim)
        self.extractor, self._moves_channels, self._scale = extractor, moves_channels, 255 if normalizes else 1

    def forward(self, frames: th.Tensor) -> th.Tensor:
        return self.extractor((frames.movedim(4, 2) if self._moves_channels else frames).flatten(1, 2) / self._scale)
