"""A policy's expected return, estimated from the logged episodes of another."""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from gymnasium import spaces
from scipy import special

from sb3_ac_family import checks
from sb3_ac_family.logs.gaussian import is_real_box, target_densities
from sb3_ac_family.logs.reading import read_log
from sb3_ac_family.logs.samples import LARGEST_LOG_WEIGHT, OffPolicyData, RealActionData, TailUncertainty
from sb3_ac_family.logs.targets import given_q, target_chances
from sb3_ac_family.logs.weights import MissingWeights
from sb3_ac_family.mdp.policies import is_model
from sb3_ac_family.tables.estimates import FEWEST_EPISODES, TOLERATED_BIAS

MISMATCH_ERRORS, MISMATCH_FROM_ROUNDING = 4.0, 0.01
"""The mean weight may differ from 1 by so many of its standard errors, and by so much more."""
UNKNOWN_TAILS = (
    "much of the value lies beyond the cuts of truncated episodes, where it is unknown or has no end. "
    "bootstrap_truncated=False gives the return up to the cuts"
)


class WeightDiagnostics(NamedTuple):
    """What an estimator's weights say about how far it can be trusted."""

    shares: np.ndarray
    """They sum to 1, unless all are 0."""
    mean: float
    effective_size: float
    growth: float
    """E[W²] as the single steps predict it, over the sample mean of W². It is at least 1."""
    mismatch: float
    """By how much the mean is further from 1 than two standard errors."""
    fault: str


def evaluate_logged(
    log: Any,
    target_policy: Any,
    gamma: float = 1.0,
    *,
    q_values: Any = None,
    bootstrap_truncated: bool = True,
    deterministic: bool = False,
    observation_space: spaces.Space | None = None,
    action_space: spaces.Space | None = None,
) -> pd.DataFrame:
    """Estimate what a policy would earn in an episode, from the logged episodes of another policy.

    Args:
        log: A DataFrame with a row for each step, in order within each episode, or a Minari dataset. Its columns are
            `episode`, `observation`, `action`, `reward` and `probability`, which is the behaviour policy's, of the
            action taken. It may have `terminated`, `truncated`, `unfinished`, `next_observation` and `action_mask`.
        target_policy: A table of probabilities or of actions, a function of one observation that returns either, or a
            trained model without memory, from this package or from SB3. For real actions, the function returns the
            mean and σ of a Gaussian, and `probability` is a density.
        gamma: The discount.
        q_values: Q of the target for the doubly robust estimator, as a table or a function of one observation. It must
            not have been fitted on this log. By default, each half of the episodes gets one fitted on the other.
        bootstrap_truncated: Complete the return of a truncated episode with the value of its last state.
        deterministic: Judge the policy that always takes the target's likeliest action.
        observation_space: Needed only for a table over observations that do not count from 0, or that are dicts.
        action_space: Needed only for a function or a table, if the actions are real or do not count from 0.

    Returns:
        A row for each of the estimators `ordinary`, `weighted`, `per_decision` and `doubly_robust`, with its `value`,
        the `low` and `high` ends of a 95% interval, and its `effective_sample_size`. Real actions have the first
        three. An interval is infinite where the log cannot tell, and `attrs["why_infinite"]` then has the reason. A
        value is NaN where much of it lies beyond the last rows of the episodes and cannot be known.
    """
    gamma, deterministic = checks.fraction("gamma", gamma), checks.boolean("deterministic", deterministic)
    if hasattr(log, "iterate_episodes"):
        observation_space, action_space = log.observation_space, log.action_space
    space = target_policy.observation_space if is_model(target_policy) else None
    steps = read_log(log, checks.boolean("bootstrap_truncated", bootstrap_truncated), space=space)
    actions: Any = target_policy.action_space if is_model(target_policy) else action_space
    if not is_real_box(actions):
        chances, actions = target_chances(target_policy, steps, observation_space, actions, deterministic)
        q = None if q_values is None else given_q(q_values, steps, observation_space, chances.shape[1])
        data = OffPolicyData(steps, steps.choices(actions), chances, gamma, q)
    elif deterministic or q_values is not None:
        raise ValueError("With real actions there is no q_values, and no deterministic=True: no log holds its actions.")
    else:
        data = RealActionData(steps, target_densities(target_policy, steps, actions), gamma)
    samples, missing = data.samples(), MissingWeights(data)

    G, n = samples.returns, len(samples.returns)
    whole = _diagnostics(samples.log_weights, missing.mean_square(1.0))
    by_step = whole if gamma == 1 else _diagnostics(samples.log_step_weights, missing.mean_square(gamma))
    fault = ""
    if not is_real_box(actions) and missing.steps_out_of_reach() >= 1:
        fault = "the target takes actions that the log never shows"
    elif np.ptp(G) <= 1e-12 * np.abs(G).max():
        fault = "all returns were equal, which says nothing about how rare another is"
    W, weighted = np.exp(samples.log_weights.clip(max=LARGEST_LOG_WEIGHT)), float(whole.shares @ G)
    tails, why_unknown = data.tail_uncertainty(W), UNKNOWN_TAILS
    # The rest of the return of an episode that stops early is unknown too.
    open_share = float((W * gamma**data.lengths) @ steps.is_open) / n
    if open_share > tails.unknown:
        why_unknown = steps.open_episodes()
    tails = tails._replace(unknown=tails.unknown + open_share)
    spread, residual = float(np.abs(G - weighted).max()), float(np.abs(samples.residuals).max())
    # Q may fit the log exactly. So allow for one reward as far from the mean as any logged one, or for one more step.
    mean = steps.rewards.mean()
    surprise = max(residual, steps.rewards.max() - mean, mean - steps.rewards.min())
    surprise = max(surprise, abs(mean)) if np.ptp(data.lengths) else surprise
    # Each is a mean over episodes. With it go its weights, how far one episode of weight 1 could be from the others,
    # and how far it moves if the weights are all too large or too small.
    estimators = {
        "ordinary": (W * G, whole, spread, spread + abs(weighted)),
        "weighted": (weighted + n * whole.shares * (G - weighted), whole, spread, spread),
        "per_decision": (samples.per_decision, by_step, spread, spread + abs(weighted)),
        "doubly_robust": (samples.doubly_robust, by_step, min(spread, surprise), min(spread, residual)),
    }
    if is_real_box(actions):
        del estimators["doubly_robust"]
    rows, faults = {}, {}
    for name, (terms, weights, outlier, leverage) in estimators.items():
        value, tail = float(terms.mean()), tails
        if name == "weighted" and whole.mean > 0:
            tail = TailUncertainty(*(part / whole.mean for part in tails))
        if weights.effective_size and tail.unknown > TOLERATED_BIAS / math.sqrt(weights.effective_size):
            rows[name], faults[name] = (math.nan, -math.inf, math.inf, weights.effective_size), why_unknown
            continue
        if why := fault or weights.fault:
            faults[name], margin = why, math.inf
        else:
            margin = _margin(terms - value + tail.errors, weights, outlier) + weights.mismatch * leverage
            margin += tail.offset + tail.unknown * float(np.ptp(np.append(G, 0)))
        rows[name] = value, value - margin, value + margin, weights.effective_size
    if why_unknown in faults.values():
        warnings.warn(f"An estimate is NaN: {why_unknown}.", stacklevel=2)
    result = pd.DataFrame.from_dict(rows, orient="index", columns=["value", "low", "high", "effective_sample_size"])
    result.attrs["why_infinite"] = faults
    return result.rename_axis("estimator")


