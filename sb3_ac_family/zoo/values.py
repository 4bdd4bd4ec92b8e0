"""Values as people type them, in a hyperparameter file or on the command line.

`no` may be a switch or a name, and `20.000` a decimal or twenty thousand. The readers leave such values `Unquoted`,
and `interpret` decides by the parameter that receives them.
"""

import inspect
import re
from ast import literal_eval
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

import yaml

SWITCHES = dict.fromkeys(["true", "yes", "on"], True) | dict.fromkeys(["false", "no", "off"], False)
WORDS = SWITCHES | {"none": None, "null": None, "inf": float("inf"), "-inf": -float("inf")}
DOTTED = r"[-+]?[1-9]\d{0,2}\.\d{3}"
WITH_COMMAS = r"[-+]?\d+(\.\d+)?(,\d+(\.\d+)?)+([eE][-+]?\d+)?"
PADDED = r"[-+]?0\d+"
DOUBTFUL_NUMBER = re.compile(f"({DOTTED}|{WITH_COMMAS}|{PADDED})$")
NUMBER_IN_TEXT = re.compile(r"[-+−]?[.,]?\d[\d\s.,:'eE+%kKM-]*$")


class Unquoted(str):
    """Text that was typed without quotes, and may stand for something else."""


class NumberLoader(yaml.SafeLoader):
    """Reads `1e-3` and `1e5` as numbers, which to YAML 1.1 are text, and leaves doubtful values `Unquoted`."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        if kind is yaml.ScalarNode and implicit[0]:
            if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+", value):
                return "!exponent"
            if re.fullmatch(rf"{PADDED}|-?inf|(?i:none)|\d+(:\d+)+", value):  # YAML 1.1 reads 010 as 8, and 1:30 as 90.
                return "!unquoted"
        return super().resolve(kind, value, implicit)

    def construct_exponent(self, node: yaml.ScalarNode) -> float:
        number = float(node.value)
        return int(number) if number.is_integer() else number

    def construct_float(self, node: yaml.ScalarNode) -> float | Unquoted:
        return Unquoted(node.value) if re.fullmatch(DOTTED, node.value) else self.construct_yaml_float(node)


NumberLoader.add_constructor("tag:yaml.org,2002:float", NumberLoader.construct_float)
NumberLoader.add_constructor("!exponent", NumberLoader.construct_exponent)
NumberLoader.add_constructor("!unquoted", lambda _, node: Unquoted(node.value))


def parameters_of(receiver: Callable[..., Any]) -> dict[str, Parameter]:
    """The parameters of a function, or of a class and of the parents that it may pass keywords on to."""
    functions = [vars(cls).get("__init__") for cls in receiver.__mro__] if isinstance(receiver, type) else [receiver]
    found: dict[str, Parameter] = {}
    for function in filter(None, functions):
        try:
            found = dict(inspect.signature(function).parameters) | found
        except ValueError:  # Compiled code may have no signature.
            continue
    return found


def interpret_all(values: Mapping[str, Any], parameters: Mapping[str, Parameter]) -> dict[str, Any]:
    """`interpret` for each keyword argument."""
    return {name: interpret(name, value, parameters.get(name)) for name, value in values.items()}


def interpret(name: str, value: Any, parameter: Parameter | None = None) -> Any:
    """What `value` means to `parameter`. Raises `ValueError` where it could be misread."""
    if type(value) is dict:
        return {_key(key): interpret(f"{name}: {key}", item) for key, item in value.items()}
    if type(value) is list:
        return [interpret(name, item) for item in value]
    if not isinstance(value, str):
        return value
    text, word, types = str(value), value.lower(), _types(parameter)
    is_numeric = bool(types) and types <= {"int", "float"}
    if types == {"bool"}:  # Any text would count as true.
        if word in WORDS and not isinstance(WORDS[word], float):
            return WORDS[word]
        if isinstance(value, Unquoted) or (parameter and parameter.annotation is not Parameter.empty):
            raise ValueError(f"{name} is the text {text!r}. Write true or false.")
    if isinstance(value, Unquoted):
        if word in WORDS:
            return text if "str" in types and text != "None" else WORDS[word]
        if re.fullmatch(PADDED, text):
            return text if "str" in types else int(text)
        if re.fullmatch(DOTTED, text):
            # For a parameter of unknown type, 1.125 is a decimal, but the zeros of 1.500 suggest thousands.
            if "float" not in types and ("int" in types or text.endswith("00")):
                raise ValueError(f"{name} is {text}. Write {float(text):g} or {text.replace('.', '')}, as you mean it.")
            return float(text)
        if re.fullmatch(WITH_COMMAS, text) and not is_numeric and not re.search(r"(?<![\d.])0\d", text):
            return literal_eval(text)
    if NUMBER_IN_TEXT.match(text) and (is_numeric or (isinstance(value, Unquoted) and not types and "," in text)):
        raise number_in_text(name, text)
    return text


def number_in_text(name: str, text: str) -> ValueError:
    """The error for a value such as `0,99`."""
    return ValueError(f"{name} is the text {text!r}. Write a number without quotes, as in 0.99, 1e-3 or 100000.")


def _key(key: Any) -> Any:
    return str(key) if isinstance(key, Unquoted) else key


def _types(parameter: Parameter | None) -> set[str]:
    """The names of the types that a parameter shows that it takes, None aside."""
    if parameter is None:
        return set()
    if parameter.annotation is not Parameter.empty:
        annotation = parameter.annotation
        written = annotation.__name__ if type(annotation) is type else str(annotation)
        names = set(re.findall(r"\w+", written.replace("Literal", "str")))
        return names - {"None", "NoneType", "Optional", "Union", "typing", "Any"}
    default = parameter.default
    return set() if default is None or default is Parameter.empty else {type(default).__name__}
