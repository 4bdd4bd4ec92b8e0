"""What the policies with networks share. Their public methods speak the env's spaces and units, as SB3's do."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from torch import nn

from sb3_ac_family.maths.arrays import on_host
from sb3_ac_family.nets.backend import Networks, Plan
from sb3_ac_family.nets.critic_only import ActorFeatures
from sb3_ac_family.nets.frames import StackedFrames, is_frame_stack
from sb3_ac_family.nets.grids import CombinedWithGrids, SmallCNN, is_grid, small_images
from sb3_ac_family.nets.sets import CombinedWithSets
from sb3_ac_family.nets.units import Standardized, first_standardized
from sb3_ac_family.policies.agreement import INNER_METHODS, OUTER_METHODS
from sb3_ac_family.policies.saving import SavesSafely
from sb3_ac_family.spaces.actions import ActionCodec
from sb3_ac_family.spaces.flat import FlatDict, in_form_of, keys_under, sets_of, with_parts
from sb3_ac_family.spaces.masks import MaskLayout
from sb3_ac_family.spaces.observations import ObservationCodec, Observations, from_zero
from sb3_ac_family.spaces.structure import parts_of

STANDARDIZED = (FlattenExtractor, CombinedExtractor, CombinedWithGrids, CombinedWithSets)
PREDICTING = frozenset({*INNER_METHODS, *OUTER_METHODS})


class ReadsObservations(SavesSafely):
    """Takes an env's observations as they come. It goes after SB3's class among the parents, which then calls it."""

    critic_only: Sequence[Any] = ()

    def __init__(self, observation_space: spaces.Space, *args: Any, **kwargs: Any) -> None:
        hidden = keys_under(observation_space, self.critic_only, "critic_only")
        hidden |= observation_space.critic_only if isinstance(observation_space, FlatDict) else set()
        self.observation_codec = ObservationCodec(observation_space, hidden)
        super().__init__(self.observation_codec.space, *args, **kwargs)

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        kind, options, space = self.features_extractor_class, self.features_extractor_kwargs, self.observation_space
        if kind is NatureCNN and is_frame_stack(space):
            return StackedFrames(space, lambda image: _cnn(image, options), self.normalize_images)
        if kind is NatureCNN:
            return _cnn(space, options)
        if kind in (FlattenExtractor, CombinedExtractor) and sets_of(space):
            return CombinedWithSets(space, **options)  # type: ignore[arg-type]
        if kind in (FlattenExtractor, CombinedExtractor) and isinstance(space, spaces.Dict):
            has_grids = small_images(space, options.get("normalized_image", False))
            return (CombinedWithGrids if has_grids else CombinedExtractor)(space, **options)
        return super().make_features_extractor()

    def extract_features(self, obs: Any, features_extractor: Any = None) -> Any:
        if isinstance(obs, tuple):
            obs = {str(position): part for position, part in enumerate(obs)}
        obs = from_zero(obs, self.observation_space)
        if (standardized := first_standardized(features_extractor)) is None:
            return super().extract_features(obs, features_extractor)
        preprocessed = preprocess_obs(obs, self.observation_space, self.normalize_images)
        return features_extractor(standardized.with_all_digits(preprocessed, obs))

    def encode_any(self, observation: Any) -> Observations:
        return self.observation_codec.encode(in_form_of(self.observation_codec.env_space, on_host(observation)))

    def obs_to_tensor(self, observation: Any) -> tuple[Any, bool]:
        return super().obs_to_tensor(self.encode_any(observation))

    def is_vectorized_observation(self, observation: Any) -> bool:
        return super().is_vectorized_observation(self.encode_any(observation))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"observation_space": self.observation_codec.env_space}


class NetworkPolicy(BasePolicy, ReadsObservations):
    """Offers its torch modules as `Networks`. It goes before SB3's class among the parents."""

    action_codec: ActionCodec
    standardize: bool
    keeps_tensors = False
    """Whether it learns from an env's tensors, which the kernels cannot take."""
    _networks: Networks | None = None

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        extractor = super().make_features_extractor()
        if isinstance(extractor.features_dim, np.integer):  # torch's LSTM takes only Python's.
            extractor._features_dim = int(extractor.features_dim)
        # Any other extractor may rely on the observations' own units.
        if self.standardize and type(extractor) in STANDARDIZED:
            return Standardized(self.observation_space, extractor, float_images=not self.normalize_images)
        return extractor

    def make_actors_extractor(self, features_dim: int = 0) -> BaseFeaturesExtractor:
        """One that is built without the parts that are `critic_only`, and has at least so many features."""
        whole, hidden = self.observation_space, self.observation_codec.optional
        if self.share_features_extractor:
            raise ValueError("With critic_only, the actor and the critic can share no layer and no LSTM.")
        if not (seen := {key: part for key, part in parts_of(whole).items() if key not in hidden}):
            raise ValueError(f"critic_only={self.critic_only} leaves the actor no part of the observations.")
        self.observation_space = with_parts(whole, seen)  # That is where SB3 and a user's class look.
        extractor, self.observation_space = self.make_features_extractor(), whole
        return ActorFeatures(extractor, features_dim or extractor.features_dim)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {"action_space": self.action_codec.space, "critic_only": self.critic_only}
        return super()._get_constructor_parameters() | own

    @abstractmethod
    def _plans(self) -> dict[str, Plan]: ...

    @abstractmethod
    def _computes_as_planned(self) -> bool:
        """Whether no class or method that takes part in computing has been replaced by a user's."""

    def networks(self, checked: bool = True) -> Networks:
        """The networks as they are now. Ask again for each rollout or update, since they view the weights' memory.

        With `checked=False` they are those of the last call, which saves a few microseconds.
        """
        if not self._networks or (checked and not self._networks.is_current()):
            may_use_numpy = self._computes_as_planned() and not self.keeps_tensors
            self._networks = Networks(self, self.observation_space, self._plans(), may_use_numpy)
        elif not self._networks.in_numpy and self.training:
            self.train(False)
        return self._networks

    def forget_networks(self) -> None:
        """Have the next `networks` look at everything afresh, also at what `is_current` does not watch."""
        self._networks = None

    def encode(self, observations: Any) -> Observations:
        return self.observation_codec.encode(observations)

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        if action_masks is not None:
            MaskLayout(self.action_codec.space)  # It refuses a Box.
        if found := self._for_kernels(observation):
            outputs = self.networks(checked=False).actor(found[0])
            actions = self._actions_from(outputs, None if deterministic else TorchNoise)
            return actions if found[1] else actions.squeeze(axis=0), state
        with self._lock:
            if parts_of(self.action_codec.space):
                return self._predict_parts(observation, deterministic), state
            actions, state = super().predict(observation, state, episode_start, deterministic)
        space = self.action_space
        if isinstance(space, spaces.Box):  # SB3 computes in float32, and its rescaling can round past a bound.
            actions = np.asarray(np.clip(actions, space.low, space.high))
        return actions.astype(space.dtype), state

    def _predict_parts(self, observation: Any, deterministic: bool) -> Any:
        """SB3's `predict` would reshape the choices to a shape that a Dict or Tuple space has not."""
        self.set_training_mode(False)
        tensors, is_batch = self.obs_to_tensor(observation)
        with th.no_grad():
            actions = self.action_codec.decode(on_host(self._predict(tensors, deterministic)))
        return actions if is_batch else actions[0]

    def _for_kernels(self, observation: Any) -> tuple[Observations, bool] | None:
        """A batch for the compiled actor, and whether it came as one. None leaves the observation to SB3's path."""
        if _has_users_class(type(self)) or not PREDICTING.isdisjoint(vars(self)) or not self.networks().in_numpy:
            return None
        if self.training:  # SB3's `predict` leaves it so.
            self.train(False)
        return self.observation_codec.as_batch(observation if type(observation) is np.ndarray else on_host(observation))

    @abstractmethod
    def _actions_from(self, outputs: np.ndarray, rng: Any) -> np.ndarray:
        """The env's actions for the actor's outputs. With no generator they are the greedy ones."""

    @property
    def _lock(self) -> Any:
        """SB3's distribution holds the parameters of its last call, so threads must take turns with it."""
        return vars(self).setdefault("_predicting", threading.RLock())

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: value for name, value in super().__getstate__().items() if name != "_predicting"}
        return kept | {"_networks": None}


