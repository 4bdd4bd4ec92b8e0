"""sb3-contrib's recurrent policies, with networks that run through time."""

import math
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch as th
from sb3_contrib.common.recurrent import policies as contrib
from torch import nn

from sb3_ac_family.maths.arrays import PolicyInputs, n_rows, to_numpy
from sb3_ac_family.nets.backend import Plan
from sb3_ac_family.nets.lstm import Memory
from sb3_ac_family.policies.actor_critic import MlpPolicy, extended
from sb3_ac_family.policies.agreement import INNER_METHODS, OUTER_METHODS
from sb3_ac_family.policies.base import ReadsObservations

LONGEST_SCALE = 32


class MlpLstmPolicy(MlpPolicy, contrib.RecurrentActorCriticPolicy):
    """sb3-contrib's `MlpLstmPolicy`, with all of its arguments, and those of this package's `MlpPolicy`.

    Each network has an LSTM between its features and its hidden layers. The policy's memory is their states in a row.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.use_sde or any(map(self.lstm_kwargs.get, ("bidirectional", "proj_size", "batch_first"))):
            raise ValueError("A policy with memory takes no use_sde, and no bidirectional, proj_size or batch_first")
        self._kept_states: dict[int, Any] = {}
        lstm = self.lstm_actor
        self._lstms: dict[str, Any] = {"actor": "lstm_actor"} | ({"critic": "lstm_critic"} if self.lstm_critic else {})
        if "action_critic" in self.branches():
            self.lstm_action_critic = nn.LSTM(lstm.input_size, lstm.hidden_size, lstm.num_layers, **self.lstm_kwargs)
            self._lstms["action_critic"] = "lstm_action_critic"
            self.optimizer.param_groups[0]["params"] += self.lstm_action_critic.parameters()
        for name in self._lstms.values() if self.ortho_init and lstm.bias else ():
            _lengthen_memory(getattr(self, name))
        self._state_size = 2 * lstm.num_layers * lstm.hidden_size
        self.memory_size = len(self._lstms) * self._state_size

    @property
    def latent_dim(self) -> int:
        return self.lstm_output_dim

    def first_layer(self, name: str) -> nn.Module | None:
        return getattr(self, self._lstms[name]) if name in self._lstms else self.critic

    def _plan(self, name: str, function: Callable, top: Callable, parts: list[Any]) -> Plan:
        plan, extractor = super()._plan(name, function, top, parts), self.branches()[name][0]
        features = partial(ReadsObservations.extract_features, self, features_extractor=extractor)
        if name not in self._lstms and not self.shared_lstm:
            plain: Any = self.critic
            return replace(plan, function=lambda obs: top(plain(features(obs))), heads=[[plain, *parts]])
        owner = name if name in self._lstms else "actor"
        first = list(self._lstms).index(owner) * self._state_size
        # As in sb3-contrib, a critic does not train the LSTM that it shares.
        reader = top if owner == name else lambda latent: top(latent.detach())
        memory = Memory(features, getattr(self, self._lstms[owner]), slice(first, first + self._state_size), reader)
        example = PolicyInputs(observations=plan.example, memory=np.zeros((1, self.memory_size), np.float32))
        return replace(plan, example=example, memory=memory)

    def _computes_as_planned(self) -> bool:
        if replaced := list(filter(self.overrides, INNER_METHODS + OUTER_METHODS)):
            raise ValueError(
                f"{type(self).__name__}.{replaced[0]} is overridden, which training through time would not follow. "
                "Make the change in a features extractor or in _build_mlp_extractor."
            )
        return super()._computes_as_planned() and not self.shared_lstm

    def advance(self, observations: Any, memory: Any) -> tuple[Any, Any]:
        """The actor's outputs for one step, and the memory after it."""
        networks = self.networks(checked=False)
        recurrences = [getattr(networks, name).recurrence for name in self._lstms]
        if networks.in_numpy:
            states = [recurrence.advance(observations, memory) for recurrence in recurrences]
            return recurrences[0].outputs(states[0]), np.concatenate(states, axis=1)
        with th.no_grad():
            states = [recurrence.advance(*networks.actor.own((observations, memory))) for recurrence in recurrences]
            return recurrences[0].outputs(states[0]), th.cat(states, dim=1)

    def _outputs_for(self, tensors: Any, state: Any, episode_start: Any) -> tuple[np.ndarray, Any]:
        count, (n_layers, _, width) = n_rows(tensors), self.lstm_hidden_state_shape
        memory = np.zeros((count, n_layers, 2, width), np.float32)
        if state is not None:
            if np.shape(state) != (2, n_layers, count, width):
                raise ValueError(f"state must be None or two arrays of shape {(n_layers, count, width)}, as returned")
            memory[:] = np.transpose(state, (2, 1, 0, 3))
        if episode_start is not None:
            memory[np.broadcast_to(episode_start, count).astype(bool)] = 0
        actor: Any = self.networks(checked=False).actor
        with th.no_grad():
            after = actor.recurrence.advance(*actor.own((tensors, memory.reshape(count, -1))))
            outputs = to_numpy(actor.recurrence.outputs(after))
        return outputs, tuple(to_numpy(after).reshape(memory.shape).transpose(2, 1, 0, 3))

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, Any]:
        """As sb3-contrib's, and with `action_masks`."""
        # sb3-contrib's maskable evaluate_policy never hands the state back, so it is kept for such a caller.
        is_forgetful = state is None and episode_start is not None and action_masks is not None
        kept = self._kept_states.pop(thread := threading.get_ident(), None)
        if is_forgetful and kept is not None and kept[0].shape[1] == np.size(episode_start):
            state = kept
        actions, state = super().predict(observation, state, episode_start, deterministic, action_masks)
        if is_forgetful:
            self._kept_states[thread] = state
        return actions, state

    def _run_every_network(self, observations: Any) -> None:
        for extractor in {branch[0] for branch in self.branches().values()}:
            ReadsObservations.extract_features(self, observations, extractor)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("shared_lstm", "enable_critic_lstm", "lstm_kwargs")}
        own |= {"lstm_hidden_size": self.lstm_output_dim, "n_lstm_layers": self.lstm_actor.num_layers}
        return super()._get_constructor_parameters() | own


