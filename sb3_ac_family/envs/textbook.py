"""Three tiny tasks from the literature, each of which shows a weakness of one kind of algorithm."""

import numpy as np
from gymnasium import spaces

from sb3_ac_family.envs.single import FiniteMDPEnv
from sb3_ac_family.mdp import FiniteMDP, Outcomes

LEFT, RIGHT = 0, 1
STAY, SWITCH = 0, 1


class InfiniteVarianceEnv(FiniteMDPEnv):
    """`InfiniteVariance-v0`, Example 5.5 of Sutton and Barto.

    There is one state. Left (0) returns to it with probability 0.9, and otherwise ends with +1. Right (1) ends with 0.
    """

    def __init__(self, render_mode: str | None = None) -> None:
        rows = [(0, LEFT, 0.9, 0, 0, False), (0, LEFT, 0.1, 0, 1, True), (0, RIGHT, 1, 0, 0, True)]
        super().__init__(FiniteMDP(Outcomes.from_rows(rows), np.ones(1), spaces.Discrete(2)), render_mode)


class ShortCorridorEnv(FiniteMDPEnv):
    """`ShortCorridor-v0`, Example 13.1 of Sutton and Barto.

    Three states share one observation, and the second swaps left (0) and right (1). Each step pays −1. A policy that
    always takes the same action never reaches the goal.
    """

    def __init__(self, render_mode: str | None = None) -> None:
        moves = {(0, LEFT): 0, (0, RIGHT): 1, (1, LEFT): 2, (1, RIGHT): 0, (2, LEFT): 1, (2, RIGHT): 3}
        rows = [(state, action, 1, to, -1, to == 3) for (state, action), to in moves.items()]
        rows += [(3, action, 1, 3, 0, True) for action in (LEFT, RIGHT)]
        mdp = FiniteMDP(
            Outcomes.from_rows(rows),
            initial=np.array([1, 0, 0, 0]),
            action_space=spaces.Discrete(2),
            observation_space=spaces.Discrete(1),
            cells=np.zeros(4, dtype=int),
        )
        super().__init__(mdp, render_mode)


class KakadeTwoStateEnv(FiniteMDPEnv):
    """`KakadeTwoState-v0`, from Kakade's "A Natural Policy Gradient" (2001).

    Staying (0) pays 1 in the first state and 2 in the second; switching (1) pays nothing. Four episodes in five start
    in the first state, and only the time limit ends them.
    """

    def __init__(self, render_mode: str | None = None) -> None:
        rows = [(state, STAY, 1, state, state + 1, False) for state in (0, 1)]
        rows += [(state, SWITCH, 1, 1 - state, 0, False) for state in (0, 1)]
        super().__init__(FiniteMDP(Outcomes.from_rows(rows), np.array([0.8, 0.2]), spaces.Discrete(2)), render_mode)
