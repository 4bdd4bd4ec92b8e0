"""Policies with memory, and small grids, as users meet them."""

import copy
import pickle

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_with_masks
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.cue import Cue
from sb3_ac_family import A3C, NPG, REINFORCE, PathwisePG, QActorCritic, TDLambdaActorCritic, with_masks
from sb3_ac_family.nets.grids import SmallCNN
from sb3_ac_family.parallel.envs import make_envs
from tests.networks import VECTOR, randomize
from tests.parallel.helpers import Watcher
from tests.probes import Probe, same, snapshot

each_class = pytest.mark.parametrize("kind", [NPG, REINFORCE, QActorCritic, A3C])
MINIGRID, MINATAR = spaces.Box(0, 255, (7, 7, 3), np.uint8), spaces.Box(0, 1, (10, 10, 4), bool)


@each_class
def test_a_cue_is_remembered_under_masks(kind):
    options = {"n_steps": 64} | ({} if kind is NPG else {"learning_rate": 0.01})
    env = make_envs([lambda: Cue(3)] * 2, in_processes=kind is A3C)
    model = kind("MlpLstmPolicy", env, seed=0, **options).learn(12_000)
    assert evaluate_policy(model, with_masks(Cue(3)), 30)[0] == 1
    assert evaluate_with_masks(model, make_vec_env(lambda: Cue(3), 3), 30)[0] == 1


def test_predict_follows_sb3_contribs_convention():
    model = NPG("MlpLstmPolicy", Probe(VECTOR, spaces.Box(-9, 9, (2,))), policy_kwargs={"n_lstm_layers": 2})
    randomize(model.policy)
    ours = theirs = None
    for starts in ([True, True], [False, False], [True, False], [False, False]):
        observations = np.random.default_rng(sum(starts)).normal(size=(2, 3)).astype(np.float32)
        actions, ours = model.predict(observations, ours, np.array(starts), deterministic=True)
        expected, theirs = RecurrentActorCriticPolicy.predict.__get__(Plain(model.policy))(
            observations, theirs, np.array(starts), True
        )
        np.testing.assert_allclose(actions, expected, atol=1e-4)
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert model.predict(observations[0])[0].shape == (2,)
    with pytest.raises(ValueError, match="state must be"):
        model.predict(observations[0], ours)


class Plain:
    """Lets sb3-contrib's own method run on one of this package's policies."""

    def __init__(self, policy):
        self.policy = policy

    def __getattr__(self, name):
        return getattr(self.policy, name)


@each_class
@pytest.mark.parametrize(
    ("policy", "space"),
    [
        ("MlpLstmPolicy", spaces.MultiDiscrete([2, 3])),
        (RecurrentActorCriticPolicy, spaces.Tuple([spaces.Discrete(3), VECTOR])),
        ("CnnLstmPolicy", MINIGRID),
        ("MultiInputLstmPolicy", spaces.Dict(view=MINIGRID, position=VECTOR)),
    ],
)
def test_saving_copying_and_continuing(kind, policy, space, tmp_path):
    model = kind(policy, Probe(space, length=5), n_steps=6, seed=0, policy_kwargs={"lstm_hidden_size": 4}).learn(12)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    loaded, observation = kind.load(tmp_path / "model", Probe(space)), model.env.reset()
    assert same(snapshot(loaded), snapshot(model))
    alone = type(model.policy).load(tmp_path / "policy")
    assert same(alone.action_probabilities(observation), model.action_probabilities(observation))
    assert not same(snapshot(loaded.learn(12)), snapshot(model))
    twins = (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)))
    first, *others = (snapshot(twin.learn(12, reset_num_timesteps=False)) for twin in twins)
    assert all(same(first, other) for other in others)


def test_a3cs_callbacks_see_the_values_of_the_workers_states():
    steps = Watcher(
        lambda callback: (callback.locals["values"].shape, callback.model.rollout_buffer.notes["memory"].any())
    )
    A3C("MlpLstmPolicy", Cue, n_workers=2, n_steps=8).learn(200, steps)
    assert set(steps.seen) == {((2, 1), True)}


def test_refusals():
    class Own(RecurrentActorCriticPolicy):
        def get_distribution(self, *arguments):
            return super().get_distribution(*arguments)

    for kind in (TDLambdaActorCritic, PathwisePG):
        with pytest.raises(ValueError, match=f"{kind.__name__} cannot train MlpLstmPolicy"):
            kind("MlpLstmPolicy", "Pendulum-v1")
    with pytest.raises(ValueError, match=r"Own\.get_distribution is overridden"):
        NPG(Own, "CartPole-v1").learn(1)
    with pytest.raises(ValueError, match="use_sde"):
        NPG("MlpLstmPolicy", "Pendulum-v1", use_sde=True)
    with pytest.raises(ValueError, match="no memory"):
        NPG("MlpLstmPolicy", "Pendulum-v1", kfac=True)


@pytest.mark.parametrize(
    ("space", "channels"),
    [
        (MINIGRID, 3),
        (MINATAR, 4),
        (spaces.Box(0, 1, (10, 10, 10), bool), 10),
        (spaces.Box(0, 255, (3, 32, 30), np.uint8), 3),
        (spaces.Box(0, 1, (2, 2, 5)), 5),
    ],
)
def test_a_small_grid_gets_a_convolution(space, channels):
    model = NPG("CnnPolicy", Probe(space), n_steps=8).learn(1)
    assert next(part for part in model.policy.modules() if isinstance(part, th.nn.Conv2d)).in_channels == channels
    assert model.predict(space.sample())[0].shape == ()


def test_weights_from_before_the_grids_had_layer_norm_keep_their_network():
    earlier = SmallCNN(MINATAR, layer_norm=False)
    weights, images = earlier.state_dict(), th.rand(3, 10, 10, 4).round()
    del weights["has_layer_norm"]
    loaded, new = SmallCNN(MINATAR), SmallCNN(MINATAR)
    loaded.load_state_dict(weights)
    assert th.equal(loaded(images), earlier.layers(images.permute(0, 3, 1, 2)))
    new.load_state_dict(loaded.state_dict())
    assert th.equal(new(images), loaded(images))


def test_a_ball_counts_as_much_as_a_wall_and_a_gauge_keeps_its_level():
    network, seen, images = SmallCNN(MINATAR), [], th.zeros(2, 10, 10, 4)
    images[:, 3, 3, 0], images[:, 0, :, 1], images[0, ..., 2], images[1, ..., 2] = 1, 1, 0.2, 1
    network.layers[0].register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    features = network(images)
    np.testing.assert_allclose(seen[0].square().mean((2, 3)).sqrt(), [[1, 1, 0.2, 0], [1, 1, 1, 0]], atol=1e-3)
    assert (features[0] - features[1]).abs().max() > 0.1


def test_codes_in_a_grid_of_bytes_are_learned_from():
    class Codes(Probe):
        def observe(self):
            self.observation = np.ones((7, 7, 3), np.uint8)
            self.observation[3, 3, 0] += self.np_random.integers(2)
            return self.observation

    env = Codes(MINIGRID, reward=lambda view, action: float(view[3, 3, 0] - 1 == action), length=1)
    model = NPG("CnnPolicy", env, n_steps=128, seed=0, n_critic_updates=1).learn(1500)
    assert evaluate_policy(model, model.get_env(), 30)[0] == 1