def _lengthen_memory(lstm: nn.LSTM) -> None:
    """Start the units with forget gates whose time scales range from 2 to about `LONGEST_SCALE` steps.

    With torch's first weights a unit forgets half at each step, so nothing shows that an earlier input mattered.
    """
    width = lstm.hidden_size
    for reading, _, bias, second_bias in ([weights.detach() for weights in layer] for layer in lstm.all_weights):
        nn.init.normal_(reading, std=reading.shape[1] ** -0.5)
        second_bias.zero_()
        bias.zero_()[width : 2 * width] = th.linspace(0, math.log(LONGEST_SCALE), width)


class CnnLstmPolicy(MlpLstmPolicy, contrib.RecurrentActorCriticCnnPolicy):
    """The same for images."""


class MultiInputLstmPolicy(MlpLstmPolicy, contrib.RecurrentMultiInputActorCriticPolicy):
    """The same for Dict and Tuple observations."""


WITH_MEMORY: dict[str, Any] = {kind.__name__: kind for kind in (MlpLstmPolicy, CnnLstmPolicy, MultiInputLstmPolicy)}


def has_memory(policy_class: Any) -> bool:
    return isinstance(policy_class, type) and issubclass(policy_class, contrib.RecurrentActorCriticPolicy)


def adapted(policy_class: type, extension: type[MlpPolicy]) -> type[MlpPolicy]:
    """Any actor-critic policy written for SB3 or sb3-contrib, with the methods of `extension`."""
    return extended(extended(policy_class, MlpLstmPolicy) if has_memory(policy_class) else policy_class, extension)
