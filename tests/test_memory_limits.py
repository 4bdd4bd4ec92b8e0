"""What a stated limit allows works under a cap on memory, and what would not fit is refused before it is tried."""

import gc
import io
import sys
import zipfile
from contextlib import contextmanager

import psutil
import pytest
from gymnasium import spaces

import sb3_ac_family as family
from sb3_ac_family import NPG, MCPrediction, TileCoding
from sb3_ac_family.files import archive
from tests.contract.case import case_of
from tests.probes import Probe

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps the address space")
CUBE = spaces.Box(0, 1, (6,))


@contextmanager
def room_for(gigabytes):
    """As `ulimit -v` does. A cap of 4 GB leaves 3 GB after the imports."""
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + int(gigabytes * 1e9), before[1]))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)


def tiles(n_tiles, net_arch=()):
    options = {"n_tilings": 1, "n_tiles": n_tiles}
    return {"features_extractor_class": TileCoding, "features_extractor_kwargs": options, "net_arch": list(net_arch)}


def round_trip(model, steps, path):
    kind, observation = type(model), model.observation_space.sample()
    action = model.learn(steps).predict(observation, deterministic=True)[0]
    assert model._n_updates
    model.save(path)
    del model
    gc.collect()
    assert kind.load(path).predict(observation, deterministic=True)[0] == action
    path.unlink()


@pytest.mark.parametrize("in_numpy", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_features_pass_in_chunks(in_numpy, tmp_path):
    model = NPG("MlpPolicy", Probe(CUBE), policy_kwargs=tiles(8), n_steps=512, cg_max_steps=1)
    if not in_numpy:
        model.policy.register_forward_hook(lambda *_: None)
    with room_for(1):  # The rollout's features are 1.1 GB.
        round_trip(model, 512, tmp_path / "model.zip")


def test_what_would_not_fit_is_refused():
    with room_for(1):
        for kind in (MCPrediction, family.OffPolicyMCPrediction):
            with pytest.raises(ValueError, match=r"20,000,000 entries would need about 8\.5 GB"):
                kind("TabularPolicy", Probe(spaces.Discrete(10**7), spaces.Discrete(2)))
        with pytest.raises(ValueError, match=r"1,000,000 features would need .* net_arch=\[\]"):
            NPG("MlpPolicy", Probe(CUBE), policy_kwargs=tiles(9, [2]))
        with pytest.raises(ValueError, match="kfac=True on a layer with 15,625 inputs"):
            NPG("MlpPolicy", Probe(CUBE), policy_kwargs=tiles(4), n_steps=8, kfac=True).learn(8)


def test_a_file_opens_wherever_it_fits(tmp_path):
    def env():
        return Probe(spaces.Discrete(2000), spaces.Discrete(1000))

    MCPrediction("TabularPolicy", env()).save(path := tmp_path / "model.zip")
    with room_for(0.1), pytest.raises(ValueError, match="too large for the memory"):
        MCPrediction.load(path)
    with room_for(0.57):
        with pytest.raises(ValueError, match="would need"):
            MCPrediction("TabularPolicy", env())
        MCPrediction.load(path)


def test_zips_inside_a_zip_share_its_allowance():
    def zipped(members):
        with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as packed:
            for name, content in members.items():
                packed.writestr(name, content)
        return io.BytesIO(file.getvalue())

    inner = zipped({"padding": bytes(archive.FREE_BYTES + 2**20)}).getvalue()
    with archive.read(zipped({"policy.pth": inner}), "zip", False) as file, pytest.raises(ValueError, match="unpack"):
        file.torch_members()


@pytest.mark.slow
@pytest.mark.parametrize("n_actions", [1, 1000])
@pytest.mark.parametrize(
    "name", ["MCControl", "MCExploringStarts", "OffPolicyMCControl", "MCPrediction", "OffPolicyMCPrediction"]
)
def test_the_largest_tables(name, n_actions, tmp_path):
    case, entries = case_of(name), 5_000_000 if "Prediction" in name else 20_000_000
    env = case.adapt(Probe(spaces.Discrete(entries // n_actions), spaces.Discrete(n_actions)))
    with room_for(3):
        round_trip(getattr(family, name)("TabularPolicy", env), 300, tmp_path / "model.zip")


@pytest.mark.slow
@pytest.mark.parametrize("basis", [TileCoding, family.FourierBasis])
@pytest.mark.parametrize("name", ["NPG", "REINFORCE", "QActorCritic", "A3C", "TDLambdaActorCritic", "PathwisePG"])
def test_a_million_features(name, basis, tmp_path):
    options = {"policy_kwargs": tiles(9)}
    if basis is not TileCoding:
        options["policy_kwargs"] |= {"features_extractor_class": basis, "features_extractor_kwargs": {"order": 9}}
    actions, steps = spaces.Discrete(2), 40
    if name == "PathwisePG":
        actions, options["learning_starts"] = spaces.Box(-1, 1, (1,)), steps - 2
    elif name == "NPG":
        options |= {"n_steps": steps, "cg_max_steps": 2}
    elif name in ("QActorCritic", "A3C"):
        options["n_steps"] = steps
    with room_for(3):
        round_trip(getattr(family, name)("MlpPolicy", Probe(CUBE, actions), **options), steps, tmp_path / "model.zip")
