"""Blackjack as Gymnasium deals it: an infinite deck, and a dealer who sticks on every 17."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from sb3_ac_family.mdp.outcomes import Outcomes

STICK, HIT = 0, 1
SHAPE = (32, 11, 2)
N_OBSERVATIONS = 32 * 11 * 2
CARDS = {card: (4 if card == 10 else 1) / 13 for card in range(1, 11)}
#: Every (total, dealer's card, usable ace) at which the player can have to decide.
HANDS = [(total, shown, ace) for total, shown, ace in product(range(4, 22), CARDS, (0, 1)) if total >= 12 or not ace]


def blackjack_fields(sab: bool, natural: bool) -> dict[str, Any]:
    """The fields of Blackjack's `FiniteMDP`. `sab` and `natural` are the options of Gymnasium's env.

    The first 704 states are the observations. A natural (21 on the first two cards) has the same observation as any
    other 21 with a usable ace, but can pay more. So ten more states hold the naturals, one for each dealer's card.
    """
    naturals = {shown: N_OBSERVATIONS + shown - 1 for shown in CARDS}
    playable = {_cell(*hand): (hand, False) for hand in HANDS}
    playable |= {state: ((21, shown, 1), True) for shown, state in naturals.items()}
    cells = np.array([*range(N_OBSERVATIONS), *(_cell(21, shown, 1) for shown in CARDS)])

    rows: list[tuple] = []
    for state in range(len(cells)):
        if state not in playable:
            rows += [(state, action, 1.0, state, 0.0, True) for action in (STICK, HIT)]
            continue
        (total, shown, ace), is_natural = playable[state]
        for card, chance in CARDS.items():
            new_total, new_ace = _draw(total, ace, card)
            bust = new_total > 21
            rows.append((state, HIT, chance, _cell(new_total, shown, new_ace), -1.0 if bust else 0.0, bust))
        rewards: dict[float, float] = defaultdict(float)
        for dealer_total, dealer_natural, chance in _dealer_results(shown):
            reward = 1.0 if dealer_total > 21 else float(np.sign(total - dealer_total))
            if is_natural and sab and not dealer_natural:
                reward = 1.0
            elif is_natural and natural and not sab and reward == 1:
                reward = 1.5
            rewards[reward] += chance
        rows += [(state, STICK, chance, state, reward, True) for reward, chance in rewards.items()]

    initial = np.zeros(len(cells))
    for first, second, shown in product(CARDS, repeat=3):
        total, ace = _draw(*_draw(0, 0, first), second)
        state = naturals[shown] if total == 21 else _cell(total, shown, ace)
        initial[state] += CARDS[first] * CARDS[second] * CARDS[shown]
    return {"outcomes": Outcomes.from_rows(rows), "initial": initial, "cells": cells}


def _cell(total: int, shown: int, ace: int) -> int:
    return (total * SHAPE[1] + shown) * SHAPE[2] + ace


def _draw(total: int, ace: int, card: int) -> tuple[int, int]:
    """The total, and whether an ace counts 11, after one more card."""
    hard_total = total - 10 * ace + card
    usable = (ace or card == 1) and hard_total + 10 <= 21
    return hard_total + 10 * usable, int(usable)


def _dealer_results(shown: int) -> Iterator[tuple[int, bool, float]]:
    """The dealer's final total, whether it is a natural, and its chance."""
    for hidden, chance in CARDS.items():
        total, ace = _draw(*_draw(0, 0, shown), hidden)
        for final, final_chance in _play_out(total, ace).items():
            yield final, total == 21, chance * final_chance


@cache
def _play_out(total: int, ace: int) -> dict[int, float]:
    """The chance of each final total when the dealer draws on from this hand."""
    if total >= 17:
        return {total: 1.0}
    finals: dict[int, float] = {}
    for card, chance in CARDS.items():
        for final, final_chance in _play_out(*_draw(total, ace, card)).items():
            finals[final] = finals.get(final, 0.0) + chance * final_chance
    return finals
