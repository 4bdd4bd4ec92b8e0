"""ONNX Runtime and `torch.export.load` give `predict`'s actions, from the env's raw observations."""

import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_ac_family import NPG, FourierBasis, TileCoding
from sb3_ac_family.export import writing
from sb3_ac_family.maths.arrays import take
from tests.contract.case import case_of
from tests.masks.tasks import Masked, group_sizes
from tests.networks import ACTION_KINDS, randomize
from tests.probes import Probe

RAW, IMAGE = spaces.Box(100, 300, (3,), np.float64), spaces.Box(0, 255, (6, 6, 3), np.uint8)
CELLS = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([[2, 3]])])
PARTS = spaces.Dict(action=spaces.MultiBinary(2), view=IMAGE, position=RAW, level=spaces.Box(0, 1, ()))
DISCRETE, BOX = ACTION_KINDS["Discrete"], ACTION_KINDS["Box"]
MODELS = {
    "gsde": ("NPG", RAW, BOX, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
    "normalized_memory_masks": (
        "NPG",
        PARTS,
        ACTION_KINDS["MultiDiscrete"],
        {"policy": "MultiInputLstmPolicy", "policy_kwargs": {"n_lstm_layers": 2}},
    ),
    "bits_masks": ("REINFORCE", CELLS, ACTION_KINDS["MultiBinary"], {}),
    "whole_numbers": (
        "QActorCritic",
        RAW,
        spaces.Box(-3, 3, (2,), np.int16),
        {"policy_kwargs": {"features_extractor_class": FourierBasis}},
    ),
    "tiles": (
        "TDLambdaActorCritic",
        RAW,
        BOX,
        {"policy_kwargs": {"features_extractor_class": TileCoding, "net_arch": []}},
    ),
    "image": ("A3C", IMAGE, DISCRETE, {"policy": "CnnPolicy"}),
    "normalized_stacked": ("PathwisePG", RAW, BOX, {}),
    "control": ("MCControl", CELLS, DISCRETE, {}),
    "starts": ("MCExploringStarts", spaces.MultiBinary(4), DISCRETE, {}),
    "untried_masks": ("OffPolicyMCControl", spaces.Discrete(30, start=2), DISCRETE, {}),
    "given_masks": (
        "MCPrediction",
        spaces.Dict(b=spaces.Discrete(2), a=spaces.Discrete(3)),
        DISCRETE,
        {"target_policy": lambda s: np.roll([0.2, 0.3, 0.5], s["a"])},
    ),
    "given": ("OffPolicyMCPrediction", spaces.Discrete(3), DISCRETE, {"target_policy": [1, -1, 0]}),
}


def prepare(name, folder):
    """Returns what `predict` gives, by batch size."""
    kind, space, actions, options = MODELS[name]
    case, rng, expected, inputs = case_of(kind), np.random.default_rng(0), {}, {}
    env = make_vec_env(lambda: case.adapt((Masked if "masks" in name else lambda env: env)(Probe(space, actions))))
    if "normalized" in name:
        env = normalizer = VecNormalize(env, clip_obs=1.5, norm_obs_keys=["position"] if space is PARTS else None)
    model = case.model(VecFrameStack(env, 2) if "stacked" in name else env, **options).learn(40)
    randomize(model.policy, 0.2)
    if "Control" in kind or "Starts" in kind:
        model.q_values[:] = rng.integers(-2, 1, model.q_values.shape)  # With ties.
    model.save(file := io.BytesIO())
    file.seek(0)
    for suffix in ("onnx", "pt2"):  # A model that is loaded with no env still knows its wrappers.
        (model if suffix == "onnx" else type(model).load(file)).export(folder / f"{name}.{suffix}")
    for size in (1, 50):
        batches = batch_space(space, size)
        batches.seed(0)
        raw = seen = batches.sample()
        if isinstance(raw, dict):  # torch 2.8 takes the keys only in the space's order.
            raw = {key: raw[key] for key in space}
        if "normalized" in name:
            seen = normalizer.normalize_obs(raw)
        if "stacked" in name:
            raw, seen = (np.concatenate([part, take(part, slice(None, None, -1))], axis=1) for part in (raw, seen))
        named = {}
        if "masks" in name:
            named["action_masks"] = np.concatenate(
                [np.arange(n) != rng.integers(n + 1, size=(size, 1)) for n in group_sizes(actions)], axis=1
            )
        state = tuple(rng.normal(size=(2, 2, size, 32)).astype(np.float32)) if "memory" in name else None
        found, following = model.predict(seen, state, deterministic=True, **named)
        named |= dict(zip(("state_h", "state_c"), state or (), strict=False))
        flat = (
            {"observation": raw}
            if isinstance(raw, np.ndarray)
            else dict(enumerate(raw))
            if isinstance(raw, tuple)
            else raw
        )
        flat = {f"observation_{key}" if key in (0, 1, "action") else key: part for key, part in flat.items()}
        expected[size], inputs[size] = [found, *(following or ())], (raw, named, flat)
    (folder / f"{name}.inputs").write_bytes(pickle.dumps(inputs))
    return expected


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    expected = {name: prepare(name, folder) for name in MODELS}
    subprocess.run([sys.executable, Path(__file__).with_name("run_exported.py"), folder], check=True)
    return expected, pickle.loads((folder / "results").read_bytes())


@pytest.mark.parametrize("runtime", ["onnx", "pt2"])
@pytest.mark.parametrize("name", MODELS)
def test_the_actions_are_predicts(name, runtime, outcomes):
    expected, results = outcomes[0][name], outcomes[1]
    assert len(np.unique(expected[50][0], axis=0)) > 1, "a constant policy would show nothing"
    for size, arrays in expected.items():
        for found, wanted in zip(results[name, runtime, size], arrays, strict=True):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
            np.testing.assert_allclose(found, wanted, atol=2e-4)


def test_refusals(tmp_path, monkeypatch):
    model = case_of("MCControl").model()
    with pytest.raises(ValueError, match=r"\.onnx or \.pt2"):
        model.export(tmp_path / "policy.zip")
    first_release = NPG.load(
        Path(__file__).parents[1] / "saved" / "format_1" / "NPG.zip",
        custom_objects={"_last_original_obs": np.zeros((1, 3))},
    )
    with pytest.raises(ValueError, match="may have learned under VecNormalize"):
        first_release.export(tmp_path / "policy.pt2")
    monkeypatch.setattr(writing, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"sb3-ac-family\[onnx\]"):
        model.export(tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())
