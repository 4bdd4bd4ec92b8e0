"""Nested observations, sets, parts for the critic alone, and stacks of colour frames."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ac_family import (
    A3C,
    NPG,
    REINFORCE,
    FlattenSpaces,
    MCControl,
    PathwisePG,
    QActorCritic,
    TDLambdaActorCritic,
)
from sb3_ac_family.maths.arrays import map_arrays, to_numpy
from tests.networks import both_paths, on_path, randomize
from tests.probes import same, weights
from tests.spaces.tasks import FROM_ZERO, HYBRID, NESTED, VECTOR, Sampled

TWO, REAL = spaces.Discrete(2), spaces.Box(-1, 1, (1,))
POINTS = spaces.Sequence(spaces.Box(900, 1100, (1,)), stack=True)
SHORT = {
    NPG: {"n_steps": 16},
    QActorCritic: {"n_steps": 16},
    PathwisePG: {"learning_starts": 20, "batch_size": 8, "buffer_size": 1000},
}


def short(kind, env, policy="MultiInputPolicy", **settings):
    return kind(policy, env, seed=0, **SHORT.get(kind, {}) | settings)


def greedy(model, observation):
    return spaces.flatten(model.action_space, model.predict(observation, deterministic=True)[0])


@pytest.mark.parametrize(
    ("kind", "policy"),
    [(kind, "MultiInputPolicy") for kind in (NPG, REINFORCE, QActorCritic, TDLambdaActorCritic, A3C, PathwisePG)]
    + [(NPG, "MultiInputLstmPolicy")],
)
def test_every_class_trains_saves_and_resumes_on_nested_sets(kind, policy, tmp_path):
    env = Sampled(NESTED, REAL if kind is PathwisePG else HYBRID)
    model = short(kind, env, policy).learn(32)
    model.save(tmp_path / "model")
    loaded = kind.load(tmp_path / "model", copy.deepcopy(env), force_reset=False)
    np.testing.assert_array_equal(greedy(kind.load(tmp_path / "model"), env.seen), greedy(model, env.seen))
    if kind is PathwisePG:
        loaded.replay_buffer = copy.deepcopy(model.replay_buffer)
    before = weights(model)
    assert same(
        *(weights(own.learn(300 if kind is REINFORCE else 32, reset_num_timesteps=False)) for own in (model, loaded))
    )
    assert not same(before, weights(model))


def test_the_kernels_agree_with_torch_on_sets():
    model = short(NPG, Sampled(NESTED, HYBRID)).learn(32)
    randomize(model.policy, 0.1)
    batch = map_arrays(lambda part: part[:12, 0].copy(), model.trajectory.all_observations)
    batch["jobs"][1, 1], batch["points/present"][:2] = batch["jobs"][1, 0], 0  # No entity, and two equal ones.
    batch["points/present"][1, :2] = 1
    rng, found = np.random.default_rng(0), []
    u, direction = rng.normal(size=(12, 5)), {p: rng.normal(size=p.shape) for p in model.policy.parameters()}
    for path in ("NumPy", "torch"):
        actor = on_path(path, model).policy.networks().actor
        π = actor.linearize(actor.own(batch))
        v = np.concatenate([direction[p] for p in actor.parameters], axis=None).astype(np.float32)
        vectors = (π.gradient(actor.own(np.float32(u))), π.row_gradients(actor.own(np.float32(u)))[1])
        by_weight = [dict(zip(actor.parameters, actor.split(to_numpy(own)), strict=True)) for own in vectors]
        found.append(
            [π.outputs, π.tangent(actor.own(v)), *(own[p] for own in by_weight for p in direction if p in own)]
        )
    for ours, theirs in zip(*found, strict=True):
        np.testing.assert_allclose(ours, to_numpy(theirs), rtol=2e-3, atol=2e-3)


@both_paths
def test_order_and_padding_change_nothing(path):
    model = on_path(path, short(NPG, Sampled(POINTS, REAL), "MlpPolicy")).learn(32)
    randomize(model.policy, 0.05)
    points = np.float32([[950], [1010], [1090]])
    wanted = greedy(model, points)
    assert greedy(model, points[::-1]) == pytest.approx(wanted, abs=1e-6)
    rows, present = np.full((100, 1), 7e3, np.float32), np.zeros(100, np.int8)
    for length in (64, 100):
        rows[[5, 20, 40]], present[[5, 20, 40]] = points, 1
        flat = {"entities": rows[:length], "entities/present": present[:length]}
        assert greedy(model, flat) == pytest.approx(wanted, abs=1e-6)
    assert abs(greedy(model, points[:2]) - wanted) > 1e-4
    assert np.isfinite(greedy(model, points[:0])).all()


def test_it_learns_from_a_set_in_raw_units_whether_it_holds_a_large_entity():
    env = Sampled(POINTS, TWO, lambda points, action: action == (points > 1050).any())
    model = NPG("MlpPolicy", env, seed=0, gamma=0).learn(10_000)
    sets = [[], [910, 990], [910, 1095], [920] * 20, [920] * 20 + [1095]]
    assert [model.predict(np.float32(own)[:, None], deterministic=True)[0] for own in sets] == [0, 0, 1, 0, 1]


def test_the_limit_is_named_and_a_trained_model_can_be_given_a_higher_one(tmp_path):
    with pytest.raises(ValueError, match=r"part '(jobs|points)' has \d+ entities, and the limit is 2.*max_entities"):
        short(NPG, FlattenSpaces(Sampled(NESTED), max_entities=2)).learn(64)
    model, many = short(NPG, Sampled(POINTS, REAL)).learn(32), np.full((65, 1), 1000, np.float32)
    with pytest.raises(ValueError, match="'entities' has 65 entities, and the limit is 64"):
        model.predict(many)
    model.save(tmp_path / "model")
    wider = NPG.load(tmp_path / "model", FlattenSpaces(Sampled(POINTS, REAL), max_entities=80))
    assert greedy(wider, many[:3]) == greedy(model, many[:3])
    assert np.isfinite(greedy(wider.learn(16), many))


@pytest.mark.parametrize("mode", ["Disabled", "SameStep"])
def test_each_way_to_give_a_nested_env_learns_the_same_weights(mode):
    def make():
        return Sampled(NESTED, HYBRID)

    vector_env = gym.vector.SyncVectorEnv([make], autoreset_mode=mode)
    envs = [make_vec_env(make, wrapper_class=FlattenSpaces), vector_env]
    wanted = weights(short(NPG, make()).learn(32))
    assert all(same(wanted, weights(short(NPG, env).learn(32))) for env in envs)


def test_a_batch_in_the_envs_own_form_gives_what_each_observation_does():
    model = short(NPG, Sampled(NESTED, REAL)).learn(32)
    batch, _ = (env := gym.vector.SyncVectorEnv([lambda: Sampled(NESTED, REAL)] * 3)).reset(seed=0)
    each = [greedy(model, member.seen) for member in env.envs]
    np.testing.assert_allclose(model.predict(batch, deterministic=True)[0], each, atol=1e-6)


def test_ppo_and_sb3s_wrappers_take_the_wrapped_env():
    env = make_vec_env(lambda: Sampled(FROM_ZERO, HYBRID), 2, wrapper_class=FlattenSpaces)
    for kind in (PPO, NPG):
        model = kind("MultiInputPolicy", VecNormalize(env, norm_obs_keys=["hand/1"]), n_steps=32).learn(64)
        assert np.isfinite(evaluate_policy(model, model.get_env(), 2)[0])
    with pytest.raises(ValueError, match="each row of the set 'jobs'"):
        NPG("MultiInputPolicy", VecNormalize(env, norm_obs_keys=["jobs"]))


@pytest.mark.parametrize(("kind", "policy"), [(NPG, "MlpPolicy"), (MCControl, "TabularPolicy")])
def test_a_model_of_plain_tuples_is_evaluated_behind_the_wrapper_too(kind, policy):
    model = kind(policy, "Blackjack-v1", seed=0).learn(300)
    plain, wrapped = (make_vec_env("Blackjack-v1", 2, 0, wrapper_class=own) for own in (None, FlattenSpaces))
    assert evaluate_policy(model, wrapped, 30) == evaluate_policy(model, plain, 30)


def test_a_table_takes_nested_observations():
    space = spaces.Dict(a=spaces.Tuple([TWO, spaces.Discrete(2, start=3)]), b=TWO)
    env = Sampled(space, TWO, lambda observation, action: action == observation["a"][1] - 3)
    model = MCControl("TabularPolicy", env, seed=0, gamma=0).learn(1000)
    assert [model.predict({"a": (0, own), "b": 1}, deterministic=True)[0] for own in (3, 4)] == [0, 1]


@pytest.mark.parametrize(
    "part", [spaces.Text(3), spaces.Graph(VECTOR, None), spaces.Sequence(spaces.Sequence(VECTOR))], ids=type
)
def test_graphs_and_text_are_refused_by_name(part):
    with pytest.raises(ValueError, match=f"The part 'outer/inner' is a {type(part).__name__}"):
        NPG("MultiInputPolicy", Sampled(spaces.Dict(outer=spaces.Dict(inner=part))))


def test_a_missing_part_or_a_nan_is_named():
    model = short(NPG, env := Sampled(NESTED))
    with pytest.raises(ValueError, match="Expected an observation"):
        model.predict({"jobs": (), "points": np.zeros((0, 3))})
    for observation in env._pool:
        observation["robot"]["joints"][0, 0] = np.nan
    with pytest.raises(ValueError, match="NaN or infinite observation 'robot/joints'"):
        model.learn(16)


@pytest.mark.parametrize(
    ("kind", "policy"),
    [(NPG, "MultiInputPolicy"), (QActorCritic, "MultiInputLstmPolicy"), (PathwisePG, "MultiInputPolicy")],
)
@both_paths
def test_the_actor_never_sees_what_is_for_the_critic_only(kind, policy, path, tmp_path):
    space = spaces.Dict(sensor=VECTOR, truth=spaces.Dict(state=VECTOR, wear=TWO))
    model = on_path(path, short(kind, Sampled(space, REAL), policy, policy_kwargs={"critic_only": ["truth"]})).learn(32)
    randomize(model.policy, 0.05)
    sensor = {"sensor": np.float32([0.5, -0.5])}
    first, second = (sensor | {"truth": {"state": np.float32([own, 0]), "wear": own}} for own in (0, 1))
    assert greedy(model, first) == greedy(model, second) == greedy(model, sensor)
    assert greedy(model, {"sensor": np.float32([0, 0])}) != greedy(model, sensor)
    model.save(tmp_path / "model")
    assert greedy(kind.load(tmp_path / "model"), sensor) == pytest.approx(greedy(model, sensor), abs=1e-6)


def test_the_critic_learns_from_its_own_part():
    env = Sampled(spaces.Dict(sensor=TWO, truth=VECTOR), TWO, lambda observation, _: observation["truth"][0])
    model = NPG("MultiInputPolicy", env, seed=0, gamma=0, policy_kwargs={"critic_only": ["truth"]}).learn(4000)
    states = {"sensor": np.zeros(2, int), "truth": np.float32([[-0.6, 0], [0.6, 0]])}
    values = model.policy.predict_values(model.policy.obs_to_tensor(states)[0])
    np.testing.assert_allclose(to_numpy(values).ravel(), [-0.6, 0.6], atol=0.15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"critic_only": ["truht"]}, r"names 'truht', but the observations have the parts \['sensor', 'truth'\]"),
        ({"critic_only": ["sensor", "truth"]}, "leaves the actor no part"),
        ({"critic_only": ["truth"], "share_features_extractor": True}, "can share no layer"),
    ],
)
def test_a_critic_only_that_cannot_hold_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        NPG("MultiInputPolicy", Sampled(spaces.Dict(sensor=VECTOR, truth=VECTOR)), policy_kwargs=options)


@pytest.mark.parametrize("frame", [(40, 36, 3), (3, 40, 36), (8, 8, 3)])
def test_a_stack_of_colour_frames_is_one_image_with_all_their_channels(frame):
    env = FrameStackObservation(Sampled(spaces.Box(0, 255, frame, np.uint8), TWO), 2)
    model = short(NPG, env, "CnnPolicy", n_steps=4).learn(4)
    frames = env.reset()[0][None].copy()
    frames[0, 0] //= 2
    image = np.concatenate([one if frame[0] == 3 else one.transpose(2, 0, 1) for one in frames[0]])[None] / 255
    extractor = model.policy.pi_features_extractor
    found = model.policy.extract_features(th.as_tensor(frames))[0]
    th.testing.assert_close(found, extractor.extractor(th.as_tensor(image).float()))
    assert model.predict(frames[0])[0] in (0, 1)
