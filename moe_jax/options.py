"""The base of every set of options that users write, and the reader of the text files that hold them."""

import codecs
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import pydantic
import yaml

from moe_jax.errors import MoEJaxError, suggest


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool | np.bool_):
        raise ValueError("input should be a number")
    return value.item() if isinstance(value, np.generic) else value


Whole = Annotated[int, pydantic.BeforeValidator(_not_a_flag)]
Count = Annotated[Whole, pydantic.Field(ge=1)]
Real = Annotated[float, pydantic.BeforeValidator(_not_a_flag), pydantic.Field(allow_inf_nan=False)]


class Options(pydantic.BaseModel):
    """Frozen, validated options whose faults are `MoEJaxError`s."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except pydantic.ValidationError as error:
            raise MoEJaxError(self._explain(error.errors()[0])) from None

    def over(self, defaults: Self) -> Self:
        """These options, with those of `defaults` wherever none was given, at any depth."""
        values = {name: getattr(defaults, name) for name in defaults.model_fields_set}
        for name in self.model_fields_set:
            own, below = getattr(self, name), values.get(name)
            values[name] = own.over(below) if isinstance(own, Options) and isinstance(below, Options) else own
        return type(self)(**values)

    @classmethod
    def _explain(cls, fault: Mapping[str, Any]) -> str:
        name = fault["loc"][0]
        if fault["type"] == "extra_forbidden":
            return f"Unknown option {name!r}. {suggest(name, list(cls.model_fields))}"
        reason = fault["msg"].removeprefix("Value error, ")
        return f"Invalid {name} {fault['input']!r}: {reason[0].lower()}{reason[1:]}."


def decode_text(data: bytes, origin: object) -> str:
    """Text with Unix line ends, from UTF-8 or from UTF-16 with a byte-order mark."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise MoEJaxError(f"{origin} is not UTF-8 text (line {line}). Save it as UTF-8.") from None
    if "\0" in text:
        raise MoEJaxError(f"{origin} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), path)
    except OSError as error:
        raise MoEJaxError(f"Cannot read {path}: {error.strerror}.") from None


class _StrictLoader(yaml.SafeLoader):
    """PyYAML would keep the last of two equal keys."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(problem=f"{name!r} is given twice", problem_mark=key.start_mark)
            seen.add(name)
        return node


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        value = yaml.load(read_text(path), _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise MoEJaxError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError as error:
        raise MoEJaxError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from None
    if not isinstance(value, dict | None):
        raise MoEJaxError(f"{path} must hold lines of the form 'name: value', not a {type(value).__name__}.")
    return value or {}
