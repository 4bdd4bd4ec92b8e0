"""The version of the classes and functions in a value.

One that can be imported is known by its module. One from a script or a notebook is known by its own source text,
because the script also holds the call of `compare`, and more seeds are no new code.
"""

import ast
import dataclasses
import inspect
import io
import linecache
import symtable
import sys
from collections.abc import Callable, Iterator
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import gymnasium as gym

from sb3_ac_family.compare.errors import ComparisonError
from sb3_ac_family.compare.provenance.modules import digest, imports, is_library


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, name_of: Callable[[Any], str | None]) -> None:
        super().__init__(file)
        self._name_of = name_of

    def persistent_id(self, value: Any) -> str | None:
        return self._name_of(value)


class Definitions:
    """Collects what the classes and functions in some values are known by.

    Attributes:
        modules: The modules that they come from or import.
        texts: For each one from a script, its source text and the hashes of the variables that it names.
    """

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.texts: dict[type | FunctionType, str] = {}

    def add(self, value: Any) -> str:
        """Collect from `value`, and return the hash of its pickle, in which a script's code is only named."""
        _Pickler(buffer := io.BytesIO(), self._name_of).dump(value)
        return digest(buffer.getvalue())

    def _name_of(self, value: Any) -> str | None:
        """What the pickle holds in place of a value whose own pickle differs from one process to the next."""
        if isinstance(value, set | frozenset):
            return str(sorted(map(self.add, value)))
        if isinstance(value, gym.Space):
            return repr(value)
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        if not isinstance(value, type | FunctionType):
            return None
        is_nested = "<" in value.__qualname__  # As in `<lambda>` and `make.<locals>.Env`.
        is_in_script = value.__module__ == "__main__" or value.__module__ not in sys.modules
        if not is_in_script and (not is_nested or is_library(value.__module__)):
            self.modules |= _modules_of(value)
        elif value not in self.texts:
            self.texts[value] = ""  # A definition may name itself.
            parts = self._class(value) if isinstance(value, type) else self._function(inspect.unwrap(value))
            self.texts[value] = str([value.__qualname__, *parts])
        return value.__qualname__ if is_in_script or is_nested else None

    def _class(self, kind: type) -> Iterator[str]:
        # Attributes count by their values, since a script may assign to them later.
        attributes = {
            name: member
            for name, member in vars(kind).items()
            if not name.startswith(("__", "_abc_")) and not hasattr(type(member), "__get__")
        }
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        yield self.add([kind.__bases__, attributes, [field.default_factory for field in fields]])
        texts = set()
        for method in _methods(kind):
            if (module := method.__globals__.get("__name__", "")) != kind.__module__:
                self.modules.add(module)
            elif not fields or linecache.getlines(inspect.getfile(method)):  # A dataclass generates some methods.
                texts.add(str(list(self._function(method, kind.__name__))))
        yield from sorted(texts)

    def _function(self, function: FunctionType, class_name: str | None = None) -> Iterator[str]:
        text = _source_text(function, class_name)
        yield text
        self.modules |= set(imports(ast.parse(text), function.__globals__.get("__package__") or ""))
        names = sorted(_global_names(symtable.symtable(text, "<definition>", "exec")) & function.__globals__.keys())
        yield from (self.add(function.__globals__[name]) for name in names)
        if class_name is None:
            yield self.add([function.__defaults__, function.__kwdefaults__])


def value_hash(value: Any) -> str:
    """What tells apart two settings that are no JSON values."""
    if isinstance(value, FunctionType):
        _refuse_closure(inspect.unwrap(value))
    definitions = Definitions()
    pickled = definitions.add(value)
    return digest(str([pickled, *sorted(definitions.texts.values())])) if definitions.texts else pickled


def _methods(kind: type) -> Iterator[FunctionType]:
    for member in vars(kind).values():
        member = getattr(member, "fget", None) or getattr(member, "func", member)  # Of a property, cached or not.
        if isinstance(method := inspect.unwrap(member), FunctionType):
            yield method


def _modules_of(value: type | FunctionType) -> set[str]:
    """Its own module and its parents', and the libraries that those import whole, such as an env's physics engine."""
    names = {owner.__module__ for owner in (value.__mro__ if isinstance(value, type) else [value])}
    members = [member for name in names if name in sys.modules for member in vars(sys.modules[name]).values()]
    # A package also holds whichever of its own modules happen to be imported, which says nothing about the code.
    own = tuple(f"{name}." for name in names)
    return names | {one.__name__ for one in members if isinstance(one, ModuleType) and not one.__name__.startswith(own)}


@cache  # A script goes on with the code that it started with, even if its file is edited between two comparisons.
def _source_text(function: FunctionType, class_name: str | None) -> str:
    """The source of the class that `function` is written in, or else its own, without comments and layout.

    A class is found through its methods, because Python keeps no record of the notebook cell that defined it.
    """
    path, line = inspect.getfile(function), function.__code__.co_firstlineno
    linecache.checkcache(path)
    classes, functions, lambdas = [], [], []
    for node in ast.walk(ast.parse("".join(linecache.getlines(path)))):
        if isinstance(node, ast.ClassDef) and node.name == class_name and line in _lines(node):
            classes.append(node)
        elif isinstance(node, ast.FunctionDef) and (node.name, _lines(node).start) == (function.__name__, line):
            functions.append(node)
        elif isinstance(node, ast.Lambda) and (function.__name__, node.lineno) == ("<lambda>", line):
            lambdas.append(node)
    if len(lambdas) > 1:  # They share a line, and are told apart by the columns that a traceback would show.
        places = {(row, column) for row, _, column, _ in function.__code__.co_positions()}
        lambdas = [node for node in lambdas if (node.body.lineno, node.body.col_offset) in places]
    if len(found := classes[-1:] or functions or lambdas) != 1:
        raise ComparisonError(
            f"The source text of {function.__qualname__} cannot be found, and stored runs are told apart by it. "
            "Define it in a file or in a notebook's cell."
        )
    _refuse_closure(function)
    return ast.unparse(found[0])


def _lines(node: ast.ClassDef | ast.FunctionDef) -> range:
    first = min(part.lineno for part in (node, *node.decorator_list))
    return range(first, (node.end_lineno or first) + 1)


def _refuse_closure(function: FunctionType) -> None:
    """Its source text does not say what the enclosing function's variables hold."""
    # Python itself gives methods these two, for `super()` and for annotations.
    if names := [name for name in function.__code__.co_freevars if name not in ("__class__", "__classdict__")]:
        raise ComparisonError(
            f"{function.__qualname__} uses {', '.join(names)} from the function that defines it, so its runs could not "
            "be told from those with other values. Define it at the top level, and pass the values as arguments: "
            "with env_kwargs, the kwargs of gym.register, or functools.partial."
        )


def _global_names(table: symtable.SymbolTable) -> set[str]:
    own = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return own.union(*map(_global_names, table.get_children()))
