"""What a policy knows of action masks when `predict` is given none."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ac_family.adapters.masks import attached_masks
from sb3_ac_family.maths.arrays import Array, n_rows, on_host, to_numpy
from sb3_ac_family.mdp.indexing import ObservationIndex
from sb3_ac_family.spaces.actions import ActionCodec
from sb3_ac_family.spaces.flat import in_form_of
from sb3_ac_family.spaces.masks import mask_part, option_counts

MOST_ENTRIES = 2**20
UNMASKED_STEPS = 1000
"""An env that gives no mask in so many steps of training has stopped giving them."""
REMEDY = "Pass action_masks= to predict, or evaluate on sb3_ac_family.with_masks(env)."


class SeenMasks:
    """The mask of each observation, and whether it has had several.

    `table` has a row of zeros for an observation that was never met, and no rows if the observations are too many.
    """

    def __init__(self, observation_space: spaces.Space, codec: ActionCodec, most: int) -> None:
        width, size = codec.choice_masks(np.ones((1, codec.mask_layout.width), bool)).size, 0
        with suppress(ValueError):  # The observations are not finite.
            self.index = ObservationIndex(observation_space)
            size = self.index.size if self.index.size * width <= most else 0
        self.table, self.varies = np.zeros((size, width), bool), np.zeros(size, bool)
        self.is_inherited = False
        """Whether these are the masks of an earlier env, which hold only until the present one contradicts them."""
        self.n_unmasked_steps = 0

    def add(self, cells: np.ndarray, masks: np.ndarray) -> None:
        before = self.table.take(cells, axis=0)
        # A table comes here at every step, mostly with nothing new.
        if before.tobytes() == masks.tobytes() or np.count_nonzero(self.varies.take(cells)) == len(cells):
            return
        differs = (before != masks).any(axis=1) & before.any(axis=1)
        if self.is_inherited and (differs & ~self.varies[cells]).any():
            self.table[:], self.varies[:], differs[:], self.is_inherited = False, False, False, False
        self.table[cells] = masks
        # An observation may also differ from itself within the batch, of which the table keeps one row.
        self.varies[cells[differs | (self.table.take(cells, axis=0) != masks).any(axis=1)]] = True

    def recall(self, observations: Any) -> np.ndarray:
        """The masks seen at these observations. Raises `ValueError` wherever another mask could be missed."""
        if not len(self.table):
            raise ValueError(f"This model was trained with action masks, and is now given none. {REMEDY}")
        # If one observation has had several masks, the others may have had only one by chance.
        if self.varies.any():
            raise ValueError(
                f"The observation {self._example(np.flatnonzero(self.varies))} has had different action masks in "
                f"training, so the model cannot tell which actions are allowed now. {REMEDY}"
            )
        masks = self.table[cells := self.index.cells(observations)]
        if len(unknown := cells[~masks.any(axis=1)]):
            raise ValueError(
                f"This model was trained with action masks, and never met the observation {self._example(unknown)}, "
                f"so it cannot tell which actions are allowed there. {REMEDY}"
            )
        return masks

    def _example(self, cells: np.ndarray) -> str:
        return repr(next(self.index.each(cells[:1])))


class RemembersMasks:
    """For a policy. What it has seen of masks goes wherever its weights go, as the entry "seen_masks"."""

    observation_space: spaces.Space
    action_codec: ActionCodec
    most_mask_entries = MOST_ENTRIES
    seen_masks: SeenMasks | None = None
    """None unless the policy has learned with masks."""

    @abstractmethod
    def _cells(self, encoded: Any) -> np.ndarray:
        """The rows of `seen_masks.table` for a batch of encoded observations."""

    def note_masks(self, encoded: Any, masks: Array | None) -> None:
        """None in place of the masks says only that there were some."""
        if self.seen_masks is None:
            self.seen_masks = SeenMasks(self.observation_space, self.action_codec, self.most_mask_entries)
        if masks is not None and len(self.seen_masks.table):
            self.seen_masks.add(self._cells(encoded), on_host(masks))

    def note_whether_masked(self, encoded: Any, is_masked: bool) -> None:
        """Follow a task that has changed: the masks are forgotten in a new env without any, or after many steps."""
        seen, count = self.seen_masks, n_rows(encoded)
        assert seen
        seen.n_unmasked_steps = 0 if is_masked else seen.n_unmasked_steps + count
        if seen.n_unmasked_steps >= (1 if seen.is_inherited else UNMASKED_STEPS):
            self.forget_masks()
        elif not is_masked:
            self.note_masks(encoded, np.ones((count, seen.table.shape[1]), bool))

    def forget_masks(self) -> None:
        self.seen_masks = None

    def masks_for(self, observation: Any, given: Any, count: int, place: Callable[[int], str]) -> np.ndarray | None:
        """The masks that are given, or else those that came with the observation, or else those seen in training.

        If the policy has learned with masks, one that is a part of the observation holds too.
        """
        own = self.masks_in(observation) if self.seen_masks else None
        if given is None and self.seen_masks and (given := attached_masks(observation)) is None and own is None:
            return self.seen_masks.recall(self._recallable(observation))
        if given is None and own is None:
            return None
        layout = self.action_codec.mask_layout
        masks = layout.rows(own if given is None else on_host(given), count)
        if own is not None:  # An absent agent's own may allow nothing, and the adapter's then allows everything.
            masks = masks & (own | ~own.any(axis=1, keepdims=True))
        layout.require_options(masks, place)
        return self.action_codec.choice_masks(masks)

    def masks_in(self, observation: Any) -> np.ndarray | None:
        """Those in the observation's part "action_mask"."""
        observation = in_form_of(space := self.observation_space, observation)
        if not (
            isinstance(observation, dict) and option_counts(self.action_codec.space) and (name := mask_part(space))
        ):
            return None
        return self.action_codec.mask_layout.in_observations(on_host(observation), name)

    def _recallable(self, observation: Any) -> Any:
        """The observation as `seen_masks.index` takes it."""
        return observation

    def _masks_entry(self, prefix: str) -> dict[str, th.Tensor]:
        """The table, with 2 in place of 1 where the mask varies."""
        if not (seen := self.seen_masks):
            return {}
        return {f"{prefix}seen_masks": th.from_numpy(seen.table * (1 + seen.varies[:, None].astype(np.float32)))}

    def _take_masks_entry(self, entry: th.Tensor) -> None:
        self.seen_masks = seen = SeenMasks(self.observation_space, self.action_codec, self.most_mask_entries)
        seen.table, seen.varies = to_numpy(entry) != 0, to_numpy((entry > 1).any(dim=1))
