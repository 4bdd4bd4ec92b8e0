"""A policy's `predict(deterministic=True)` in torch operations alone."""

import copy
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_ac_family.inputs.wrappers import RawInputs
from sb3_ac_family.maths.arrays import leaves, map_arrays
from sb3_ac_family.policies.acting import ActingPolicy
from sb3_ac_family.policies.tabular import TabularPolicy
from sb3_ac_family.spaces.masks import MaskLayout
from sb3_ac_family.spaces.observations import parts_of, zeros

EXAMPLE_ROWS = 3


class Greedy(nn.Module):
    """It takes a batch of raw observations, and by name `action_masks`, `state_h` and `state_c` if they count."""

    def __init__(self, policy: Any, space: spaces.Space, raw: RawInputs) -> None:
        super().__init__()
        self.space, self.raw, self.codec = space, raw, policy.action_codec
        self.choose = Table(policy) if isinstance(policy, TabularPolicy) else Networks(policy)

    def example(self) -> tuple[Any, dict[str, th.Tensor]]:
        def batch(key: Any, part: Any) -> th.Tensor:
            array = zeros(part, EXAMPLE_ROWS).astype(self.raw.dtypes.get(key, part.dtype))
            return th.as_tensor(np.moveaxis(array, 1, 3) if key in self.raw.transposed else array).contiguous()

        observations: Any = {
            key: batch(key, part) for key, part in (parts_of(self.space) or {None: self.space}).items()
        }
        if not isinstance(self.space, spaces.Dict):
            observations = tuple(observations.values()) if isinstance(self.space, spaces.Tuple) else observations[None]
        named = {}
        if self.choose.has_masks:
            named["action_masks"] = th.ones((EXAMPLE_ROWS, MaskLayout(self.codec.space).width), dtype=th.bool)
        if shape := self.choose.state_shape:
            named |= {name: th.zeros((shape[0], EXAMPLE_ROWS, shape[1])) for name in ("state_h", "state_c")}
        return observations, named

    def _as_seen(self, key: Any, part: th.Tensor) -> th.Tensor:
        if key in self.raw.transposed:
            part = part.permute(0, 3, 1, 2)
        if key in self.raw.normalized:
            mean, std, bound = self.raw.normalized[key]
            part = ((part.double() - th.as_tensor(mean)) / th.as_tensor(std)).float().clamp(-bound, bound)
        return part

    def forward(
        self, observation: Any, action_masks: th.Tensor | None = None, state_h: Any = None, state_c: Any = None
    ) -> Any:
        if isinstance(observation, dict):
            observation = {key: self._as_seen(key, observation[key]) for key in parts_of(self.space)}
        elif not isinstance(observation, tuple):
            observation = self._as_seen(None, observation)
        actions, state = self.choose(observation, action_masks, None if state_h is None else (state_h, state_c))
        return actions if state is None else (actions, *state)


class Networks(nn.Module):
    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.policy = policy = copy.deepcopy(policy).cpu().eval()
        policy.keeps_tensors = True
        self.actor = policy.networks().actor
        self.has_masks = bool(getattr(policy, "seen_masks", None))
        self.state_shape = policy.lstm_hidden_state_shape[::2] if self.actor.recurrence else None

    def forward(self, observations: Any, masks: th.Tensor | None, state: Any) -> tuple[th.Tensor, Any]:
        policy, observations = self.policy, self.policy.observation_codec.encode_tensors(observations)
        if not isinstance(policy, ActingPolicy):
            return policy.action_codec.decode(policy.actor(observations)), None
        if state is None:
            outputs = self.actor.function(observations)
        else:
            after = self.actor.recurrence.advance(observations, th.stack(state, 2).transpose(0, 1).flatten(1))
            outputs = self.actor.recurrence.outputs(after)
            state = after.unflatten(1, (self.state_shape[0], 2, -1)).transpose(0, 1).unbind(2)  # type: ignore[index]
        if masks is not None:
            outputs = policy.distribution.restricted(outputs, ~masks)
        return policy.decode(policy.distribution.sample(outputs, 0.0)), state


class Table(nn.Module):
    """Each action's rank in each state, so that the best allowed one is found as `predict` finds it, ties included."""

    ranks: th.Tensor
    state_shape = None

    def __init__(self, policy: TabularPolicy) -> None:
        super().__init__()
        self.index, self.codec, self.has_masks = policy.index, policy.action_codec, bool(policy.seen_masks)
        scores = policy.tables["q"]["value"].reshape(-1, policy.n_actions) if policy.given is None else policy.given
        keys = [np.broadcast_to(-np.arange(policy.n_actions), scores.shape), scores]
        if policy.skip_untried:
            keys.append(policy.tables["q"]["count"].reshape(scores.shape) > 0)
        self.register_buffer("ranks", th.as_tensor(np.lexsort(keys).argsort(), dtype=th.float32))

    def forward(self, observations: Any, masks: th.Tensor | None, state: None) -> tuple[th.Tensor, None]:
        def columns(batch: Any) -> th.Tensor:
            return th.cat([part.reshape(part.shape[0], -1).long() for part in leaves(batch)], dim=1)

        lowest = columns(map_arrays(th.as_tensor, self.index.batch(np.zeros(1, int))))
        strides = th.as_tensor(np.cumprod([1, *self.index.shape[:0:-1]])[::-1].copy())
        ranks = self.ranks[((columns(observations) - lowest) * strides).sum(1)]
        return self.codec.decode((ranks if masks is None else th.where(masks, ranks, -1.0)).argmax(1)), None
