"""Monte Carlo control with exploring starts (Sutton and Barto, §5.3)."""

from typing import Any

import numpy as np

from sb3_ac_family.checks import Count, Flag, Fraction, PositiveFraction
from sb3_ac_family.core.control import TabularControl
from sb3_ac_family.core.sb3_bases import OnPolicy
from sb3_ac_family.core.tabular import Chooser
from sb3_ac_family.declarations import setting, shared_among_envs, state, unused
from sb3_ac_family.experience.episodes import Episodes
from sb3_ac_family.experience.loops import LoopDetector
from sb3_ac_family.experience.starts import RandomStarts
from sb3_ac_family.policies.tabular import EXPLORE


class MCExploringStarts(TabularControl, OnPolicy):  # type: ignore[misc]
    """Begin each episode with a random state and action, act greedily after that, and average the returns into Q.

    It works on Gymnasium's toy-text envs and on any `FiniteMDP`. Another env must list its `exploring_start_states`
    and start in any of them on `reset(options={"start_state": s})`. Outside `learn`, the env starts as usual.
    """

    default_log_interval = 200

    cut_loops: Flag = setting(
        default=True, doc="Cut an episode whose last 16 states go in a circle, and start another."
    )
    max_episode_steps: Count = setting(default=200, doc="Cut any other episode here, and start another.")
    n_steps: Count = shared_among_envs(2048, least=8, most=64)
    step_exponent: PositiveFraction = 0.55
    exploration_initial_eps: Fraction = unused(0.0)
    exploration_final_eps: Fraction = unused(0.0)
    exploration_fraction: Fraction = unused(0.0)

    _starts: RandomStarts = state()
    _loops: LoopDetector = state(resumed=True)

    def chooser(self) -> Chooser:
        def choose(states: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
            scale = np.where(self._clock.ages() == 0, EXPLORE, 1.0)[:, None]  # The first action is random.
            return self.policy.pick(states, masks, scale * self.rng.random((self.n_envs, self.n_actions)))

        return choose

    def update(self, episodes: Episodes) -> None:
        G = self.returns(episodes)
        self.Q.move_toward(self.pair_visits(episodes), G, self.step_size)  # Q ← Q + α(G − Q)

    def _begin_episodes(self, envs: np.ndarray, obs: Any, states: np.ndarray, was_reset: np.ndarray) -> Any:
        states[envs], infos = self._starts.restart(envs, was_reset, self.rng)
        if self.use_action_mask:
            self.collector.replace_masks(envs, infos)
        return self.index.batch(states)

    def _episodes_to_cut(self, states: np.ndarray) -> list[int]:
        looping = self._loops.looping(states, self._clock.ages()) if self.cut_loops else []
        return super()._episodes_to_cut(states) + looping

    def _build(self) -> None:
        super()._build()
        self._loops = LoopDetector()
        if self.env is not None:
            self._starts = RandomStarts(self.env)

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        starts = RandomStarts(self._wrap_env(self._make_env(env, vars(self)), self.verbose))
        super().set_env(starts.venv, force_reset)
        self._starts = starts
