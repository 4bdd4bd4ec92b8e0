"""What the five tabular algorithms share: their tables, and learning from each episode once it has ended."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NoReturn

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv

from sb3_ac_family import checks
from sb3_ac_family.adapters.step import Step
from sb3_ac_family.checks import Count, Flag, FractionRate, PositiveFraction
from sb3_ac_family.core.algorithm import FamilyAlgorithm
from sb3_ac_family.core.learning import Stats
from sb3_ac_family.core.resuming import Part
from sb3_ac_family.declarations import setting, state
from sb3_ac_family.envs import FiniteMDPEnv
from sb3_ac_family.experience.collector import ActFunction
from sb3_ac_family.experience.episodes import EpisodeAssembler, EpisodeClock, Episodes, Visits, expecting_episodes
from sb3_ac_family.experience.trajectory import Trajectory
from sb3_ac_family.maths.arrays import on_host
from sb3_ac_family.mdp import FiniteMDP
from sb3_ac_family.mdp.indexing import ObservationIndex
from sb3_ac_family.mdp.policies import policy_table
from sb3_ac_family.policies.tabular import TabularPolicy, draw, numbered, require_room
from sb3_ac_family.tables.averages import Averages

Chooser = Callable[[np.ndarray, np.ndarray | None], np.ndarray]
"""From the states of the envs and their action masks to the indices of their actions."""


class TabularAlgorithm(FamilyAlgorithm):
    """A subclass says how to act, in `chooser`, and how to learn from whole episodes, in `update`."""

    policy_aliases: ClassVar = {"TabularPolicy": TabularPolicy}
    action_spaces: ClassVar = (spaces.Discrete,)
    default_timesteps: ClassVar = 500_000
    default_steps_per_env: ClassVar = 4000
    stops_at_budget: ClassVar = True
    keeps_raw_rewards: ClassVar = True

    _policy: str | type[BasePolicy] = setting(alias="policy", kw_only=False, doc='`"TabularPolicy"`.')
    _env: Any = setting(
        alias="env", kw_only=False, doc="An env, a `VecEnv`, a Gymnasium vector env or id, or a `FiniteMDP`."
    )
    first_visit: Flag = setting(default=True, doc="Use only an episode's first visit to each entry of a table.")
    step_exponent: PositiveFraction = setting(
        default=1.0, doc="ω in the step size 1/n^ω, for an entry's n-th return. 1 is the sample average."
    )
    learning_rate: FractionRate | None = setting(  # type: ignore[assignment]
        default=None, doc="A constant step size, or a schedule of it, in place of 1/n^ω."
    )
    bootstrap_truncated: Flag = setting(
        default=True, doc="Complete the return of an episode that is cut short with the value of its last state."
    )
    max_episode_steps: Count = setting(default=10_000, doc="Cut the return of a longer episode here. The env goes on.")

    env: VecEnv = state()
    action_space: spaces.Discrete = state(saved=True)
    policy: TabularPolicy = state()
    index: ObservationIndex = state()
    n_actions: int = state(saved=True)
    _given_tables: dict[str, np.ndarray] = state(saved=True)
    """The policies among the settings, tabulated. Only these are saved, so a function need not be picklable."""
    _table_layout: dict[str, Any] | None = state(None, saved=True)
    _assembler: EpisodeAssembler = state(resumed=True)
    _clock: EpisodeClock = state(resumed=True)

    # What a subclass writes, and builds on

    @abstractmethod
    def chooser(self) -> Chooser:
        """How to act during the next rollout."""

    @abstractmethod
    def update(self, episodes: Episodes) -> Stats | None:
        """Update the tables. What it returns is logged."""

    @property
    def Q(self) -> Averages:
        return self.policy.tables["q"]

    def pairs(self, episodes: Episodes) -> np.ndarray:
        """The entry of Q for each step's state and action."""
        return episodes.observations * self.n_actions + episodes.choices

    def pair_visits(self, episodes: Episodes) -> Visits:
        return episodes.visits(self.pairs(episodes), self.first_visit)

    def draw_off_policy(self, behavior: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Draw from the behaviour policy's probabilities. The episodes' `notes` "b" and "π" get both chances."""
        choices, envs = draw(behavior, self.rng), np.arange(len(behavior))
        self.trajectory.note("b", behavior[envs, choices])
        self.trajectory.note("π", target[envs, choices])
        return choices

    def step_size(self, n: np.ndarray) -> np.ndarray:
        """α for an entry's n-th return."""
        return n**-self.step_exponent if self.lr_schedule is None else np.full(len(n), self._fixed_step())

    def _fixed_step(self) -> float:
        return checks.fraction("learning_rate", self.value_of(self.lr_schedule))

    # Building

    @classmethod
    def check_spaces(cls, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        index = ObservationIndex(observation_space)
        super().check_spaces(observation_space, action_space)
        require_room(index.size, observation_space, action_space)

    @classmethod
    def _make_env(cls, env: Any, settings: dict[str, Any]) -> Any:
        return FiniteMDPEnv(env) if isinstance(env, FiniteMDP) else env

    def _get_policy_from_name(self, policy_name: str) -> type[BasePolicy]:
        if policy_name not in self.policy_aliases:
            raise ValueError(f"{type(self).__name__} takes the policy 'TabularPolicy', not {policy_name!r}")
        return self.policy_aliases[policy_name]

    def _choose_defaults(self) -> None:
        self._given_tables = {}

    def _setup_lr_schedule(self) -> None:
        self.lr_schedule: Any = None
        if self.learning_rate is not None:
            super()._setup_lr_schedule()

    def _build(self) -> None:
        if not (isinstance(self.policy_class, type) and issubclass(self.policy_class, TabularPolicy)):
            raise ValueError(f"policy must be 'TabularPolicy' or a subclass of it, got {self.policy_class!r}")
        self.device = th.device("cpu")
        self.index, self.n_actions = ObservationIndex(self.observation_space), int(numbered(self.action_space).n)
        arguments = self._policy_arguments()
        if self._table_layout not in (None, arguments["tables"]):
            raise ValueError("weighted cannot change at load: the saved tables hold the other kind of average.")
        self._table_layout = arguments["tables"]
        self.policy = self.policy_class(self.observation_space, self.action_space, **arguments, **self.policy_kwargs)  # type: ignore[arg-type]
        self.trajectory = Trajectory(*np.zeros((2, self.n_envs), np.int64))
        self._assembler, self._clock = EpisodeAssembler(self.n_envs), EpisodeClock(self.n_envs)

    @abstractmethod
    def _policy_arguments(self) -> dict[str, Any]:
        """The arguments of `TabularPolicy` after the spaces."""

    def _given_policy(self, name: str) -> np.ndarray:
        """Tabulate the setting `name`."""
        if getattr(self, name) is not None or name not in self._given_tables:
            self._given_tables[name] = policy_table(getattr(self, name), self.index, numbered(self.action_space), name)
        setattr(self, name, self._by_action(self._given_tables[name]))
        return self._given_tables[name]

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *self._given_tables]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy"], []

    def _parts(self) -> dict[str, Part]:
        return super()._parts() | {"policy": self.policy}

    @property
    def save_replay_buffer(self) -> NoReturn:
        """Absent, so that the zoo and other callers that look for it pass on."""
        raise AttributeError(
            f"{type(self).__name__} has no replay buffer. save and load carry all that it has learned."
        )

    load_replay_buffer = save_replay_buffer

    # Collecting

    def _actor(self) -> ActFunction:
        choose, codec = self.chooser(), self.policy.action_codec

        def act(states: np.ndarray, masks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
            if masks is not None:  # Remembered for `predict`, which is not given the env's info.
                masks, idle = codec.choice_masks(masks), self.collector.adapter.next_idle
                met = slice(None) if idle is None else ~on_host(idle)
                self.policy.note_masks(states[met], masks[met])
            choices = choose(states, masks)
            return choices, codec.decode(choices)

        return act

    def _before_callbacks(self, step: Step, encoded: np.ndarray) -> None:
        """Cut the episodes that are too long, so that memory stays bounded."""
        self._clock.now += 1
        steps, states = self.trajectory, encoded
        was_reset = dones = steps.dones[steps.pos].copy()
        if too_long := [env for env in self._episodes_to_cut(states) if not was_reset[env]]:
            cut = np.isin(np.arange(self.n_envs), too_long)
            steps.cut(cut, states.copy())
            steps.dones[steps.pos] = dones = was_reset | cut
            self._n_ends += len(set(too_long))
        if len(ended := dones.nonzero()[0]):
            self._clock.restart(ended)
            # An action that will be ignored is still chosen, and a given policy may have none for a last state.
            if (idle := on_host(self.collector.adapter.next_idle)) is not None:
                states[idle] = steps.all_observations[steps.pos, idle]
                step.observations = self.index.batch(states)
            step.observations = self._begin_episodes(ended, step.observations, states, was_reset)

    def _episodes_to_cut(self, states: np.ndarray) -> list[int]:
        """The envs whose episode is to stop here, on reaching `states`, even if the env would go on."""
        return self._clock.as_long_as(self._longest_return())

    def _longest_return(self) -> int:
        return self.max_episode_steps

    def _begin_episodes(self, envs: np.ndarray, obs: Any, states: np.ndarray, was_reset: np.ndarray) -> Any:
        """A chance to move `envs` to other states, by writing to `states` and the masks. Returns the observations."""
        return obs

    def _on_env_reset(self) -> None:
        if not self.trajectory.closed:  # A callback stopped the last call, and some episodes had ended by then.
            self.train()
        super()._on_env_reset()
        self._assembler, self._clock = EpisodeAssembler(self.n_envs), EpisodeClock(self.n_envs)
        everyone = np.arange(self.n_envs)
        first, was_reset = self.collector.observations, everyone >= 0
        self.collector.observations = self._begin_episodes(everyone, first, self.index.cells(first), was_reset)

    # Learning

    def train(self, *sb3_arguments: Any, **sb3_keywords: Any) -> None:
        """Learn from the episodes that have ended since the last call."""
        self._update_tables(self._ended_episodes())

    def _ended_episodes(self) -> Episodes | None:
        steps = self.trajectory
        if not steps.pos:
            return None
        steps.trim()
        episodes = self._assembler.add(steps, tuple(steps.notes))
        steps.reset()
        return episodes

    def _update_tables(self, episodes: Episodes | None) -> None:
        if episodes is None:
            return
        if self.lr_schedule is not None:
            self.logger.record("train/learning_rate", self._fixed_step())
            if self._fixed_step() == 0:
                return
        pairs, values = self.pairs(episodes), self.Q["value"]
        before = values[pairs]
        stats = (self.update(episodes) or {}) | self._update_diagnostics(episodes)
        self._n_updates += 1
        stats["q_change"] = float(np.abs(values[pairs] - before).mean())
        stats["truncated_fraction"] = np.count_nonzero(episodes.cut) / len(episodes.ends)
        for name, value in stats.items():
            self.logger.record_mean(f"train/{name}", value)
        self._log_stats({})

    def _update_diagnostics(self, episodes: Episodes) -> Stats:
        """Keep whatever describes the estimates without being part of them."""
        return {}

    @contextmanager
    def _learning(self, callback: BaseCallback) -> Iterator[None]:
        with expecting_episodes(self):
            yield
        self._update_progress()
        if self._log_interval and not self._has_budget():
            self._dump()

    # Results

    @property
    def visit_counts(self) -> np.ndarray:
        """The number of returns averaged into each entry of `q_values`."""
        return self._by_action(self.Q["count"])

    @property
    def n_episodes(self) -> int:
        """The episodes that the envs have finished, counted from the same start as `num_timesteps`."""
        return self._episode_num

    def _by_action(self, flat: np.ndarray) -> np.ndarray:
        return flat.reshape(*self.index.shape, self.n_actions)
