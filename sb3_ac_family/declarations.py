"""How a class declares its settings and its state, each once, in its body.

The constructor's keywords, their checks and their documentation follow from the settings. What is saved and what is
copied follows from the state.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Union, dataclass_transform, get_args, get_origin

import torch as th

from sb3_ac_family import checks

REQUIRED: Any = inspect.Parameter.empty


class PlainData:
    """Marks a class whose instances a file may hold as their attributes."""


@dataclass(frozen=True)
class Auto:
    """A default that follows the model's envs."""

    text: str
    choose: Callable[[Any], Any]

    def __repr__(self) -> str:
        return f"auto({self.text!r})"


def auto(text: str, choose: Callable[[Any], Any]) -> Any:
    """A default that `choose(model)` computes and `text` describes. It may read the envs, and `FOLLOWED` settings."""
    return Auto(text, choose)


def shared_among_envs(total: int, least: int, most: int | None = None) -> Any:
    """A default for the steps of each env, which keeps the steps of all near `total`."""
    text = f"{total} / n_envs, " + (f"from {least} to {most}" if most else f"at least {least}")
    return auto(text, lambda model: min(max(-(-total // model.total_envs), least), most or total))


@dataclass(frozen=True)
class Setting:
    """A hyperparameter. It checks every value that is assigned to it. Reading it is reading a plain attribute."""

    default: Any
    doc: str
    fixed: bool = False
    keyword: str | None = ""
    """Its name in the constructor, or None if the constructor does not take it."""
    kw_only: bool = True
    name: str = ""
    kind: Any = Any
    rule: checks.Rule | None = None

    def checked(self, value: Any) -> Any:
        return self.rule(self.keyword or self.name, value) if self.rule and not isinstance(value, Auto) else value

    def __set__(self, model: "Declared", value: Any) -> None:
        if self.fixed and model._is_built and not _equal(value, vars(model)[self.name]):
            owner = type(model).__name__
            if self.keyword is None:
                raise ValueError(f"{owner} has no use for {self.name}, so setting it would change nothing")
            raise ValueError(f"{self.name} cannot change once the model is built. Build a new {owner} with it.")
        vars(model)[self.name] = self.checked(value)
        if model._is_built:
            model._on_setting_changed(self.name)


@dataclass(frozen=True)
class State:
    default: Any
    saved: bool
    copied: bool
    resumed: bool


def setting(*, doc: str, default: Any = REQUIRED, fixed: bool = False, alias: str = "", kw_only: bool = True) -> Any:
    """Declare a hyperparameter. Its annotation, a type from `checks`, gives its rule.

    Args:
        doc: Its line in the class's documentation.
        default: Its default. A subclass changes only that by writing `name: Type = value`.
        fixed: Whether it shapes the model, so that a later change has to be refused.
        alias: The constructor's name for it, if that is not the attribute's.
        kw_only: False for `policy` and `env`, which go to SB3 and are not stored as they come.
    """
    return Setting(default, doc, fixed, alias, kw_only)


def unused(value: Any, *, init: Literal[False] = False) -> Any:
    """Declare a setting of a base class that this class has no use for. It keeps `value`, and is no keyword."""
    return Setting(value, "", fixed=True, keyword=None)


def state(
    default: Any = REQUIRED,
    *,
    saved: bool = False,
    copied: bool = True,
    resumed: bool = False,
    init: Literal[False] = False,
) -> Any:
    """Declare an attribute that outlives a step.

    Args:
        default: Its value in a new model. Without one, `_setup_model` must set it.
        saved: Whether `save` writes it. Otherwise a loaded model has it as a new one does.
        copied: Whether a copy or a pickle of the model has it. Otherwise it goes back to its default.
        resumed: Whether it belongs to the episodes under way, and comes back only where those go on after `load`.
        init: Tells editors that it is no keyword of the constructor.
    """
    return State(default, saved, copied, resumed)


@dataclass_transform(eq_default=False, kw_only_default=True, field_specifiers=(setting, unused, state))
class Declared:
    """Gathers the declarations of a class and its bases. Editors read them as the fields of a dataclass."""

    settings: ClassVar[dict[str, Setting]] = {}
    states: ClassVar[dict[str, State]] = {}
    _declarations: ClassVar[dict[str, Setting | State]]
    _is_built = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        inherited = {name: item for base in cls.__mro__[:0:-1] for name, item in _declared_by(base).items()}
        cls._declarations = own = _read_body(cls, inherited)
        everything = {**own, **inherited, **own}  # A class's own settings come first in its documentation.
        cls.settings = {name: item for name, item in everything.items() if isinstance(item, Setting)}
        cls.states = {name: item for name, item in everything.items() if isinstance(item, State)}
        for name, item in own.items():
            if isinstance(item, Setting):
                setattr(cls, name, item)
                if item.kw_only and item.keyword not in (None, name):
                    setattr(cls, item.keyword or name, _alias_of(name))
            else:
                delattr(cls, name)
        has_constructor = [kind for kind in cls.__mro__ if issubclass(kind, Declared) and "__init__" in vars(kind)]
        if has_constructor and cls not in has_constructor:
            _write_constructor(cls)

    @classmethod
    def keywords(cls) -> dict[str, Setting]:
        """The settings that the constructor takes after `policy` and `env`, by its names for them."""
        return {item.keyword: item for item in cls.settings.values() if item.keyword and item.kw_only}

    @classmethod
    def all_keywords(cls) -> set[str]:
        """Those, and the keywords that the constructors of subclasses add."""
        own = (
            vars(kind)["__init__"] for kind in cls.__mro__ if issubclass(kind, Declared) and "__init__" in vars(kind)
        )
        parameters = [parameter for init in own for parameter in list(inspect.signature(init).parameters.values())[3:]]
        named = {p.name for p in parameters if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD)}
        refused = {name for name, item in cls.settings.items() if item.keyword is None}
        return (named | cls.keywords().keys()) - refused

    def _on_setting_changed(self, name: str) -> None:
        """A setting of a built model has been assigned to."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {name: item.default for name, item in self.states.items() if not item.copied}


def _alias_of(name: str) -> property:
    """Lets a setting be read and assigned under the constructor's name for it."""
    return property(lambda model: getattr(model, name), lambda model, value: setattr(model, name, value))


def _declared_by(cls: type) -> dict[str, Setting | State]:
    return vars(cls).get("_declarations", {})


def _read_body(cls: type, inherited: dict[str, Setting | State]) -> dict[str, Setting | State]:
    own: dict[str, Setting | State] = {}
    for name, value in list(vars(cls).items()):  # From Python 3.14, reading the annotations adds an attribute.
        parent = inherited.get(name)
        if isinstance(value, State):
            own[name] = value
        elif isinstance(value, Setting):
            kind, rule = _kind_and_rule(inspect.get_annotations(cls, eval_str=True).get(name, Any))
            keyword = name if value.keyword == "" else value.keyword
            own[name] = replace(value, name=name, keyword=keyword, kind=kind, rule=rule)
        elif isinstance(parent, Setting) and not isinstance(value, property):
            own[name] = replace(parent, default=value)
    return own


def _kind_and_rule(annotation: Any) -> tuple[Any, checks.Rule | None]:
    """Take apart `Annotated[kind, rule]`, or `Annotated[kind, rule] | None`."""
    if get_origin(annotation) is Annotated:
        return get_args(annotation)[0], get_args(annotation)[1]
    if get_origin(annotation) is Union and get_args(annotation)[1:] == (type(None),):
        kind, rule = _kind_and_rule(get_args(annotation)[0])
        return kind | None, rule and checks.optional(rule)
    return annotation, None


def _write_constructor(cls: Any) -> None:
    """Give the class a constructor that only passes its arguments on, so that `help` can show them."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super(cls, self).__init__(*args, **kwargs)

    Parameter = inspect.Parameter
    shown = [item for item in cls.settings.values() if item.keyword]
    shown.sort(key=lambda item: (item.kw_only, not item.kw_only and item.keyword != "policy"))
    parameters = [Parameter("self", Parameter.POSITIONAL_OR_KEYWORD)]
    for item in shown:
        passing = Parameter.KEYWORD_ONLY if item.kw_only else Parameter.POSITIONAL_OR_KEYWORD
        parameters.append(Parameter(item.keyword, passing, default=item.default, annotation=item.kind))
    __init__.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    __init__.__doc__ = "Build the model.\n\nArgs:\n" + "".join(f"    {item.keyword}: {item.doc}\n" for item in shown)
    __init__.__module__, __init__.__qualname__ = cls.__module__, f"{cls.__qualname__}.__init__"
    cls.__init__ = __init__


def _equal(first: Any, second: Any) -> bool:
    if isinstance(second, th.device):
        return str(first) == str(second)
    return first is second or (isinstance(first, int | float) and first == second)
