"""Opening a file runs nothing that it holds. The files here are harmless: at worst they would make an empty folder."""

import base64
import io
import json
import os
import pickle
import sys
import zipfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch as th
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_ac_family import NPG, MCControl, PathwisePG, TabularPolicy
from sb3_ac_family.policies.actor_critic import MlpPolicy
from tests.contract.case import case_of
from tests.probes import same, snapshot

FORMAT_1 = Path(__file__).parents[1] / "saved" / "format_1"


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def pickled(value):
    return {":type:": "?", ":serialized:": base64.b64encode(cloudpickle.dumps(value)).decode()}


@cache
def saved():
    model = case_of("NPG").model(policy_kwargs={"net_arch": [5]}).learn(1)
    model.save(file := io.BytesIO())
    return file.getvalue(), snapshot(model)


def edited(source=None, members=None, compression=zipfile.ZIP_STORED, **fields):
    with zipfile.ZipFile(source or io.BytesIO(saved()[0])) as old:
        contents = {name: old.read(name) for name in old.namelist()}
    contents |= {"data": json.dumps(json.loads(contents["data"]) | fields)} | (members or {})
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as new:
        for name, content in contents.items():
            new.writestr(name, content)
    file.seek(0)
    return file


@pytest.mark.parametrize("source", [None, FORMAT_1 / "NPG.zip"], ids=["format 2", "format 1"])
def test_a_field_with_code_needs_trust(source, tmp_path):
    def file():
        return edited(source, notes=pickled([MakesFolder(tmp_path / "ran")]))

    with pytest.raises(ValueError, match=r"'notes'.*custom_objects.*trusted=True"):
        NPG.load(file())
    assert NPG.load(file(), custom_objects={"notes": 5}).notes == 5
    NPG.load(edited(source)).set_parameters(file())
    assert not (tmp_path / "ran").exists()
    NPG.load(file(), trusted=True)
    assert (tmp_path / "ran").exists()


def test_weights_policies_and_buffers_run_nothing(tmp_path):
    payload = MakesFolder(tmp_path / "ran")
    th.save({"data": {"net_arch": payload}, "state_dict": {}}, tmp_path / "policy.pth")
    (tmp_path / "buffer.pkl").write_bytes(pickle.dumps(payload))
    with_weights = edited(FORMAT_1 / "NPG.zip", {"policy.pth": (tmp_path / "policy.pth").read_bytes()})
    for attempt in (
        lambda: NPG.load(with_weights),
        lambda: MlpPolicy.load(tmp_path / "policy.pth"),
        lambda: TabularPolicy.load(tmp_path / "policy.pth"),
        lambda: case_of("PathwisePG").model().load_replay_buffer(tmp_path / "buffer.pkl"),
    ):
        with pytest.raises(ValueError, match="could run code"):
            attempt()
    assert not (tmp_path / "ran").exists()


def test_no_module_that_a_file_names_is_imported(tmp_path, monkeypatch):
    (tmp_path / "unwanted.py").write_text("import torch\nclass Net(torch.nn.Tanh): ...")
    monkeypatch.syspath_prepend(tmp_path)
    by_name = {":type:": "class", "module": "unwanted", "name": "Net"}
    by_pickle = {":serialized:": base64.b64encode(b"cunwanted\nNet\n.").decode()}
    for node in (by_name, by_pickle):
        with pytest.raises(ValueError, match=r"'policy_kwargs'.*unwanted\.Net"):
            NPG.load(edited(policy_kwargs={"activation_fn": node}))
    assert NPG.load(edited(env="unwanted:Task-v0")).env is None
    assert "unwanted" not in sys.modules


@pytest.mark.parametrize(
    "field",
    [
        {"policy_class": {":type:": "class", "module": "torch.nn.modules.activation", "name": "Tanh"}},
        {"policy_kwargs": {"activation_fn": {":type:": "class", "module": "zipfile", "name": "ZipFile"}}},
        {"notes": {":type:": "object", "class": {"module": "zipfile", "name": "ZipFile"}, "attributes": {}}},
        {"notes": {":type:": "array", "dtype": "O", "numbers": [1]}},
    ],
    ids=["not a policy", "not a module", "not plain data", "objects"],
)
def test_a_class_must_have_the_expected_base(field):
    with pytest.raises(ValueError, match="could run code"):
        NPG.load(edited(**field))


def test_absurd_sizes_are_refused_before_they_are_allocated():
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)})
    far_memo = {":serialized:": base64.b64encode(b"\x80\x04Nr\xff\xff\xff\x7f.").decode()}
    for file, message in (
        (edited(members={"padding": bytes(2**27)}, compression=zipfile.ZIP_DEFLATED), "too large"),
        (edited(members={"arrays/0.npy": header.getvalue()}), "not as long as it says"),
        (edited(members={"data": "[" * 10**6}), "damaged"),
        (edited(policy_kwargs={"net_arch": [10**9]}), "net_arch"),
        (edited(notes=far_memo), "damaged"),
    ):
        with pytest.raises(ValueError, match=message):
            NPG.load(file)


@given(st.floats(0, 0.999))
def test_a_truncated_file_is_refused(share):
    with pytest.raises(ValueError, match="damaged"):
        NPG.load(io.BytesIO(saved()[0][: int(share * len(saved()[0]))]))


@settings(max_examples=150)
@given(st.floats(0, 0.9999), st.integers(1, 255))
def test_a_changed_byte_is_refused_or_changes_nothing(share, change):
    content, expected = bytearray(saved()[0]), saved()[1]
    content[int(share * len(content))] ^= change
    with suppress(ValueError):
        assert same(snapshot(NPG.load(io.BytesIO(content))), expected)


TAGS = ["array", "scalar", "tensor", "space", "class", "object", "objects", "deque", "dict", "set", "enum", "generator"]
KEYS = ["items", "name", "module", "fields", "position", "dtype", "numbers", "array", "text", "class", ":serialized:"]
NODES = st.recursive(
    st.none() | st.integers(-2, 2) | st.sampled_from([*TAGS, "<f4", "Box", "gAROLg=="]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.builds(
            lambda tag, rest: {":type:": tag, **rest},
            st.sampled_from(TAGS),
            st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
        )
    ),
)


@settings(max_examples=100)
@given(NODES)
def test_any_json_is_read_or_refused_by_the_fields_name(node):
    message = "'notes'"
    try:
        NPG.load(edited(notes=node))
    except ValueError as error:
        message = str(error)
    assert "'notes'" in message


def test_no_pickle_is_written_for_an_ordinary_model(tmp_path):
    for model in (
        NPG("MlpPolicy", "CartPole-v1", n_steps=8),
        MCControl("TabularPolicy", "Blackjack-v1"),
        PathwisePG("MlpPolicy", "Pendulum-v1", buffer_size=99),
    ):
        model.learn(50).save(tmp_path / "model")
        with zipfile.ZipFile(tmp_path / "model.zip") as archive:
            assert {Path(name).suffix for name in archive.namelist()} == {"", ".npy", ".txt"}
            assert b":serialized:" not in archive.read("data")
