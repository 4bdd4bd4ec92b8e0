"""Saved files name classes by their modules. These are the ones that format 1 files may name, and that have moved."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

MOVED = {
    "core.features": "nets.features",
    "core.policies": "policies.actor_critic",
    "pathwise.policies": "policies.pathwise",
    "pathwise.scaling": "nets.units",
    "policy_gradient.q_policy": "policies.action_values",
    "tabular.policy": "policies.tabular",
}


@contextmanager
def moved_modules() -> Iterator[None]:
    """Within the block, unpickling finds a moved module under its old name."""
    aliases = {f"sb3_ac_family.{old}": import_module(f"sb3_ac_family.{new}") for old, new in MOVED.items()}
    added = aliases.keys() - sys.modules.keys()
    sys.modules.update(aliases)
    try:
        yield
    finally:
        for name in added:
            sys.modules.pop(name, None)
