"""The policy that holds a tabular model's tables."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy

from sb3_ac_family.maths.arrays import Array
from sb3_ac_family.mdp.indexing import ObservationIndex
from sb3_ac_family.memory import require_memory
from sb3_ac_family.policies.masks import RemembersMasks
from sb3_ac_family.policies.saving import SavesSafely
from sb3_ac_family.spaces.actions import ActionCodec
from sb3_ac_family.spaces.masks import option_counts
from sb3_ac_family.spaces.observations import refuse_info
from sb3_ac_family.spaces.parts import JointCodec
from sb3_ac_family.spaces.structure import parts_of
from sb3_ac_family.tables.averages import Averages

MAX_TABLE_ENTRIES = 20_000_000
EXPLORE = 2.0**60
"""Uniform noise times this outweighs the 1 that `pick` adds to the best actions, so the noise alone decides."""


class TabularPolicy(RemembersMasks, BasePolicy, SavesSafely):
    """Follows a given table of probabilities, or else is ε-greedy in Q. The algorithms choose its arguments.

    Args:
        observation_space: A finite space.
        action_space: A `Discrete` space, or a Dict or Tuple of them, whose combinations are numbered.
        tables: The arguments of each table of `Averages`, by name. "q" has an entry for each state and action.
        given: Probabilities of shape (states, actions).
        skip_untried: Whether the greedy choice passes over actions that have no return yet.
    """

    action_space: spaces.Discrete
    epsilon: th.Tensor
    last_masks: th.Tensor
    most_mask_entries = MAX_TABLE_ENTRIES

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        tables: dict[str, dict[str, Any]],
        given: np.ndarray | None = None,
        skip_untried: bool = False,
    ) -> None:
        self.action_codec = JointCodec(action_space) if parts_of(action_space) else ActionCodec(action_space)
        super().__init__(observation_space, numbered(action_space))
        self.index, self.n_actions = ObservationIndex(observation_space), int(self.action_space.n)
        self.encode = self.index.cells
        self.given, self.skip_untried, self._table_options = given, skip_untried, tables
        self.tables = {name: Averages(**options) for name, options in tables.items()}
        for name, table in self.tables.items():
            self.add_module(name, table)
        self.register_buffer("epsilon", th.zeros((), dtype=th.float64))
        # What the env last allowed in each state, for the updates and the results, which have no mask at hand.
        self.register_buffer("last_masks", th.ones((self.index.size, self.n_actions), dtype=th.bool))

    def best(self, states: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """For each state and action, whether it is among the best of the allowed ones."""
        table = self.tables["q"]
        scores = table["value"].reshape(-1, self.n_actions).take(states, axis=0)
        if self.skip_untried:
            tried = table["count"].reshape(-1, self.n_actions).take(states, axis=0) > 0
            tried = tried if masks is None else tried & masks
            scores[tried.any(axis=1, keepdims=True) > tried] = -np.inf
        if masks is not None:
            scores[~masks] = -np.inf
        return scores == np.maximum.reduce(scores, axis=1, keepdims=True)

    def greedy(self, states: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """Probabilities that are equal among the best actions."""
        return normalised(self.best(states, masks))

    def pick(self, states: np.ndarray, masks: np.ndarray | None, noise: np.ndarray, best: Any = None) -> np.ndarray:
        """The best allowed actions after adding `noise`. Uniform noise breaks ties; times `EXPLORE`, it decides.

        `best` is that of all states, if it is known.
        """
        scores = noise + (self.best(states, masks) if best is None else best.take(states, axis=0))
        return (scores if masks is None else np.where(masks, scores, -1)).argmax(axis=1)

    def probabilities(self, states: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """π(· | s) for each state."""
        if self.given is not None:
            return self.rows(self.given, states, masks, "target_policy")
        return softened(self.greedy(states, masks), masks, self.epsilon.item())

    def rows(self, table: np.ndarray, states: np.ndarray, masks: np.ndarray | None, name: str) -> np.ndarray:
        """A given policy's probabilities among the allowed actions."""
        rows = table.take(states, axis=0) if masks is None else table.take(states, axis=0) * masks
        totals = rows.sum(axis=1, keepdims=True)
        if not totals.all():
            observation = next(self.index.each(states[totals[:, 0] == 0]))
            raise ValueError(f"{name} has no allowed action for the observation {observation!r}.")
        return rows / totals

    def require_coverage(self, target: np.ndarray, behavior: np.ndarray) -> None:
        """Refuse a behaviour policy that never takes an action that the target may."""
        uncovered = (target > 0) & (behavior == 0) & behavior.any(axis=1, keepdims=True)
        if uncovered.any():
            states, choices = np.nonzero(uncovered)
            raise ValueError(
                f"behavior_policy never takes the action {choices[0] + self.action_space.start} for the observation "
                f"{next(self.index.each(states[:1]))!r}, but the target policy may. Give it a probability above 0."
            )

    def _cells(self, encoded: np.ndarray) -> np.ndarray:
        return encoded

    def note_masks(self, encoded: np.ndarray, masks: np.ndarray | None) -> None:
        self.last_masks.numpy()[encoded] = masks
        super().note_masks(encoded, masks)

    def forget_masks(self) -> None:
        super().forget_masks()
        self.last_masks.fill_(True)

    def action_probabilities(self, observation: Any, action_masks: Any = None, greedy: bool = False) -> np.ndarray:
        """The chance of each action, for one observation or a batch. With `greedy`, leave ε out."""
        states, is_batch = self.index.cells(observation), self.index.is_batch(observation)
        if len(states) != 1 and not is_batch:
            raise ValueError(f"The observation {observation!r} is not in the space {self.observation_space}.")
        masks = self.masks_for(
            observation,
            action_masks,
            len(states),
            lambda row: f"for the observation {next(self.index.each(states[[row]]))!r}",
        )
        rows = self.greedy(states, masks) if greedy and self.given is None else self.probabilities(states, masks)
        return rows if is_batch else rows[0]

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As SB3's. With `deterministic`, a tie goes to the lowest action. One action is a NumPy integer."""
        refuse_info(observation, self.observation_space)
        rows = self.action_probabilities(observation, action_masks, greedy=deterministic)
        # As in SB3, the draws follow torch's generator. Learning never draws from it, so `predict` changes no run.
        choices = (
            rows.argmax(axis=-1) if deterministic else draw(rows, np.random.default_rng(int(th.randint(2**62, ()))))
        )
        actions = self.action_codec.decode(np.reshape(choices, -1))
        return actions if rows.ndim > 1 else actions[0], state

    def _predict(self, observation: Any, deterministic: bool = False) -> th.Tensor:
        arrays = {key: part.numpy() for key, part in observation.items()} if isinstance(observation, dict) else None
        return th.as_tensor(self.predict(arrays or observation.numpy(), deterministic=deterministic)[0])

    def forward(self, observation: Any, deterministic: bool = False) -> th.Tensor:
        return self._predict(observation, deterministic)

    def to(self, *args: Any, **kwargs: Any) -> "TabularPolicy":
        """The tables stay on the CPU in float64, where NumPy reads and writes them."""
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """A table's tails vary in number, and are listed only if it has some."""
        entries, prefix = super().state_dict(*args, **kwargs), kwargs.get("prefix", "")
        for name, table in self.tables.items():
            if (tails := table.tails.merged()).size:
                entries[f"{prefix}{name}.tails"] = th.from_numpy(tails)
        entries.update(self._masks_entry(prefix))
        return entries

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        entries = dict(state_dict)
        tails = {name: entries.pop(f"{name}.tails", None) for name in self.tables}
        seen = entries.pop("seen_masks", None)
        result = super().load_state_dict(entries, *args, **kwargs)
        for name, table in self.tables.items():
            if f"{name}.value" in entries:
                table.tails.replace(None if tails[name] is None else tails[name].cpu().numpy())
                table.n_changes += 1
        if seen is None and "last_masks" in entries:
            seen, self.seen_masks = self._masks_of_earlier_file(), None
        if seen is not None:
            self._take_masks_entry(seen)
        return result

    def state(self) -> dict[str, Any]:
        """The tails before they are merged, since merging them earlier or later changes the rounding."""
        return {name: vars(table.tails) for name, table in self.tables.items()}

    def restore(self, state: dict[str, Any]) -> None:
        for name, tails in state.items():
            vars(self.tables[name].tails).update(tails)

    def _masks_of_earlier_file(self) -> th.Tensor | None:
        """Such a file has only the last masks, which allow everything also in a state that was never met."""
        if not (forbids := ~self.last_masks.all(dim=1)).any():
            return None
        has_returns = th.as_tensor(self.tables["q"]["count"].reshape(-1, self.n_actions).any(axis=1))
        return self.last_masks & (forbids | has_returns)[:, None]

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {
            "observation_space": self.observation_space,
            "action_space": self.action_codec.space,
            "tables": self._table_options,
            "given": self.given,
            "skip_untried": self.skip_untried,
        }


