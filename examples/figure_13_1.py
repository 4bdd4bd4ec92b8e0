"""Sutton and Barto's Figures 13.1 and 13.2: REINFORCE on the short corridor, without and with a baseline.

The policy is one number, so the book's boxed algorithm is written out here, with its update after every step. The
dashed curves take the same steps along the exact gradient, which is what those updates average to.

Now and then one long episode throws a run to a policy that all but never arrives. Such a run would dominate the mean,
so those that reach the time limit are left out, and the legend counts them.
"""

import math
import random

import matplotlib.pyplot as plt
import numpy as np

from sb3_ac_family import FiniteMDP, optimal_return

corridor = FiniteMDP.from_env("ShortCorridor-v0")
MOVES = corridor.outcomes.next_state.reshape(corridor.n_states, 2).tolist()
GOAL, FIRST_CHANCE = corridor.n_states - 1, 0.05
#: Each curve's step sizes for the policy and for the baseline, as powers of 2.
FIGURES = {"13_1": [(-12, None), (-13, None), (-14, None)], "13_2": [(-9, -6), (-13, None)]}


def reinforce(α, α_w, n_episodes, seed):
    """Yields each episode's return. θ is the preference for right, and −θ that for left."""
    θ, w, uniform = math.log(FIRST_CHANCE / (1 - FIRST_CHANCE)) / 2, 0.0, random.Random(seed).random
    for _ in range(n_episodes):
        state, actions, right = 0, [], (1 + math.tanh(θ)) / 2
        while state != GOAL and len(actions) < corridor.time_limit:
            actions.append(uniform() < right)
            state = MOVES[state][actions[-1]]
        for G, action in enumerate(actions, start=-len(actions)):
            δ = G - w
            w += α_w * δ
            θ += α * δ * (action - (1 + math.tanh(θ)) / 2)  # ∇log π = 1 − p for right, and −p for left
        yield -len(actions)


def exact_ascent(α, n_episodes):
    """Yields the exact value of a policy that climbs the exact gradient."""
    logits = np.log([[1 - FIRST_CHANCE, FIRST_CHANCE]])
    for _ in range(n_episodes):
        yield corridor.evaluate(np.exp(logits) / np.exp(logits).sum()).expected_return
        logits = logits + α * corridor.policy_gradient(logits)


def main(n_runs=100, n_episodes=1000, picture="figure_{}.png"):
    """Returns, for each pair of step sizes, the mean return over the last tenth of the episodes."""
    best, curves = optimal_return("ShortCorridor-v0"), {}
    for number, step_sizes in FIGURES.items():
        figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
        for power, baseline in step_sizes:
            if (power, baseline) not in curves:
                α_w = 0.0 if baseline is None else 2.0**baseline
                runs = [list(reinforce(2.0**power, α_w, n_episodes, seed)) for seed in range(1000, 1000 + n_runs)]
                kept = [run for run in runs if min(run) > -corridor.time_limit]
                exact = list(exact_ascent(2.0**power, n_episodes))
                curves[power, baseline] = np.mean(kept, axis=0), exact, n_runs - len(kept)
            sampled, exact, n_stuck = curves[power, baseline]
            label = f"$α = 2^{{{power}}}$" + ("" if baseline is None else f", with a baseline at $2^{{{baseline}}}$")
            label += f" (stuck, and left out: {n_stuck})" if n_stuck else ""
            (line,) = ax.plot(np.arange(1, n_episodes + 1), sampled, lw=0.8, alpha=0.6, label=label)
            ax.plot(np.arange(1, n_episodes + 1), exact, "--", color=line.get_color())
        ax.plot([], [], "--", color="0.4", label="the same steps along the exact gradient")
        ax.axhline(best, color="black", lw=1, label=f"the best policy, exact: {best:.2f}")
        ax.set(xlabel="Episode", ylabel=f"Return, mean of {n_runs} runs", ylim=(-95, -5))
        ax.legend(loc="lower right")
        figure.savefig(str(picture).format(number))
    return {sizes: float(sampled[-n_episodes // 10 :].mean()) for sizes, (sampled, *_) in curves.items()}


if __name__ == "__main__":
    print(main())
