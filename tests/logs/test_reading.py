"""Logs as people keep them."""

import io

import gymnasium as gym
import minari
import numpy as np
import pandas as pd
import pytest
from minari.data_collector import EpisodeBuffer

from sb3_ac_family import MCPrediction, OffPolicyMCControl, OffPolicyMCPrediction, RecordLog, evaluate_logged
from sb3_ac_family.logs import cells, from_minari
from sb3_ac_family.logs.reading import read_log
from sb3_ac_family.maths.arrays import leaves
from tests.logs.tasks import play, uniform
from tests.mdp.random_mdps import random_mdp, random_policy
from tests.probes import same, snapshot

MDP = random_mdp(0)
TARGET, CLEAN = random_policy(0, MDP), play(MDP, uniform(MDP), 150, 0, horizon=4)


def interleaved(log):
    moments = pd.Series(np.random.default_rng(0).random(len(log))).groupby(log["episode"]).cumsum()
    return log.iloc[np.argsort(moments)]


def named(log):
    return log.assign(episode="visit " + log["episode"].astype(str))


def through_csv(log):
    return pd.read_csv(io.StringIO(log.to_csv()))


FORMS = {
    "interleaved": interleaved,
    "text ids": named,
    "interleaved text ids": lambda log: interleaved(named(log)),
    "ids in no order": lambda log: log.assign(episode=log["episode"] * 7919 % 1009),
    "floats": lambda log: log.astype(float),
    "text": lambda log: log.astype(str),
    "nullable": lambda log: log.convert_dtypes(),
    "categories": lambda log: named(log).astype({"episode": "category", "action": "category"}),
    "extra columns": lambda log: log.assign(note=None, time=3).rename(columns={"time": 7}).iloc[:, ::-1],
    "other spelling": lambda log: log.rename(columns=lambda name: f" {name.replace('_', ' ').title()} "),
    "indexed": lambda log: log.set_index("episode"),
    "repeated labels": lambda log: log.set_axis([0] * len(log)),
    "empty rows": lambda log: log.reindex(range(len(log) + 2)),
    "only the needed last states": lambda log: log.assign(next_observation=log["next_observation"][log["truncated"]]),
    "whole episodes marked": lambda log: log.assign(truncated=log.groupby("episode")["truncated"].transform("max")),
    "a file": through_csv,
}


@pytest.mark.parametrize("form", FORMS)
def test_another_form_gives_the_same_results(form):
    log = FORMS[form](CLEAN)
    before = log.copy()
    pd.testing.assert_frame_equal(evaluate_logged(log, TARGET), evaluate_logged(CLEAN, TARGET))
    first, second = (OffPolicyMCControl("TabularPolicy", MDP).learn_from(steps) for steps in (log, CLEAN))
    np.testing.assert_allclose(first.q_values, second.q_values)
    pd.testing.assert_frame_equal(log, before)


def test_the_order_of_the_episodes_does_not_change_the_estimates():
    backward = CLEAN.sort_values("episode", ascending=False, kind="stable")
    pd.testing.assert_frame_equal(evaluate_logged(backward, TARGET), evaluate_logged(CLEAN, TARGET))


CUT = int(CLEAN["truncated"].idxmax())


@pytest.mark.parametrize(
    ("column", "row", "cell", "message"),
    [
        *((name, 17, None, f"an empty cell in the column '{name}'") for name in CLEAN.columns[:6]),
        ("episode", 17, " ", "an empty cell in the column 'episode'"),
        ("next_observation", CUT, np.nan, "an empty cell in the column 'next_observation'"),
        ("next_observation", CUT, 9, "the next_observation 9, not in Discrete"),
        ("probability", 17, 0, "the probability 0, but it must be above 0"),
        ("probability", 17, 1.5, "the probability 1.5, but it must be above 0 and at most 1"),
        ("probability", 17, "50%", "the probability '50%', which is not a finite number"),
        ("reward", 17, np.inf, "the reward inf"),
        ("reward", 17, "1,5", "the reward '1,5'"),
        ("action", 17, 0.5, "the action 0.5, which is not a whole number"),
        ("action", 17, 2, "the action 2, which is not in Discrete"),
        ("action", 17, -1, "the action -1, which is not in Discrete"),
        ("observation", 17, -1, "the observation -1, not in Discrete"),
        ("observation", 17, 1.5, "the observation 1.5, not in Discrete"),
        ("observation", 17, "(1, 2)", r"the observation '\(1, 2\)', which has another shape"),
        ("observation", 17, "home", "the observation 'home', which is not a finite number"),
        ("truncated", 17, "maybe", "the truncated 'maybe'"),
        ("truncated", CUT - 2, True, "the truncated True, but its episode goes on"),
    ],
)
def test_a_faulty_cell_is_named_with_its_row_and_nothing_is_learned(column, row, cell, message):
    log = interleaved(CLEAN).astype({column: object})
    log.loc[row, column] = cell
    model = OffPolicyMCPrediction("TabularPolicy", MDP).learn_from(CLEAN)
    before = snapshot(model)
    for read in (model.learn_from, lambda log: evaluate_logged(log, TARGET)):
        with pytest.raises(ValueError, match=f"Row {row} of the log has {message}"):
            read(log)
    assert same(snapshot(model), before)