def numbered(action_space: spaces.Space) -> Any:
    """The actions of a table: a Discrete space as it is, or one of the combinations of a Dict's or a Tuple's parts."""
    return spaces.Discrete(math.prod(option_counts(action_space))) if parts_of(action_space) else action_space


def require_room(n_states: int, observation_space: spaces.Space, action_space: spaces.Space) -> None:
    """Refuse a table over the limit, before anything is allocated."""
    if (n_entries := n_states * math.prod(option_counts(action_space))) > MAX_TABLE_ENTRIES:
        raise ValueError(
            f"A table for the observations {observation_space} and the actions {action_space} would have "
            f"{n_entries:,} entries, and the limit is {MAX_TABLE_ENTRIES:,}. "
            "Use coarser observations, or an algorithm with a network, such as NPG."
        )


def require_room_for_errors(n_states: int, n_actions: int) -> None:
    """With the sums behind standard errors a table is five times as large, and `load` holds it twice."""
    remedy = "Use coarser observations, or a machine with more memory."
    require_memory(n_states * (250 + 300 * n_actions), f"Prediction with {n_states * n_actions:,} entries", remedy)


def normalised(weights: Array) -> Array:
    return weights / weights.sum(axis=1, keepdims=True)


def softened(greedy: np.ndarray, masks: np.ndarray | None, epsilon: float) -> np.ndarray:
    """With probability ε, any allowed action in place of the greedy one."""
    return (1 - epsilon) * greedy + epsilon * (1 / greedy.shape[1] if masks is None else normalised(masks))


def draw(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """An index from each row, in proportion to its entries. However the sums round, it is never that of a 0."""
    bounds = probabilities.cumsum(axis=-1)
    totals = bounds[..., -1:]
    return (bounds > rng.random(totals.shape) * totals).argmax(axis=-1)
