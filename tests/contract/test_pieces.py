"""`learn` in a loop of short calls is one run for the default schedules, and many runs for a user's."""

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.callbacks import CheckpointCallback, ConvertCallback
from stable_baselines3.common.utils import LinearSchedule

from sb3_ac_family import A3C, NPG, REINFORCE, MCControl, PathwisePG, QActorCritic
from tests.probes import Probe, Recorder

FALLING = pytest.mark.parametrize("algorithm", [NPG, REINFORCE, QActorCritic, A3C, PathwisePG])


def build(algorithm, **options):
    if algorithm is PathwisePG:
        return algorithm("MlpPolicy", Probe(action_space=spaces.Box(-1, 1, (1,))), train_freq=8, seed=0, **options)
    return algorithm("MlpPolicy", Probe(), n_steps=8, policy_kwargs={"net_arch": []}, seed=0, **options)


def rates(model, *budgets, reset=False, also=()):
    """The value of the falling setting in each rollout."""
    recorder = Recorder(lambda _: model.value_of(model.target_kl if isinstance(model, NPG) else model.lr_schedule))
    for budget in budgets:
        model.learn(budget, [recorder, *also], reset_num_timesteps=reset)
    return recorder.seen[::8]


@FALLING
@pytest.mark.parametrize("reset", [False, True])
def test_pieces_follow_the_schedule_of_the_whole(algorithm, reset, monkeypatch):
    monkeypatch.setattr(algorithm, "_default_budget", lambda _: 96)
    whole, pieces = rates(build(algorithm), 96), rates(build(algorithm), *[8] * 24, reset=reset)
    assert pieces[:8] == pytest.approx(whole[:8])
    assert pieces[8:] == pytest.approx([whole[8]] * 16), "from two thirds on, the end keeps its distance"


@FALLING
def test_an_infinite_budget_follows_the_schedule_of_pieces(algorithm, monkeypatch):
    monkeypatch.setattr(algorithm, "_default_budget", lambda _: 96)
    model, pieces = build(algorithm), rates(build(algorithm), *[8] * 12)
    endless = rates(model, np.inf, also=[ConvertCallback(lambda *_: model.num_timesteps < 96)])
    assert endless == pytest.approx(pieces)


def test_the_units_of_pathwise_pg_follow_the_data_from_the_start_of_a_new_run(monkeypatch):
    monkeypatch.setattr(PathwisePG, "_default_budget", lambda _: 240)
    model, seen = build(PathwisePG, learning_starts=8, batch_size=8).learn(480), []
    monkeypatch.setattr(model.policy, "follow_observations", lambda rows, **_: seen.append(len(rows)))
    model.learn(240)
    assert seen


@pytest.mark.parametrize(
    ("algorithm", "change"),
    [
        (PathwisePG, {"target_update_interval": 100}),
        (PathwisePG, {"tau": 1}),
        (PathwisePG, {"gradient_steps": 3}),
        (NPG, {"n_steps": 32_768}),
    ],
)
def test_defaults_follow_a_setting_however_it_is_given(algorithm, change, tmp_path):
    built, assigned = (algorithm("MlpPolicy", "Pendulum-v1", **own) for own in (change, {}))
    assigned.save(tmp_path / "model")
    setattr(assigned, *next(iter(change.items())))
    for model in (assigned, algorithm.load(tmp_path / "model", **change)):
        for name in built._automatic:
            assert repr(getattr(model, name)) == repr(getattr(built, name)), name


@FALLING
def test_a_whole_new_budget_starts_the_schedule_again(algorithm, monkeypatch):
    monkeypatch.setattr(algorithm, "_default_budget", lambda _: 32)
    model = build(algorithm)
    assert rates(model, 32, reset=True) == rates(model, 32, reset=True)


@FALLING
def test_a_users_schedule_goes_by_each_call_as_in_sb3(algorithm):
    options = {"target_kl" if algorithm is NPG else "learning_rate": LinearSchedule(0.004, 0.0, 1.0)}
    assert rates(build(algorithm, **options), 16, 16) == pytest.approx([0.004, 0.002, 0.002, 0.001])
    assert rates(build(algorithm, **options), 16, 16, reset=True) == pytest.approx([0.004, 0.002] * 2)


@FALLING
@pytest.mark.parametrize("earlier", [(), (16,)])
def test_the_rest_of_a_budget_goes_on_along_the_same_line(algorithm, earlier, tmp_path):
    model = build(algorithm)
    rates(model, *earlier, reset=True)
    expected = rates(model, 48, reset=True, also=[CheckpointCallback(20, str(tmp_path), "run")])
    loaded = algorithm.load(tmp_path / "run_40_steps", model.env, force_reset=False)
    assert rates(loaded, 8) == expected[5:]


@pytest.mark.parametrize(("options", "expected"), [({}, 0.05), ({"exploration_fraction": 0.2}, 1.0)])
def test_a_short_call_raises_only_a_users_epsilon_again(options, expected):
    model = MCControl("TabularPolicy", Probe(), n_steps=8, **options).learn(40)
    model.learn(40, recorder := Recorder(lambda _: model.exploration_rate))
    assert recorder.seen[0] == expected


@pytest.mark.parametrize("reset", [False, True])
def test_pieces_make_up_the_whole_warm_up_of_pathwise_pg(reset):
    env = Probe(action_space=spaces.Box(-1, 1, (2,)))
    model = PathwisePG("MlpPolicy", env, train_freq=100, gradient_steps=1, stochastic_actor=False, noise_std=0, seed=0)
    for _ in range(5):
        model.learn(1200, reset_num_timesteps=reset)
    spreads = [np.std(env.actions[span], axis=0).max() for span in (slice(1200, 2400), slice(5001, None))]
    assert spreads[0] == pytest.approx(3**-0.5, rel=0.1)
    assert spreads[1] < 0.3
