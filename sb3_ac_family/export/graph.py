"""A policy's `predict(deterministic=True)` in torch operations alone."""

import copy
from typing import Any

import numpy as np
import scipy
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_ac_family.export.sampling import Named, of_normals, of_options
from sb3_ac_family.inputs.wrappers import RawInputs
from sb3_ac_family.maths.arrays import leaves, map_arrays
from sb3_ac_family.maths.pathwise import LOG_STD_RANGE
from sb3_ac_family.policies.acting import ActingPolicy
from sb3_ac_family.policies.tabular import TabularPolicy, normalised
from sb3_ac_family.spaces.masks import MaskLayout, mask_part, option_counts
from sb3_ac_family.spaces.observations import zeros
from sb3_ac_family.spaces.parts import Actions
from sb3_ac_family.spaces.structure import parts_of

EXAMPLE_ROWS = 3


class PolicyGraph(nn.Module):
    """It takes a batch of raw observations, and by name `action_masks`, `state_h` and `state_c` if they count.

    It gives the actions, and after them any next state and, if that is wanted, a dict of the distribution.
    """

    def __init__(self, model: Any, raw: RawInputs, with_distribution: bool) -> None:
        super().__init__()
        policy, self.space, self.raw = model.policy, model.observation_space, raw
        self.choose = (Table if isinstance(policy, TabularPolicy) else Networks)(policy, with_distribution)
        self.layout = MaskLayout(model.action_space) if option_counts(model.action_space) else None
        self.mask_part = mask_part(self.space) if self.layout and model.use_action_mask else None
        self.takes_masks = bool(getattr(policy, "seen_masks", None)) and not self.mask_part
        self.with_distribution = with_distribution

    def example(self) -> tuple[Any, dict[str, th.Tensor]]:
        def batch(key: Any, part: Any) -> th.Tensor:
            array = zeros(part, EXAMPLE_ROWS).astype(self.raw.dtypes.get(key, part.dtype))
            return th.as_tensor(np.moveaxis(array, 1, 3) if key in self.raw.transposed else array).contiguous()

        parts = parts_of(self.space) or {None: self.space}
        observations: Any = {key: batch(key, part) for key, part in parts.items()}
        if isinstance(self.space, spaces.Dict):
            observations = {key: part for key, part in observations.items() if key not in self.choose.unread}
        else:
            observations = tuple(observations.values()) if isinstance(self.space, spaces.Tuple) else observations[None]
        named = {}
        if self.layout and self.takes_masks:
            named["action_masks"] = th.ones((EXAMPLE_ROWS, self.layout.width), dtype=th.bool)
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
        if self.layout and self.mask_part:
            action_masks = self.layout.in_observations(observation, self.mask_part)
        if isinstance(observation, dict):
            observation = {key: self._as_seen(key, observation[key]) for key in self.space if key in observation}
        elif not isinstance(observation, tuple):
            observation = self._as_seen(None, observation)
        actions, state, named = self.choose(observation, action_masks, () if state_h is None else (state_h, state_c))
        actions = actions.parts if isinstance(actions, Actions) else actions
        further = (*state, named) if self.with_distribution else state
        return (actions, *further) if further else actions


class Networks(nn.Module):
    def __init__(self, policy: Any, with_distribution: bool) -> None:
        super().__init__()
        self.policy = policy = copy.deepcopy(policy).cpu().eval()
        policy.keeps_tensors = True
        self.actor, self.with_distribution = policy.networks().actor, with_distribution
        self.state_shape = policy.lstm_hidden_state_shape[::2] if self.actor.recurrence else None
        self.unread = policy.observation_codec.optional

    def forward(self, observations: Any, masks: th.Tensor | None, state: tuple) -> tuple[Any, tuple, Named]:
        policy, observations = self.policy, self.policy.observation_codec.encode_tensors(observations)
        if not isinstance(policy, ActingPolicy):
            return policy.action_codec.decode(policy.actor(observations)), (), self._before_tanh(observations)
        if state:
            after = self.actor.recurrence.advance(observations, th.stack(state, 2).transpose(0, 1).flatten(1))
            outputs = self.actor.recurrence.outputs(after)
            state = after.unflatten(1, (self.state_shape[0], 2, -1)).transpose(0, 1).unbind(2)  # type: ignore[index]
        else:
            outputs = self.actor.function(observations)
        if masks is not None:
            outputs = policy.distribution.restricted(outputs, ~masks)
        return policy.decode(policy.distribution.sample(outputs, 0.0)), state, self._described(outputs)

    def _before_tanh(self, observations: Any) -> Named:
        """A deterministic actor's σ is 0."""
        if not self.with_distribution:
            return {}
        mean = self.policy.actor.unsquashed(observations)
        std = th.zeros_like(mean)
        if self.policy.stochastic:
            mean, log_std = mean.chunk(2, dim=1)
            std = log_std.clip(*LOG_STD_RANGE).exp()
        return of_normals(self.policy.action_codec, mean, std, is_squashed=True)

    def _described(self, outputs: th.Tensor) -> Named:
        codec, distribution, named = self.policy.action_codec, self.policy.distribution, Named()
        if self.with_distribution and option_counts(codec.space):
            named |= of_options(codec, distribution.probabilities(outputs))
        if self.with_distribution and distribution.real:
            mean, log_std = distribution.real.split(outputs)
            named |= of_normals(codec, mean, log_std.exp(), self.policy.squash_output)
        return named


class Table(nn.Module):
    """Each action's rank in each state, so that the best allowed one is found as `predict` finds it, ties included."""

    ranks: th.Tensor
    given: th.Tensor | None
    state_shape, unread = None, ()

    def __init__(self, policy: TabularPolicy, with_distribution: bool) -> None:
        super().__init__()
        self.index, self.codec, self.epsilon = policy.index, policy.action_codec, policy.epsilon.item()
        scores = policy.tables["q"]["value"].reshape(-1, policy.n_actions) if policy.given is None else policy.given
        ranks = scipy.stats.rankdata(scores, "dense", axis=1) - 1
        if policy.skip_untried:
            ranks += policy.n_actions * (policy.tables["q"]["count"].reshape(scores.shape) > 0)
        self.register_buffer("ranks", th.as_tensor(ranks, dtype=th.float32))
        has_given = with_distribution and policy.given is not None
        self.register_buffer("given", th.as_tensor(policy.given, dtype=th.float32) if has_given else None)

    def forward(self, observations: Any, masks: th.Tensor | None, state: tuple) -> tuple[Any, tuple, Named]:
        def columns(batch: Any) -> th.Tensor:
            return th.cat([part.reshape(part.shape[0], -1).long() for part in leaves(batch)], dim=1)

        lowest = columns(map_arrays(th.as_tensor, self.index.batch(np.zeros(1, int))))
        strides = th.as_tensor(np.cumprod([1, *self.index.shape[:0:-1]])[::-1].copy())
        ranks = self.ranks[cells := ((columns(observations) - lowest) * strides).sum(1)]
        allowed = th.ones_like(ranks) if masks is None else self.codec.choice_masks(masks).float()
        ranks = (ranks + 1) * allowed
        if self.given is None:
            best = (ranks == ranks.amax(1, keepdim=True)).float()
            probabilities = (1 - self.epsilon) * normalised(best) + self.epsilon * normalised(allowed)
        else:
            probabilities = normalised(self.given[cells] * allowed)
        return self.codec.decode(ranks.argmax(1)), (), {"probabilities": probabilities}