@pytest.mark.parametrize(
    ("log", "message"),
    [
        *((CLEAN.drop(columns=name), f"no column '{name}'") for name in CLEAN.columns.drop("truncated")),
        (CLEAN.assign(Reward=0), "two columns for 'reward'"),
        (CLEAN[:0], "no rows"),
        (CLEAN.assign(action=[(0, 1)] * len(CLEAN)), "one number"),
        ("log.csv", "pandas.read_csv"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_table_is_named(log, message):
    with pytest.raises((ValueError, TypeError), match=message):
        evaluate_logged(log, TARGET)


def test_tuples_survive_a_text_file_and_may_be_lists():
    MCPrediction("TabularPolicy", "Blackjack-v1", seed=0).learn(400, recorder := RecordLog())
    log, target = recorder.log, np.indices((32, 11, 2))[0] < 17
    expected = evaluate_logged(log, lambda hand: target[hand])
    for other in (through_csv(log), log.assign(observation=[np.array(hand, float) for hand in log["observation"]])):
        pd.testing.assert_frame_equal(evaluate_logged(other, target), expected)


def test_an_episode_that_ends_at_the_time_limit_is_not_completed():
    """Gymnasium's `TimeLimit` sets `truncated` at the limit even where the step has set `terminated`."""
    terminated = ~CLEAN["truncated"] & (CLEAN["episode"] != CLEAN["episode"].shift(-1))
    log = CLEAN.assign(terminated=terminated, truncated=CLEAN.groupby("episode").cumcount() == 3)
    assert (log["terminated"] & log["truncated"]).any()
    pd.testing.assert_frame_equal(evaluate_logged(log, TARGET), evaluate_logged(CLEAN, TARGET))
    with pytest.raises(ValueError, match="the terminated True, but its episode goes on"):
        evaluate_logged(log.drop(columns="truncated").assign(episode=0), TARGET)


def test_joined_logs_whose_ids_start_again_are_refused():
    """Read as interleaved, each pair of episodes would be one, with twice the return."""
    first, second = (play(MDP, uniform(MDP), 50, seed) for seed in (1, 2))
    with pytest.raises(ValueError, match=rf"Row {len(first)} .* led elsewhere.* an id of its own"):
        evaluate_logged(pd.concat([first, second], ignore_index=True), TARGET)
    evaluate_logged(pd.concat([first, second.assign(episode=second["episode"] + 50)]), TARGET)


@pytest.mark.parametrize("filler", [0, "-", CLEAN.groupby("episode")["next_observation"].transform("last")])
def test_an_interleaved_log_may_have_fillers_for_next_observations(filler):
    log = CLEAN.assign(next_observation=CLEAN["next_observation"].astype(object).where(CLEAN["truncated"], filler))
    pd.testing.assert_frame_equal(evaluate_logged(interleaved(log), TARGET), evaluate_logged(CLEAN, TARGET))


@pytest.mark.parametrize(
    "form",
    [
        lambda state: np.array([state, -0.25 * state, 1e-9 * state] * 9, np.float32),
        lambda state: np.eye(4, dtype=np.uint8)[state].reshape(2, 2),
        lambda state: (np.int64(state), np.True_),
        lambda state: {"my place": np.full(30, -state / 4, np.float32), "seen": np.array([True, False])},
    ],
    ids=["vector", "grid", "scalars", "dict"],
)
def test_numpy_values_survive_a_text_file(form):
    log = CLEAN.assign(action_mask=[np.ones(2, bool)] * len(CLEAN))
    log = log.assign(**{name: list(map(form, log[name])) for name in ("observation", "next_observation")})
    saved, kept = (read_log(steps, True) for steps in (through_csv(log), log))
    np.testing.assert_allclose(cells.flat(saved.observations), cells.flat(kept.observations), rtol=1e-6)
    assert [part.shape for part in leaves(saved.observations)] == [part.shape for part in leaves(kept.observations)]


def test_an_array_that_lost_its_middle_in_a_text_file_is_named():
    log = through_csv(CLEAN[:3].assign(truncated=False, observation=[np.zeros(2000)] * 3))
    with pytest.raises(ValueError, match=r"Row 0 .* shortened .* to_pickle"):
        evaluate_logged(log, lambda _: 0)


@pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for an author and the like.
@pytest.mark.parametrize("env_id", ["Blackjack-v1", "CartPole-v1"])
def test_a_minari_dataset_reads_as_its_steps(env_id, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, rng, rows, buffers = gym.make(env_id, max_episode_steps=2), np.random.default_rng(0), [], []
    for episode in range(20):
        seen, ended = [env.reset(seed=episode)[0]], False
        while not ended:
            action = int(rng.random() < 0.7)
            observation, reward, terminated, truncated, _ = env.step(action)
            chance, ended = (0.3, 0.7)[action], terminated or truncated
            rows.append((episode, seen[-1], action, reward, chance, truncated and not terminated, observation))
            seen.append(observation)
        _, _, actions, rewards, chances, _, _ = map(list, zip(*rows[1 - len(seen) :], strict=True))
        observations = tuple(map(list, zip(*seen, strict=True))) if env_id == "Blackjack-v1" else seen
        early = [False] * (len(actions) - 1)
        buffers.append(
            EpisodeBuffer(
                observations=observations, actions=actions, rewards=rewards, terminations=[*early, terminated],
                truncations=[*early, truncated], infos={"probability": np.array([1.0, *chances])},
            )
        )  # fmt: skip
    minari.create_dataset_from_buffers("logged/test-v0", buffers, env=env)
    dataset, log = minari.load_dataset("logged/test-v0"), pd.DataFrame(rows, columns=CLEAN.columns)

    def target(observation):
        return [0.4, 0.6] if observation[0] % 2 < 1 else [0.2, 0.8]

    pd.testing.assert_frame_equal(evaluate_logged(dataset, target, 0.9), evaluate_logged(log, target, 0.9))
    with pytest.raises(ValueError, match=r"no 'propensity', only \['probability'\]"):
        from_minari(dataset, "propensity")
    if env_id == "Blackjack-v1":
        first, second = (OffPolicyMCControl("TabularPolicy", env).learn_from(steps) for steps in (dataset, log))
        assert same(snapshot(first), snapshot(second))