def _cnn(space: Any, options: dict[str, Any]) -> BaseFeaturesExtractor:
    return (SmallCNN if is_grid(space) else NatureCNN)(space, **options)


class TorchNoise:
    """What a distribution asks of a NumPy generator, from torch's. That is the one that SB3's `predict` follows."""

    @staticmethod
    def gumbel(size: tuple[int, ...]) -> np.ndarray:
        return -np.log(th.empty(size, dtype=th.float32).exponential_().numpy() + 1e-30)

    @classmethod
    def logistic(cls, size: tuple[int, ...]) -> np.ndarray:
        return cls.gumbel(size) - cls.gumbel(size)

    @staticmethod
    def standard_normal(size: tuple[int, ...], dtype: Any) -> np.ndarray:
        return th.randn(size, dtype=th.float32).numpy()


def is_users(policy_class: Any) -> bool:
    known = ("sb3_ac_family.", "stable_baselines3.", "sb3_contrib.common.recurrent.", "torch.")
    return not getattr(policy_class, "__module__", "").startswith(known)


@cache
def _has_users_class(policy_class: type) -> bool:
    return any(is_users(kind) for kind in policy_class.__mro__ if kind not in (ABC, object))


def add_layer_norm(layers: nn.Sequential, before: int | None = None) -> None:
    """Put LayerNorm, without a gain or a bias, after each linear layer that comes before the index `before`."""
    for index, module in reversed(list(enumerate(layers))[:before]):
        if isinstance(module, nn.Linear):
            layers.insert(index + 1, nn.LayerNorm(module.out_features, elementwise_affine=False))
