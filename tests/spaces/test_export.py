"""Exported graphs of spaces that have parts, and of the distribution."""

import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces

from sb3_ac_family import NPG, MCControl, MCPrediction, PathwisePG
from sb3_ac_family.maths.arrays import leaves, map_arrays, on_host
from tests.networks import randomize
from tests.spaces.tasks import HYBRID, MIXED, NESTED, VECTOR, MaskInObservation, Sampled


def batch_of(model):
    return map_arrays(lambda part: part[:5, 0].copy(), model.trajectory.all_observations)


def trained(env, policy="MultiInputPolicy", **options):
    model = NPG(policy, env, n_steps=16, seed=0, policy_kwargs=options).learn(16)
    randomize(model.policy, 0.1)
    return model


def exported(model, path, *inputs, **named):
    model.export(path / "policy.pt2", distribution=True)
    tensors, keywords = map_arrays(th.as_tensor, (inputs, named))
    with th.no_grad():
        return on_host(th.export.load(path / "policy.pt2").module()(*tensors, **keywords))


def test_onnx_takes_sets_and_gives_each_part_and_what_is_needed_to_sample(tmp_path):
    model = trained(Sampled(NESTED, HYBRID), critic_only=["robot/joints"])
    model.export(tmp_path / "policy.onnx", distribution=True)
    session, batch = onnxruntime.InferenceSession(tmp_path / "policy.onnx"), batch_of(model)
    del batch["robot/joints"]
    assert {own.name for own in session.get_inputs()} == batch.keys()
    found = dict(zip([own.name for own in session.get_outputs()], session.run(None, batch), strict=True))
    actions, _ = model.predict(batch, deterministic=True)
    np.testing.assert_array_equal(found["action/mode"], actions["mode"])
    np.testing.assert_allclose(found["action/power"], actions["power"], rtol=1e-4)
    np.testing.assert_allclose(found["probabilities/mode"], model.action_probabilities(batch), atol=1e-5)
    samples = model.predict(map_arrays(lambda part: part[[0] * 4000], batch))[0]["power"]
    drawn = np.random.default_rng(0).normal(found["mean/power"][0], found["std/power"][0], 4000).clip(0, 50)
    np.testing.assert_allclose(*np.quantile([samples.ravel(), drawn], [0.25, 0.5, 0.75], axis=1).T, atol=1.5)


def test_the_graph_keeps_to_the_mask_in_the_observation_and_has_memory(tmp_path):
    env = MaskInObservation(
        HYBRID, spaces.Dict(mode=spaces.MultiBinary(3)), lambda own: {"mode": own}, lambda a: a["mode"]
    )
    model = trained(env, "MultiInputLstmPolicy")
    batch, state = batch_of(model), np.ones((1, 5, 32), np.float32)
    actions, h, _, named = exported(model, tmp_path, batch, state_h=state, state_c=state)
    wanted, (wanted_h, _) = model.predict(batch, (state, state), deterministic=True)
    np.testing.assert_array_equal(actions["mode"], wanted["mode"])
    np.testing.assert_allclose(h, wanted_h, atol=1e-5)
    np.testing.assert_array_equal(named["probabilities/mode"] > 0, batch["action_mask/mode"] != 0)


@pytest.mark.parametrize("space", [spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3])])
def test_the_probabilities_are_laid_out_like_a_mask(space, tmp_path):
    model = trained(Sampled(VECTOR, space), "MlpPolicy")
    _, named = exported(model, tmp_path, batch := batch_of(model))
    np.testing.assert_allclose(named["probabilities"], model.action_probabilities(batch), atol=1e-6)


@pytest.mark.parametrize("kind", [MCControl, MCPrediction])
def test_a_table_gives_its_probabilities(kind, tmp_path):
    env = Sampled(spaces.Discrete(50), spaces.Tuple([spaces.Discrete(2), spaces.Discrete(2, start=7)]))
    options = {"target_policy": np.tile([0.1, 0.2, 0.3, 0.4], (50, 1))} if kind is MCPrediction else {}
    model, states = kind("TabularPolicy", env, seed=0, **options).learn(200), np.arange(50)
    actions, named = exported(model, tmp_path, states)
    np.testing.assert_array_equal(leaves(actions), leaves(model.predict(states, deterministic=True)[0].parts))
    np.testing.assert_allclose(named["probabilities"], model.action_probabilities(states), atol=1e-6)


@pytest.mark.parametrize("stochastic", [True, False])
def test_a_squashed_actor_gives_its_normal_before_the_tanh(stochastic, tmp_path):
    model = PathwisePG("MlpPolicy", Sampled(VECTOR, spaces.Box(0, 2, (1,))), stochastic_actor=stochastic, seed=0)
    randomize(model.actor, 0.05)
    _, named = exported(model, tmp_path, batch := np.ones((4000, *VECTOR.shape), np.float32))
    drawn = 1 + np.tanh(np.random.default_rng(0).normal(named["mean_before_tanh"], named["std_before_tanh"]))
    np.testing.assert_allclose(*np.quantile([model.predict(batch)[0], drawn], [0.25, 0.75], axis=(1, 2)).T, atol=0.07)


def test_whole_numbers_in_a_box_have_no_mean_and_std(tmp_path):
    with pytest.raises(ValueError, match="no Box of whole numbers"):
        trained(Sampled(VECTOR, MIXED), "MlpPolicy").export(tmp_path / "policy.pt2", distribution=True)
