"""How a model shows itself in a notebook."""

from html import escape
from typing import Any

import numpy as np

from sb3_ac_family.declarations import Auto

LONGEST_TEXT = 80
NOT_SHOWN = ("device", "verbose", "tensorboard_log")


def model_html(model: Any) -> str:
    """A short table: the task, how far training has got, and the settings that differ from their defaults."""
    rows = {
        "policy": model.policy_class.__name__,
        "observations": model.observation_space,
        "actions": model.action_space,
        "steps": f"{model.num_timesteps:,}",
        "episodes": f"{model._episode_num:,}",
    }
    if returns := [episode["r"] for episode in model.ep_info_buffer or ()]:
        rows[f"mean of the last {len(returns)} returns"] = f"{np.mean(returns):.4g}"
    for keyword, item in model.keywords().items():
        value = getattr(model, item.name)
        default = item.default if isinstance(item.default, Auto) else item.checked(item.default)
        is_default = item.name in model._automatic or repr(value) in (repr(default), "{}")
        if not is_default and keyword not in NOT_SHOWN:
            rows[keyword] = f"a table of shape {value.shape}" if isinstance(value, np.ndarray) else value
    body = "".join(f"<tr><th>{_text(name)}</th><td>{_text(value)}</td></tr>" for name, value in rows.items())
    return (
        f'<table class="tex2jax_ignore mathjax_ignore"><caption>{_text(type(model).__name__)}</caption>{body}</table>'
    )


def _text(value: Any) -> str:
    text = " ".join(str(value).split())
    return escape(text if len(text) <= LONGEST_TEXT else text[: LONGEST_TEXT - 1] + "…")
