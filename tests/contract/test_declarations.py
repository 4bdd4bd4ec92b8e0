"""Every setting and all state is declared, which is what copies, files and the documentation go by."""

import inspect
import pydoc
from functools import cache

from stable_baselines3 import A2C, TD3
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from tests.contract.case import case_of, for_cases
from tests.probes import Recorder


@cache
def sb3s_attributes(off_policy):
    env = case_of("PathwisePG").env()
    model = (
        TD3("MlpPolicy", env, buffer_size=8, policy_kwargs={"net_arch": []}) if off_policy else A2C("MlpPolicy", env)
    )
    return vars(model.learn(5)).keys() - {"policy_delay", "target_noise_clip", "normalize_advantage"}


@for_cases()
def test_every_attribute_is_sb3s_or_declared(case, tmp_path):
    model = case.model().learn(64).learn(64, Recorder(stop_at=5))
    model.save(tmp_path / "model")
    known = sb3s_attributes(isinstance(model, OffPolicyAlgorithm)) | model.settings.keys() | model.states.keys()
    for one in (model, case.algorithm.load(tmp_path / "model", case.env()).learn(64)):
        assert vars(one).keys() - known == set()


@for_cases()
def test_help_shows_every_keyword_with_its_default_and_its_meaning(case):
    parameters = inspect.signature(case.algorithm).parameters
    assert list(parameters)[:2] == ["policy", "env"]
    assert list(parameters)[2:] == list(case.algorithm.keywords())
    text = pydoc.render_doc(case.algorithm, renderer=pydoc.plaintext)
    for name, setting in case.algorithm.keywords().items():
        assert setting.doc
        assert f"{name}: {setting.doc}" in text
        assert parameters[name].default == setting.default
    defaults = {name: parameters[name].default for name in case.algorithm.keywords()}
    shown, bare = (case.algorithm(case.policy, case.env(), **given) for given in (defaults, {}))
    assert all(
        getattr(shown, item.name) == getattr(bare, item.name) for item in bare.keywords().values() if not item.fixed
    )
