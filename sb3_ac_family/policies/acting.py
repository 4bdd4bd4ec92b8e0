"""From an actor's outputs to the env's actions, with masks and with memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch as th

from sb3_ac_family.maths.arrays import Array, namespace, on_host, to_numpy
from sb3_ac_family.maths.distributions import Distribution, Gaussian
from sb3_ac_family.policies.base import NetworkPolicy, TorchNoise
from sb3_ac_family.policies.distributions import log_bin_mass
from sb3_ac_family.policies.masks import RemembersMasks
from sb3_ac_family.spaces.observations import Observations, refuse_info


class ActingPolicy(RemembersMasks, NetworkPolicy):
    """A policy whose network `actor` outputs the parameters of a distribution of choices."""

    memory_size = 0
    """The numbers in each env's hidden state."""

    @property
    def distribution(self) -> Distribution:
        """The family of distributions whose parameters the network `actor` outputs."""
        return self.action_codec.distribution

    # Choices, and what SB3 calls actions

    def decode(self, choices: Array) -> Array:
        """What the env executes."""
        return self.action_codec.decode(namespace(choices).tanh(choices) if self._squash_output else choices)

    def unclipped(self, choices: np.ndarray) -> np.ndarray:
        """The actions that `forward` gives and `evaluate_actions` takes, flat."""
        return np.tanh(choices) if self.squash_output else self.action_codec.unclipped(choices)

    def log_probs(self, outputs: np.ndarray, choices: np.ndarray) -> np.ndarray:
        """What `evaluate_actions` gives for those, from the actor's outputs."""
        codec, actions = self.action_codec, self.unclipped(choices)
        if codec.has_bins:
            mean, log_std = th.as_tensor(outputs).chunk(2, dim=1)
            return log_bin_mass(codec, mean, log_std.exp(), th.as_tensor(actions)).numpy()
        log_probs = self.distribution.log_prob(outputs, choices)
        if self.squash_output:
            return log_probs - np.log(1 - actions**2 + 1e-6).sum(1)
        return log_probs - np.log(codec.radius).sum() if codec.is_box else log_probs

    # Acting outside `learn`

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, Any]:
        """As SB3's, among the actions that `action_masks` allows."""
        if action_masks is None and not (self.seen_masks or self.memory_size):
            return super().predict(observation, state, episode_start, deterministic)
        outputs, state, is_batch = self._allowed_outputs(observation, state, episode_start, action_masks)
        actions = self._actions_from(outputs, None if deterministic else TorchNoise)
        return actions if is_batch else actions.squeeze(axis=0), state

    def _actions_from(self, outputs: np.ndarray, rng: Any) -> np.ndarray:
        distribution = self.action_codec.distribution
        return self.decode(
            distribution.sample(outputs, 0.0 if rng is None else distribution.noise(rng, (len(outputs),)))
        )

    def action_probabilities(
        self, observation: Any, action_masks: Any = None, state: Any = None, episode_start: np.ndarray | None = None
    ) -> np.ndarray:
        """The chance of each option, laid out like a mask, for one observation or a batch."""
        if isinstance(self.distribution, Gaussian):
            raise ValueError(f"action_probabilities needs discrete actions, not {self.action_space}")
        outputs, _, is_batch = self._allowed_outputs(observation, state, episode_start, action_masks)
        rows = self.distribution.probabilities(outputs.astype(np.float64))
        return rows if is_batch else rows[0]

    def _allowed_outputs(self, observation: Any, state: Any, episode_start: Any, masks: Any) -> tuple[Array, Any, bool]:
        refuse_info(observation, self.observation_codec.env_space)
        if not (found := self._for_kernels(observation)):
            self.networks()
        tensors, is_batch = found or self.obs_to_tensor(observation)
        with self._lock:
            outputs, state = self._outputs_for(tensors, state, episode_start)
        masks = self.masks_for(observation, masks, len(outputs), lambda row: f"for observation {row} of those given")
        return outputs if masks is None else self.distribution.restricted(outputs, ~masks), state, is_batch

    def _outputs_for(self, tensors: Any, state: Any, episode_start: Any) -> tuple[np.ndarray, Any]:
        actor = self.networks(checked=False).actor
        return to_numpy(actor(actor.own(tensors))), state

    # Remembering masks

    def _cells(self, encoded: Observations) -> np.ndarray:
        assert self.seen_masks
        return self.seen_masks.index.cells(on_host(encoded))

    def _recallable(self, observation: Any) -> Any:
        return self.encode_any(observation)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        entries = super().state_dict(*args, **kwargs)
        entries.update(self._masks_entry(kwargs.get("prefix", "")))
        return entries

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        entries = dict(state_dict)
        table = entries.pop("seen_masks", None)
        result = super().load_state_dict(entries, *args, **kwargs)
        if table is not None:
            self._take_masks_entry(table)
        elif "action_net.weight" in entries:
            self.seen_masks = None
        return result
