"""Building a model's actor-critic policy, with the defaults that hold where its `policy_kwargs` are silent."""

from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule

from sb3_ac_family.nets.threads import one_torch_thread
from sb3_ac_family.policies.actor_critic import MlpPolicy, is_users
from sb3_ac_family.policies.recurrent import adapted, has_memory
from sb3_ac_family.spaces.actions import FIRST_LOG_STD
from sb3_ac_family.spaces.parts import codec_for


def default_arguments(
    policy_class: type, given: dict[str, Any], use_sde: bool, normalizes_actor: bool, plays_itself: bool
) -> dict[str, Any]:
    # gSDE sums its noise over the last hidden layer, so each term must be smaller.
    log_std = -2.5 if use_sde else FIRST_LOG_STD
    defaults: dict[str, Any] = {"share_features_extractor": False, "log_std_init": log_std, "even_bins": True}
    # A user's class may read its features in the env's units, and SGD's step is the book's only in those.
    if not is_users(policy_class) and given.get("optimizer_class") is not th.optim.SGD:
        defaults |= {"standardize": True, "layer_norm": True}
    if (normalizes_actor or plays_itself) and (defaults | given).get("layer_norm"):
        defaults["actor_layer_norm"] = True
    if plays_itself and not is_users(policy_class):  # A game has many rare positions to get right.
        defaults |= {"net_arch": [128, 128], "activation_fn": th.nn.ReLU}
    if has_memory(policy_class):
        defaults["share_features_extractor"] = bool(given.get("shared_lstm"))
        if not is_users(policy_class):
            defaults["lstm_hidden_size"] = 32
    if "optimizer_class" not in given:
        defaults["optimizer_kwargs"] = {"eps": 1e-5, "fused": True}
    return defaults


def build_policy(
    policy_class: type,
    extension: type[MlpPolicy],
    observation_space: spaces.Space,
    action_space: spaces.Space,
    lr_schedule: Schedule,
    arguments: dict[str, Any],
) -> MlpPolicy:
    if not arguments.pop("even_bins", False) and codec_for(action_space).has_bins:
        arguments["even_bins"] = False
    with one_torch_thread():
        policy = adapted(policy_class, extension)(observation_space, action_space, lr_schedule, **arguments)
    for parameter in policy.value_net.parameters() if isinstance(policy.value_net, th.nn.Linear) else ():
        th.nn.init.zeros_(parameter)  # V starts at 0, which is in proportion to rewards of any size.
    return policy
