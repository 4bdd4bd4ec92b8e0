"""Nothing lost."""

import io
import json
import multiprocessing
import os
import signal
import threading
import zipfile

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import A2C

from tests.contract.case import all_cases, for_cases
from tests.probes import Probe, Recorder, same, snapshot, weights


@for_cases()
def test_a_failed_save_keeps_the_old_file(case, tmp_path, monkeypatch):
    model = case.model().learn(64)
    model.save(tmp_path / "model")
    saved = (tmp_path / "model.zip").read_bytes()

    model.unpicklable = threading.Lock()
    with pytest.raises(TypeError):
        model.save(tmp_path / "model")
    del model.unpicklable

    def full_disk(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(np.lib.format, "write_array", full_disk)
    with pytest.raises(OSError, match="No space"):
        model.save(tmp_path / "model.zip")
    assert os.listdir(tmp_path) == ["model.zip"]
    assert (tmp_path / "model.zip").read_bytes() == saved


@for_cases()
def test_everything_returns_from_a_file(case, tmp_path):
    model = case.model().learn(96)
    model.save(tmp_path / "model")
    loaded = case.algorithm.load(tmp_path / "model")
    assert same(snapshot(loaded), snapshot(model))
    assert loaded.num_timesteps == model.num_timesteps
    assert loaded._current_progress_remaining == model._current_progress_remaining
    observations = np.arange(3)
    assert same(loaded.predict(observations, deterministic=True), model.predict(observations, deterministic=True))

    for source in (str(tmp_path / "model"), model.get_parameters()):
        fresh = case.model(seed=1)
        assert not same(snapshot(fresh), snapshot(model))
        fresh.set_parameters(source)
        assert same(snapshot(fresh), snapshot(model))
    fresh.learn(64)
    assert same(snapshot(loaded), snapshot(model)), "training the copy changed the original"


@for_cases()
def test_saving_to_an_open_file(case):
    model, file = case.model(), io.BytesIO()
    model.save(file)
    assert same(snapshot(case.algorithm.load(file)), snapshot(model))


@for_cases()
@pytest.mark.parametrize("n_envs", [1, 2])
def test_load_and_continue(case, n_envs, tmp_path):
    def recorder():
        return Recorder(lambda callback: int(callback.locals["new_obs"][0]))

    first, second = recorder(), recorder()
    model = case.model().learn(96, first)
    model.save(tmp_path / "model")
    loaded = case.algorithm.load(tmp_path / "model", case.envs(n_envs))
    loaded.learn(192, second, reset_num_timesteps=False)
    assert loaded.num_timesteps >= model.num_timesteps + 192
    assert not same(weights(loaded), weights(model))
    assert first.seen[:30] != second.seen[:30]


@for_cases()
def test_the_file_of_another_algorithm_is_refused(case, tmp_path):
    other = next((other for other in all_cases() if other.algorithm is not case.algorithm), None)
    name = case.algorithm.__name__
    if other:
        other.model().save(tmp_path / "other")
        for read in (case.algorithm.load, case.model().set_parameters):
            with pytest.raises(ValueError, match=f"{other.algorithm.__name__}, not by {name}"):
                read(tmp_path / "other")
    A2C("MlpPolicy", Probe(), device="cpu").save(tmp_path / "a2c")
    with pytest.raises(ValueError, match=f"A2C.*{name}"):
        case.algorithm.load(tmp_path / "a2c")


@for_cases()
def test_a_later_format_is_refused(case, tmp_path):
    case.model().save(tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "model.zip") as old, zipfile.ZipFile(tmp_path / "later.zip", "w") as new:
        data = json.loads(old.read("data"))
        assert (data["algorithm_name"], data["format_version"]) == (case.algorithm.__name__, 3)
        new.writestr("data", json.dumps(data | {"format_version": 99}))
    with pytest.raises(ValueError, match=r"version 99.*version 3"):
        case.algorithm.load(tmp_path / "later")


@for_cases()
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_reward_is_never_learned_from(case, bad):
    model = case.model(case.env(reward=lambda *_: bad))
    before = weights(model)
    with pytest.raises(ValueError, match="reward"):
        model.learn(96)
    assert same(weights(model), before)


class Poisoned(Probe):
    def observe(self):
        return super().observe() * (np.nan if self.time == 1 else 1)


@for_cases(lambda case: case.has_networks)
@pytest.mark.parametrize("length", [1, 4], ids=["at a time limit", "within an episode"])
def test_a_bad_observation_is_never_learned_from(case, length):
    model = case.model(case.env(spaces.Box(-1, 1, (2,)), kind=Poisoned, length=length, ending="truncated"))
    before = weights(model)
    with pytest.raises(ValueError, match="observation"):
        model.learn(96)
    assert same(weights(model), before)


@for_cases()
def test_ctrl_c_leaves_a_model_that_saves_and_continues(case, tmp_path):
    children = set(multiprocessing.active_children())
    model = case.model()
    with pytest.raises(KeyboardInterrupt):
        model.learn(10**9, Recorder(lambda callback: callback.n_calls == 70 and signal.raise_signal(signal.SIGINT)))
    assert set(multiprocessing.active_children()) <= children
    model.save(tmp_path / "model")
    assert same(snapshot(case.algorithm.load(tmp_path / "model")), snapshot(model))
    assert model.learn(64, reset_num_timesteps=False).num_timesteps >= 70 + 64
