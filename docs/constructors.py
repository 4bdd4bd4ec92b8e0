"""Puts the algorithms' constructors, which are written from their settings at import, into this manual."""

from typing import Any

import griffe


class Constructors(griffe.Extension):
    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        if cls.path.startswith("sb3_ac_family.algorithms."):
            imported = griffe.inspect(cls.module.path, docstring_parser="google")[cls.name]
            if "__init__" in imported.members and hasattr(griffe.dynamic_import(cls.path), "settings"):
                cls.set_member("__init__", imported["__init__"])
