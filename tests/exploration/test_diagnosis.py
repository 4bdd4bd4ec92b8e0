"""The warnings at the end of `learn`."""

import warnings

import numpy as np
import pytest
from gymnasium import spaces

from benchmarks.tasks import Sign
from sb3_ac_family import A3C, NPG
from sb3_ac_family.core import diagnosis
from tests.contract.case import case_of, for_cases, with_networks
from tests.probes import Probe

STEPS = 128


@pytest.fixture(autouse=True)
def little_evidence(monkeypatch):
    monkeypatch.setattr(diagnosis, "FEWEST_STEPS", 100)
    monkeypatch.setattr(diagnosis, "STEPS_PER_SAMPLED_ROW", 0)


def doubts(model, steps=STEPS):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.learn(steps)
    found = [own for own in caught if "may not have learned" in str(own.message)]
    assert all(own.filename == __file__ for own in found)
    return [str(own.message).split(": ", 1)[1].split(". ")[0] for own in found]


def stuck(env, change):
    observe = env.observe
    env.observe = lambda: change(observe())
    return env


@for_cases()
def test_a_reward_that_never_varies_is_told_once(case):
    model = case.model(case.env(reward=lambda *_: 0.0))
    assert doubts(model) == ["every reward was 0"]
    assert doubts(model) == []
    assert doubts(case.model(case.env())) == []


def test_a_constant_reward_counts_where_episodes_terminate(tmp_path):
    case = case_of("NPG")
    endless, ending = (case.env(reward=lambda *_: -1.0, ending=own) for own in ("truncated", "terminated"))
    assert doubts(case.model(endless)) == ["every reward was -1, and no episode terminated"]
    model = case.model(ending)
    assert doubts(model) == []
    model.save(tmp_path / "model")
    assert doubts(NPG.load(tmp_path / "model", endless)) == [], "a policy that no longer fails has learned"


def test_short_calls_add_up():
    model = case_of("NPG").model(Probe(reward=lambda *_: 0.0))
    assert [len(doubts(model, 32)) for _ in range(5)] == [0, 0, 0, 1, 0]


@with_networks
def test_an_observation_that_never_varies_is_named(case):
    box = spaces.Box(-1, 1, (2,))
    assert doubts(case.model(stuck(case.env(box), lambda x: 0 * x))) == ["observation never varied"]
    assert doubts(case.model(stuck(case.env(box), lambda x: x * np.float32([0, 1])))) == []
    env = stuck(case.env(spaces.Dict(arm=box, goal=box)), lambda x: x | {"goal": 0 * x["goal"]})
    assert doubts(case.model(env, "MultiInputPolicy")) == ["observation['goal'] never varied"]


def test_a_bandit_has_no_observation_to_vary():
    assert doubts(case_of("NPG").model(Probe(spaces.Discrete(1)))) == []


@pytest.mark.parametrize(("chance", "expected"), [(0.1, ["observation[0] was often clipped as an outlier"]), (0, [])])
def test_an_input_that_is_often_clipped_is_named(chance, expected):
    rng = np.random.default_rng(0)
    env = Sign(seen=lambda x: -1e9 if rng.random() < chance else x)
    assert doubts(NPG("MlpPolicy", env, n_steps=64, seed=0), 512) == expected


def test_most_steps_skipped():
    model = NPG("MlpPolicy", Probe(), n_steps=32, step_size=1e30, seed=0)
    assert doubts(model) == ["most steps of the actor were skipped"]


def test_what_one_worker_process_has_seen_counts_for_all():
    class Lucky(Probe):
        def reset(self, *, seed=None, options=None):
            self.reward = (lambda *_, luck=seed % 2: float(luck)) if seed is not None else self.reward
            return super().reset(seed=seed)

    def model(make):
        return A3C("MlpPolicy", make, n_workers=2, n_steps=16, seed=0)

    assert doubts(model(lambda: Probe(reward=lambda *_: 0.0)), 512) == ["every reward was 0"]
    assert doubts(model(lambda: Lucky(ending="truncated")), 512) == []