def _diagnostics(log_weights: np.ndarray, expected_square: float) -> WeightDiagnostics:
    n = len(log_weights)
    if log_weights.max() == -np.inf:
        return WeightDiagnostics(np.zeros(n), 0.0, 0.0, 1.0, 1.0, "the target could have produced none of the episodes")
    shares, W = special.softmax(log_weights), np.exp(log_weights.clip(max=LARGEST_LOG_WEIGHT))
    size, mean, error = 1 / float(shares @ shares), float(W.mean()), float(W.std()) / math.sqrt(n)
    fault = ""
    if min(size, n / max(expected_square, 1)) < FEWEST_EPISODES:
        fault = "there are too few episodes" if n < FEWEST_EPISODES else "a few weights dominate, or would if they came"
    elif abs(mean - 1) > MISMATCH_ERRORS * error + MISMATCH_FROM_ROUNDING:
        fault = (
            f"the weights average {mean:.3g}, not 1, so the target does what the log never shows, "
            "or the probabilities are not the behaviour policy's"
        )
    growth = max(1.0, expected_square / max(float(W @ W) / n, 1e-300))
    return WeightDiagnostics(shares, mean, size, growth, max(abs(mean - 1) - 2 * error, 0.0), fault)


def _margin(errors: np.ndarray, weights: WeightDiagnostics, outlier: float) -> float:
    """Student's interval for the mean of `errors`, widened for rare episodes that the log lacks.

    Skewed terms mostly show too small a spread, so two more of the rare ones are added, as in `tables/estimates.py`.
    They are at least as far out as an `outlier` of a typical weight.
    """
    n, unit = len(errors), float(np.abs(errors).max()) or 1.0
    errors = errors / unit
    squares = float(errors @ errors)
    rare = max(unit * abs(float(errors**2 @ errors)) / (squares or 1.0) / n, outlier / weights.effective_size)
    error = math.hypot(unit * math.sqrt(weights.growth * squares / (n * (n - 1))), rare, rare)
    return float(special.stdtrit(weights.effective_size - 1, 0.975)) * error
