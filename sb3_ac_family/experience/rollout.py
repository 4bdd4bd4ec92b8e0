"""A trajectory for a policy gradient: what the networks are given, and the values and advantages that follow."""

from typing import Any

import numpy as np

from sb3_ac_family.experience.trajectory import Trajectory
from sb3_ac_family.maths.arrays import (
    Array,
    PolicyInputs,
    blank,
    concatenate,
    copied,
    equal,
    like,
    map_arrays,
    merge_envs,
    namespace,
    on_device,
    precise,
    take,
)
from sb3_ac_family.maths.sequences import in_sequences
from sb3_ac_family.spaces.observations import Observations, zeros

ESTIMATES = ("values", "advantages", "returns")
SDE_NOISE = ("exploration_mat", "exploration_matrices")


def _estimate(name: str) -> Any:
    def write(rollout: "Rollout", values: Array) -> None:
        rollout._estimates()[name] = like(values, rollout.rewards)

    return property(lambda rollout: rollout._estimates()[name], write)


def _setting(name: str) -> Any:
    """SB3's buffer has its own copy of the setting, which scripts change. Here that is the model's."""
    return property(lambda rollout: getattr(rollout._model, name), lambda rollout, x: setattr(rollout._model, name, x))


class Rollout(Trajectory):
    """Computes its `values`, `advantages` and `returns` in one batch, when they are read.

    Its notes are the actor's "outputs", the options that masks have "forbidden", and the "memory" after each step.

    Args:
        model: The algorithm whose `policy` acts, and whose `estimate_advantages` gives the advantages.
    """

    values, advantages, returns = map(_estimate, ESTIMATES)
    gamma, gae_lambda = map(_setting, ("gamma", "gae_lambda"))
    first_memory: Array | None = None
    """The hidden state before the first step, if the policy has one."""

    def __init__(self, model: Any) -> None:
        policy, n_envs = model.policy, model.n_envs
        choices = zeros(policy.action_codec.choice_space, n_envs).reshape(n_envs, -1)
        first = (zeros(policy.observation_space, n_envs), choices, np.zeros((n_envs, policy.memory_size), np.float32))
        observations, choices, memory = on_device(first, policy.device) if policy.keeps_tensors else first
        super().__init__(observations, choices)
        self.policy, self._model = policy, model
        self.first_starts, self.first_memory = np.ones(n_envs, bool), memory if policy.memory_size else None
        self.noise: Array = ()
        """The random numbers for the actions, which are drawn for all steps at once."""
        self.reset()

    def reset(self) -> None:
        self.first_memory, self.noise = self.memory_before(self.pos), ()
        super().reset()
        self._kept: dict[str, Array] = {}
        self._as_computed: dict[str, Any] = {}

    def forget(self) -> None:
        super().forget()
        if self.first_memory is not None:
            self.first_memory = blank(self.first_memory.shape, self.first_memory)

    def trim(self) -> None:
        super().trim()
        if "forbidden" in self.notes and self.policy.seen_masks and len(self.policy.seen_masks.table):
            self.policy.note_masks(*self.rows((self.observations, ~self.notes["forbidden"])))

    def state(self) -> dict[str, Any]:
        if self.closed:
            return {"first_memory": self.memory_before(self.pos)}
        names = ("first_memory", "first_starts", "noise", *(("_kept", "_as_computed") if self.edited else ()))
        sde = {name: getattr(self.policy.action_dist, name).detach() for name in SDE_NOISE if self.policy.use_sde}
        return super().state() | {name: getattr(self, name) for name in names} | {"sde": sde}

    def restore(self, state: dict[str, Any]) -> None:
        vars(self.policy.action_dist).update(state.pop("sde", {}))
        super().restore(
            state | self.own({name: state[name] for name in ("first_memory", "noise", "_kept") if name in state})
        )

    # What the networks are given

    def memory_before(self, step: int) -> Array | None:
        """An episode begins with none."""
        if self.first_memory is None or step == 0:
            return self.first_memory
        return self.notes["memory"][step - 1] * ~self.dones[step - 1, :, None]

    def _remembering(self, n_steps: int) -> Any:
        """The first observations, with the hidden states in which they were met."""
        observations = take(self.all_observations, slice(n_steps))
        if self.first_memory is None:
            return observations
        later = [self.notes["memory"][: n_steps - 1] * ~self.dones[: n_steps - 1, :, None]] if n_steps > 1 else []
        return PolicyInputs(observations=observations, memory=concatenate([self.first_memory[None], *later]))

    def input_at(self, step: int) -> Any:
        observations, memory = super().input_at(step), self.memory_before(step)
        return observations if memory is None else PolicyInputs(observations=observations, memory=memory)

    @property
    def inputs(self) -> Any:
        inputs = self._remembering(len(self.dones))
        if "forbidden" not in self.notes:
            return inputs
        parts = inputs if type(inputs) is PolicyInputs else {"observations": inputs}
        return PolicyInputs(parts, forbidden=self.notes["forbidden"])

    def cut(self, envs: Array, last: Observations, step: int | None = None) -> None:
        if self.first_memory is not None and last is not None:
            last = PolicyInputs(observations=last, memory=copied(self.notes["memory"][self.pos]))
        super().cut(envs, last, step)

    def rows(self, steps: Any, in_place: bool = False) -> Any:
        """From the shape (steps, envs, ...) to a row for each transition. With memory they go env by env.

        Otherwise the last rows take the places of idle ones. `in_place` does that in `steps`, which spares a copy.
        """
        steps = (steps, self.notes.get("idle", ()))
        if self.first_memory is not None:
            steps = map_arrays(lambda array: array.swapaxes(0, 1), steps)
        rows, idle = merge_envs(steps)
        count = len(idle) - int(idle.sum()) if len(idle) else 0
        if count == len(idle) or self.first_memory is not None:
            return rows if count == len(idle) else take(rows, ~idle)
        where = namespace(idle).where
        holes, fillers, rows = (
            where(idle[:count])[0],
            count + where(~idle[count:])[0],
            rows if in_place else copied(rows),
        )
        map_arrays(lambda array: array.__setitem__(holes, array[fillers]), rows)
        return take(rows, slice(count))

    def input_rows(self, longest_sequence: int | None) -> Any:
        inputs = self.rows(self.inputs, in_place=True)
        if self.first_memory is None:
            return inputs
        starts = concatenate([namespace(self.dones).ones_like(self.dones[:1]), self.dones[:-1]])
        return in_sequences(inputs, self.rows(starts), longest_sequence)

    # Estimates

    def evaluate(self, inputs: Any) -> Array:
        """V of a batch, flat."""
        return precise(like(self.policy.networks().critic(inputs), self.rewards)).ravel()

    def values_beyond(self) -> Array:
        """V(last state) at each step where an episode was cut short, and 0 elsewhere."""
        values, truncated = blank(self.rewards.shape, self.rewards), self.truncated
        truncated[self.pos :] = False
        if self.cut_off and truncated.any():
            values[truncated] = self.evaluate(self.cut_observations())
        return values

    @property
    def edited(self) -> set[str]:
        """The names of the estimates that someone has changed."""
        return {name for name, array in self._kept.items() if not equal(array, self._as_computed[name])}

    def _estimates(self) -> dict[str, Array]:
        """They are computed again when steps, rewards, γ or λ have changed, unless someone has put in their own."""
        basis = self._as_computed
        if basis.get("pos") != self.pos or not (
            (equal(basis["rewards"], self.rewards) and basis["rates"] == (self.gamma, self.gae_lambda)) or self.edited
        ):
            self._compute(self._all_values())
        return self._kept

    def _all_values(self) -> Array:
        values = blank((self.buffer_size + 1, self.n_envs), self.rewards)
        values[: self.pos + 1] = self.evaluate(merge_envs(self._remembering(self.pos + 1))).reshape(-1, self.n_envs)
        return values

    def present_values(self) -> tuple[Array, Array]:
        """V(s) and V(s′) by the critic as it is now. The estimates follow it too, unless someone has changed them."""
        values = self._all_values()
        if not self.edited:
            self._kept, self._as_computed = {}, {}
        return values[:-1], namespace(values).where(self.dones, self.values_beyond(), values[1:])

    def _compute(self, values: Array) -> None:
        xp = namespace(values)
        next_values = xp.where(self.dones, self.values_beyond(), values[1:])
        advantages = like(xp.asarray(self._model.estimate_advantages(self, values[:-1], next_values)), values)
        if advantages.shape != self.rewards.shape:
            raise ValueError(f"estimate_advantages must give the shape {self.rewards.shape}, got {advantages.shape}")
        self._kept = dict(zip(ESTIMATES, (values[:-1], advantages, advantages + values[:-1]), strict=True))
        self._as_computed = copied(self._kept | {"rewards": self.rewards})
        self._as_computed |= {"pos": self.pos, "rates": (self.gamma, self.gae_lambda)}
