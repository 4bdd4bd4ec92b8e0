"""Files that released versions wrote."""

import json

import numpy as np
import pytest

from sb3_ac_family import NPG, PathwisePG
from sb3_ac_family.files.archive import FORMAT_VERSION
from tests.probes import same, weights
from tests.saved.write import CLASSES, FOLDER, describe, env_id

MODELS = sorted(FOLDER.glob("*/*.zip"))
COMPUTED = ("cumulative_weights", "q_standard_errors")
SOLVED = ("state_values", "q_values", "q_standard_errors")


def test_every_class_has_a_file_in_the_present_format():
    assert {path.stem for path in FOLDER.glob(f"format_{FORMAT_VERSION}_json/*.zip")} == CLASSES.keys()


@pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_model_opens_whole_and_goes_on_learning(path):
    model = CLASSES[path.stem].load(path, env=env_id(path.stem))
    now, record = describe(model), json.loads(path.with_suffix(".json").read_text())
    if record.pop("std_damping", 0):
        assert model.std_floor == NPG.settings["std_floor"].default
    for name, then in record.items():
        if name == "q_standard_errors" and path.parent.name == "format_1":
            # That release gave 0 where all returns were equal, and errors from so few episodes that they often missed.
            then = np.where(np.equal(then, 0) | np.less(record["visit_counts"], 15), np.inf, then)
        # What is computed from the file goes through exp or sqrt, whose last bit differs between processors.
        tolerance = {"atol": 1e-5 * (name == "actions"), "rtol": 1e-12 * (name in COMPUTED)}
        if name in SOLVED and "/policy/v.tails" in record:
            tolerance["rtol"] = 1e-9
        np.testing.assert_allclose(now[name], then, **tolerance, err_msg=name)
    before = weights(model)
    assert not same(weights(model.learn(600, reset_num_timesteps=False)), before)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*/PathwisePG.pkl")), ids=lambda path: path.parent.name)
def test_a_replay_buffer_opens_whole(path):
    model = PathwisePG.load(path.with_suffix(".zip"))
    model.load_replay_buffer(path)
    buffer = model.replay_buffer
    assert buffer.size() == 300
    (cos, sin, speed), torque = buffer.observations[:, 0].T, 2 * buffer.actions[:, 0, 0]
    costs = np.arctan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
    np.testing.assert_allclose(buffer.rewards[:, 0], -costs, atol=1e-4)


@pytest.mark.parametrize("folder", ["format_1", "format_2_json"])
def test_pathwise_pg_keeps_the_update_and_the_networks_of_its_release(folder):
    model = PathwisePG.load(FOLDER / folder / "PathwisePG.zip", env="Pendulum-v1")
    then = {"policy_delay": 1, "pessimism": 1, "recent_fraction": 1, "target_entropy": None, "tau": 1, "n_steps": 1}
    assert {name: getattr(model, name) for name in then} == then
    assert [type(layer).__name__ for layer in model.actor.mu] == ["Linear", "ReLU", "Linear"]
    assert not model.policy.damp_sparse


def test_weights_of_format_1_go_only_into_networks_of_their_shape():
    path = FOLDER / "format_1" / "NPG.zip"
    with pytest.raises(ValueError, match="standardize"):
        NPG("MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [4]}).set_parameters(path, exact_match=False)
    model = NPG("MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [4], "standardize": False, "layer_norm": False})
    model.set_parameters(path)
    assert same(weights(model), weights(NPG.load(path)))
