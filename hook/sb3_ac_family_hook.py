"""Registers sb3-ac-family with rl-zoo3 at the moment the zoo is imported, and does nothing before.

`sb3_ac_family_hook.pth` imports this module whenever Python starts, so it loads nothing that Python has not loaded.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class ZooFinder:
    """Finds `rl_zoo3` through the other finders, and has it register the algorithms once it has run."""

    searching = False

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        # Another finder may ask all the others too, this one included. Python's import lock keeps other threads out.
        if name != "rl_zoo3" or self.searching:
            return None
        self.searching = True
        try:
            for finder in sys.meta_path:
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                    if spec.loader is not None:
                        spec.loader = RegisteringLoader(spec.loader)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            self.searching = False


class RegisteringLoader:
    """The zoo's own loader, followed by the registration."""

    def __init__(self, loader: "Any") -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self.loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        self.loader.exec_module(module)
        # Only now: a bare find_spec("rl_zoo3") also passes through the finder, and must not use it up.
        if FINDER in sys.meta_path:
            sys.meta_path.remove(FINDER)
        try:
            from sb3_ac_family.zoo import register

            register()
        except Exception as error:  # The zoo's own algorithms must go on working.
            print(f"sb3-ac-family could not add its algorithms to rl-zoo3: {error}", file=sys.stderr)


FINDER = ZooFinder()
if not os.environ.get("SB3_AC_FAMILY_NO_HOOK"):
    sys.meta_path.insert(0, FINDER)
