"""The base of every algorithm, with what users do with a trained model: act, save, load and copy."""

import copy
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_ac_family import checks
from sb3_ac_family.adapters.copies import EnvParts
from sb3_ac_family.adapters.masks import attached_masks
from sb3_ac_family.core import loading, resuming, saving
from sb3_ac_family.core.learning import Learner
from sb3_ac_family.declarations import state
from sb3_ac_family.export.writing import export
from sb3_ac_family.files.archive import Reader
from sb3_ac_family.files.atomic import File
from sb3_ac_family.files.generators import global_draws_kept
from sb3_ac_family.inputs.models import inputs_of
from sb3_ac_family.spaces.masks import option_counts


class FamilyAlgorithm(Learner):
    """`OnPolicy` and `OffPolicy` put it on SB3's two bases."""

    algorithm_name: ClassVar[str]
    """Written into saved files, so that a user's subclass and its parent open each other's."""
    earlier_defaults: ClassVar[dict[str, Any]] = {}
    """What the releases did whose files lack these settings."""

    format_version: int = state(saved=True)
    """Only a model that has been loaded has one."""
    _postponed: dict[str, Any] | None = state(None)
    """What a file had under way, until the model has an env."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        parent = next(base for base in cls.__bases__ if issubclass(base, FamilyAlgorithm))
        if cls.__module__.startswith("sb3_ac_family.") or parent.__module__.startswith("sb3_ac_family.core."):
            cls.algorithm_name = cls.__name__

    # Acting

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As SB3's, among the actions that `action_masks` allows. Without it, the mask seen in training holds."""
        action_masks = self._masks_for(observation, action_masks)
        masks = {} if action_masks is None else {"action_masks": action_masks}
        return self.policy.predict(observation, state, episode_start, deterministic, **masks)

    def action_probabilities(self, observation: Any, action_masks: Any = None, **memory: Any) -> np.ndarray:
        """The chance that `predict` picks each discrete action, for one observation or a batch.

        It is laid out like a mask. A policy with memory also takes `predict`'s `state` and `episode_start`.
        """
        if not option_counts(self.action_space):
            raise ValueError(f"action_probabilities needs discrete actions, not {self.action_space}")
        return self.policy.action_probabilities(observation, self._masks_for(observation, action_masks), **memory)

    def _masks_for(self, observation: Any, given: Any) -> Any:
        """A policy that has learned without masks is told of those in the observation, if they forbid anything."""
        if given is not None or not self.use_action_mask or type(observation) is np.ndarray:
            return given
        if (own := attached_masks(observation)) is None and option_counts(self.action_space):
            own = self.policy.masks_in(observation)
        return None if own is None or own.all() else own

    # Saving, loading and copying

    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save as SB3 does, but as JSON and arrays. An existing file is replaced only once the new one is whole."""
        self._read_normalizer()
        if self.rank == 0:
            saving.save(self, path, exclude or (), include or ())

    def export(self, path: str | os.PathLike[str], distribution: bool = False) -> None:
        """Write the greedy policy, from raw observations to the env's actions, as a `.onnx` or a `.pt2` file.

        With `distribution`, it also gives what is needed to sample: the probabilities, or the mean and σ.
        """
        if self.rank == 0:
            export(self, inputs_of(self), Path(path), checks.boolean("distribution", distribution))

    @classmethod
    def load(
        cls,
        path: File,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        trusted: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """Load as SB3 does, but run no code from the file, import no module that it names, and reseed nothing.

        Args:
            path: The file.
            env: An env to go on learning in.
            device: Where the networks are to be.
            custom_objects: Replacements for fields of the file, and for classes in it by their names.
            print_system_info: Print the versions that are installed, and those that wrote the file.
            force_reset: With False, `env` is taken to be as it was, and the run goes on exactly where it was saved.
            trusted: Let the file run code. Only a file that holds some needs this, and the error says so.
            **kwargs: Settings to change.
        """
        with loading.opened(cls, path, trusted, custom_objects) as file, global_draws_kept():
            if print_system_info:
                loading.print_systems(file)
            return loading.load(cls, file, env, device, force_reset, kwargs)

    def set_parameters(
        self,
        load_path_or_dict: Any,
        exact_match: bool = True,
        device: th.device | str = "auto",
        *,
        trusted: bool = False,
    ) -> None:
        """Set parameters as SB3 does, from a dict or from a file of the same algorithm."""
        if isinstance(load_path_or_dict, dict):
            # torch's optimisers keep the tensors they are given, which would tie two models together.
            return super().set_parameters(copy.deepcopy(load_path_or_dict), exact_match, device)
        with loading.opened(type(self), load_path_or_dict, trusted) as file:
            return loading.take_weights(self, file, exact_match)

    def _require_same_networks(self, file: Reader) -> None:
        """Refuse weights that would fit these networks, and mean something else in them."""

    def _excluded_save_params(self) -> list[str]:
        unsaved = (name for name, item in self.states.items() if not item.saved)
        return [*super()._excluded_save_params(), *unsaved, "lr_schedule", "format_version"]

    def _parts(self) -> dict[str, resuming.Part]:
        """The parts that have episodes under way, by their names in a file."""
        return {"env": self.collector.adapter, "collector": self.collector, "trajectory": self.trajectory}

    def _match_env_device(self) -> None:
        """Have the trajectory hold the env's tensors, if the algorithm can learn from them where they are."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy has everything but the logger, whose files are the original's."""
        kept = super().__getstate__() | {"_logger": Logger(None, []), "_custom_logger": False}
        return kept | {"env": EnvParts.of(self.env), "_vec_normalize_env": None}

    def __setstate__(self, kept: dict[str, Any]) -> None:
        vars(self).update(kept, env=kept["env"].assembled())
        if self.env is not None:
            self._vec_normalize_env = unwrap_vec_normalize(self.env)
            self.collector.attach(self.env)
