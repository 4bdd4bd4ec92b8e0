"""What opens with no flag, and what needs one."""

import subprocess
import sys
from collections import deque
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.save_util import save_to_pkl
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_ac_family import NPG, REINFORCE, MCPrediction, PathwisePG
from sb3_ac_family.files import known
from sb3_ac_family.files.schedules import tabulate
from sb3_ac_family.files.values import Decoder, Encoder
from tests.files.test_safe import FORMAT_1, edited, pickled
from tests.probes import Probe, same, snapshot

NUMBERS = arrays.arrays(
    st.sampled_from([bool, "i1", "u8", "f2", "f4", ">f8"]), arrays.array_shapes(min_dims=0, min_side=0, max_side=4)
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | NUMBERS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from([":type:", "a", 1, (2, 3)]), inner)
    ),
)


@given(VALUES)
def test_plain_values_come_back_from_json_and_from_a_pickle(value):
    encode = Encoder()
    node, decode = encode(value), Decoder(encode.arrays.__getitem__, False, {})
    assert ":serialized:" not in str(node)
    assert repr(decode(node)) == repr(value)
    assert same(decode(pickled(value)), value)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-np.inf, 3, (2, 20), np.float64),
        spaces.Box(0, 1, (2,), bool),
        spaces.Dict([("z", spaces.Discrete(3, start=-1)), ("a", spaces.MultiBinary([2, 2]))]),
        spaces.Tuple([spaces.MultiDiscrete([[2, 3]], np.int8, start=[[1, -1]]), spaces.MultiBinary(3)]),
    ],
    ids=str,
)
def test_spaces(space):
    encode = Encoder()
    for node in (encode(space), pickled(space)):
        found = Decoder(encode.arrays.__getitem__, False, {})(node)
        assert (found, repr(found)) == (space, repr(space))


@pytest.mark.parametrize(
    "schedule", [lambda p: 0.1 * p, lambda p: 0.1 if p > 1 / 3 else 0.01, lambda p: 0.1 * p**0.5, lambda p: 1 / p]
)
def test_a_table_follows_its_function(schedule):
    table, points = tabulate(schedule, [0.123]), np.linspace(0.01, 1, 9973)
    np.testing.assert_allclose(list(map(table, points)), list(map(schedule, points)), rtol=2e-3)
    assert table(0.123) == schedule(0.123)


def test_ordinary_choices_need_no_flag(tmp_path):
    class Own(FlattenExtractor): ...

    options = {"activation_fn": th.nn.ELU, "optimizer_class": RMSpropTFLike, "features_extractor_class": Own}
    model = REINFORCE(
        "MlpPolicy", Probe(), n_steps=8, learning_rate=lambda p: 0.01 * p**2, ent_coef="lin_0.1", policy_kwargs=options
    )
    model.notes = {"folder": Path("runs"), "seen": {1, 2}, "recent": deque([np.float32(1)], 5)}
    model.learn(16).save(tmp_path / "model")
    loaded = REINFORCE.load(tmp_path / "model")
    assert (loaded.policy_kwargs, loaded.notes, loaded.ent_coef(0.5)) == (options, model.notes, 0.05)
    assert loaded.lr_schedule(0.3) == pytest.approx(0.0009, rel=1e-4)
    assert same(snapshot(loaded), snapshot(model))
    model.lr_schedule = lambda p: 0.5 * p
    model.save(tmp_path / "model")
    assert REINFORCE.load(tmp_path / "model").lr_schedule(0.5) == 0.25

    MCPrediction("TabularPolicy", Probe(), target_policy=lambda state: state % 2).save(tmp_path / "table")
    assert MCPrediction.load(tmp_path / "table").predict(np.arange(3))[0].tolist() == [0, 1, 0]


