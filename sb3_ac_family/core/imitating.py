"""`imitate`: behaviour cloning, and DAgger (Ross et al., 2011) where the teacher can be asked."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from sb3_ac_family import checks
from sb3_ac_family.adapters.players import Player
from sb3_ac_family.core.algorithm import FamilyAlgorithm
from sb3_ac_family.declarations import PlainData, state
from sb3_ac_family.imitation.fitting import fit
from sb3_ac_family.imitation.likelihood import Likelihood
from sb3_ac_family.imitation.playing import chooser_of, play
from sb3_ac_family.imitation.steps import Steps, from_log
from sb3_ac_family.inputs.wrappers import refuse_gymnasiums_normalizer
from sb3_ac_family.nets.threads import one_blas_thread

SHARES = (1 / 2, 1 / 4, 1 / 4)
"""Of the env steps: the teacher's own, and then those of each round in which the learner acts."""
FEWEST_STEPS, FEWEST_OF_EACH_ENV = 20, 50
LEAST_STD = 0.25
"""On the scale of choices. With less, `learn` would find nothing better."""


@dataclass(frozen=True)
class Imitation(PlainData):
    """What `imitate` did. The errors are the greedy policy's, on held-out steps."""

    n_steps: int
    env_steps: int
    """Those among them that it took in the env."""
    wrong_share: float | None
    """Of the discrete choices."""
    error: float | None
    """The root mean square over the real actions, as a share of half of their range."""


class ImitatingAlgorithm(FamilyAlgorithm):
    """The classes with networks."""

    after_imitation: ClassVar[dict[str, Any]] = {}
    """The defaults for a policy that is good already."""

    imitation: Imitation | None = state(None, saved=True)

    def imitate(self, teacher: Any, env_steps: int = 4000, progress_bar: bool = False) -> Self:
        """Fit the policy to a teacher, so that `learn` starts from there. `imitation` then holds the errors.

        Args:
            teacher: A log, which is a DataFrame or a Minari dataset as for `evaluate_logged`, and needs no
                probabilities or rewards. Or a function from one observation to an action, or a trained model.
            env_steps: For a function or a model. It acts in the first half, and then labels where the learner goes.
            progress_bar: Count the passes over the data.
        """
        if self.get_vec_normalize_env() or (self._raw_inputs and self._raw_inputs.normalized):
            raise ValueError(
                "imitate takes no VecNormalize. The policy has standard units of its own, so leave it out."
            )
        if self.env:
            refuse_gymnasiums_normalizer(self.env, "under which imitate would not see what the teacher does.")
        is_log = isinstance(teacher, pd.DataFrame) or not (callable(teacher) or Player.suits(teacher))
        if not (is_log or self.env):
            raise ValueError("To imitate a function or a model needs an env. Without one, give a log.")
        bar = tqdm(desc="imitating", unit=" passes", disable=not progress_bar)
        with bar, one_blas_thread(self.policy.networks().in_numpy):
            if is_log:
                steps = from_log(self, teacher)
                self._fit_actor(steps, steps.held_out(self.rng), 0, bar.update)
            else:
                steps = self._dagger(teacher, checks.positive_int("env_steps", env_steps), bar.update)
            self._start_from(steps, bar.update)
        for name in self.after_imitation.keys() & self.keywords().keys() - set(self._given):
            setattr(self, name, self.after_imitation[name])
            self._given.remove(name)
        self._last_obs = None  # No rollout of the earlier policy may be finished by this one.
        if self.verbose:
            print(self.imitation)
        return self

    def _dagger(self, teacher: Any, env_steps: int, on_pass: Callable[[], Any]) -> Steps:
        rounds: list[Steps] = []
        held_out, taken = np.zeros(0, bool), 0
        for share in SHARES:
            n_steps = max(math.ceil(share * env_steps / self.n_envs), FEWEST_OF_EACH_ENV)
            learner = chooser_of(self, self, deterministic=False) if rounds else None
            rounds.append(play(self, chooser_of(teacher, self), learner, n_steps))
            # Earlier rounds keep their split, since the network has been fitted to the rest of them.
            held_out, taken = np.append(held_out, rounds[-1].held_out(self.rng)), taken + n_steps * self.n_envs
            self._fit_actor(steps := Steps.joined(rounds), held_out, taken, on_pass)
        return steps

    def _fit_actor(self, steps: Steps, held_out: np.ndarray, env_steps: int, on_pass: Callable[[], Any]) -> None:
        policy, count = self.policy, len(steps.last)
        if count < FEWEST_STEPS:
            raise ValueError(f"imitate needs at least {FEWEST_STEPS} steps, got {count}.")
        inputs = steps.inputs(getattr(policy, "memory_size", 0))
        self._take_units(inputs)
        if steps.forbidden.size:
            policy.note_masks(steps.observations, ~steps.forbidden)
        likelihood = Likelihood(policy.action_codec.distribution, policy.squash_output)
        judged = fit(policy.networks().actor, inputs, steps.labels, held_out, likelihood, self.rng, on_pass)
        wrong_share, errors = likelihood.errors(*judged)
        if wrong_share is not None:  # A teacher without noise leaves nothing else to be tried. The greedy choices stay.
            factor = likelihood.softening(judged[0])
            for parameter in policy.action_net.parameters():
                parameter.detach()[: likelihood.n_logits] *= factor
        if errors.size:
            self._take_spread(np.maximum(errors, LEAST_STD), judged[0])
        error = float(np.sqrt(np.mean(errors**2))) if errors.size else None
        self.imitation = Imitation(count, env_steps, wrong_share, error)

    @abstractmethod
    def _take_units(self, inputs: Any) -> None:
        """Move the standard units to those of the steps."""

    @abstractmethod
    def _take_spread(self, std: np.ndarray, outputs: np.ndarray) -> None:
        """Give each real action this σ, where the actor's outputs have been these."""

    @abstractmethod
    def _start_from(self, steps: Steps, on_pass: Callable[[], Any]) -> None:
        """The actor has been fitted. Prepare the critic, and whatever else `learn` needs."""