def test_noise_and_her_need_no_flag_in_either_format(tmp_path):
    def env():
        return gym.wrappers.TimeLimit(BitFlippingEnv(3, continuous=True, max_steps=3), 3)

    noise, options = (
        OrnsteinUhlenbeckActionNoise(np.zeros(3), np.ones(3)),
        {"goal_selection_strategy": "final", "copy_info_dict": True},
    )
    model = PathwisePG(
        "MultiInputPolicy",
        env(),
        action_noise=noise,
        replay_buffer_class=HerReplayBuffer,
        replay_buffer_kwargs=options,
        buffer_size=50,
    )
    model.learn(20).save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "new")
    save_to_pkl(tmp_path / "old", model.replay_buffer)
    for file, name in (
        (tmp_path / "model", "new"),
        (
            edited(tmp_path / "model.zip", action_noise=pickled(noise), replay_buffer_class=pickled(HerReplayBuffer)),
            "old",
        ),
    ):
        loaded = PathwisePG.load(file, env())
        loaded.load_replay_buffer(tmp_path / name)
        assert same(vars(loaded.action_noise), vars(noise))
        assert same(loaded.replay_buffer.infos[:18].tolist(), model.replay_buffer.infos[:18].tolist())
        assert loaded.replay_buffer.goal_selection_strategy == model.replay_buffer.goal_selection_strategy
        loaded.train(1)


def test_what_is_code_is_kept_for_those_who_trust_it(tmp_path):
    leaky = partial(th.nn.LeakyReLU, 0.3)
    NPG("MlpPolicy", Probe(), policy_kwargs={"activation_fn": leaky}).save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"'policy_kwargs'.*custom_objects.*trusted=True"):
        NPG.load(tmp_path / "model")
    for way in ({"trusted": True}, {"custom_objects": {"activation_fn": leaky}}):
        assert NPG.load(tmp_path / "model", **way).policy.mlp_extractor.policy_net[1].negative_slope == 0.3

    def old():
        return edited(FORMAT_1 / "NPG.zip", learning_rate=pickled(lambda p: 0.5 * p))

    with pytest.raises(ValueError, match=r"'learning_rate'.*trusted=True"):
        NPG.load(old())
    assert NPG.load(old(), trusted=True).lr_schedule(0.5) == 0.25


def test_a_class_from_a_script(tmp_path):
    script = (
        "import torch, sb3_ac_family\nclass Bend(torch.nn.Tanh): ...\n"
        "sb3_ac_family.NPG('MlpPolicy', 'CartPole-v1', policy_kwargs={'activation_fn': Bend}).save('model')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    with pytest.raises(ValueError, match=r"__main__\.Bend.*custom_objects"):
        NPG.load(tmp_path / "model")
    assert NPG.load(tmp_path / "model", custom_objects={"Bend": th.nn.ELU}).policy.activation_fn is th.nn.ELU
    mine = type("Bend", (th.nn.Tanh,), {"__module__": "my_layers"})
    assert NPG.load(tmp_path / "model").policy.activation_fn is mine


def test_classes_that_one_function_made_are_told_apart(tmp_path):
    def leaky(slope):
        class Leaky(th.nn.LeakyReLU):
            def __init__(self):
                super().__init__(slope)

        return Leaky

    kinds = [leaky(0.1), leaky(0.5)]
    NPG("MlpPolicy", Probe(), policy_kwargs={"activation_fn": kinds[0]}).save(tmp_path / "model")
    assert NPG.load(tmp_path / "model").policy.activation_fn is kinds[0]
    known._TOKENS.clear()  # As in another process.
    with pytest.raises(ValueError, match="has made several"):
        NPG.load(tmp_path / "model")
    assert NPG.load(tmp_path / "model", trusted=True).policy.activation_fn().negative_slope == 0.1


def test_schedules_with_state_or_with_no_last_value(tmp_path):
    class Decay:
        rate = 1e-3

        def __call__(self, progress):
            self.rate *= 0.99
            return self.rate

    model = NPG("MlpPolicy", Probe(), learning_rate=Decay(), target_kl=lambda p: [0.03, 0.01][int(2 * (1 - p))])
    before = model.learning_rate.rate
    model.save(tmp_path / "model", exclude=["policy_kwargs"])
    assert model.learning_rate.rate == before
    with pytest.raises(ValueError, match=r"'learning_rate'.*trusted=True"):
        NPG.load(tmp_path / "model")
    loaded = NPG.load(tmp_path / "model", trusted=True, custom_objects={"gamma": 0.5})
    assert (type(loaded.learning_rate), loaded.target_kl(0.7), loaded.target_kl(0.1)) == (Decay, 0.03, 0.01)


def test_a_pickled_image_with_its_axes_moved():
    image = np.arange(24, dtype=np.uint8).reshape(1, 2, 4, 3).transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(Decoder(None, False, {})(pickled(image)), image)
