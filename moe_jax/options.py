"""The base of every set of options that users write."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Self

import numpy as np
import pydantic

from moe_jax.errors import MoEJaxError, suggest


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool | np.bool_):
        raise ValueError("input should be a number")
    return value.item() if isinstance(value, np.generic) else value


def _not_in_thousands(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]+\.000\s*", value):
        raise ValueError("the point may part thousands or decimals, so write the number without it")
    return _not_a_flag(value)


Whole = Annotated[int, pydantic.BeforeValidator(_not_in_thousands)]
Count = Annotated[Whole, pydantic.Field(ge=1)]
Natural = Annotated[Whole, pydantic.Field(ge=0)]
Real = Annotated[float, pydantic.BeforeValidator(_not_a_flag), pydantic.Field(allow_inf_nan=False)]
# Marks an option that is checked where it is used, since only there is it known what would be valid.
CHECKED_IN_USE = pydantic.PlainValidator(lambda value: value)


class Options(pydantic.BaseModel):
    """Frozen, validated options whose faults are `MoEJaxError`s.

    A field states an option's type and default, and the class's docstring its meaning, under `Attributes:`. The
    commands make their flags and their help from those.
    """

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except pydantic.ValidationError as error:
            fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
            raise MoEJaxError(self._explain(fault), field=str(fault["loc"][0])) from None

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _names_as_text(cls, value: Any) -> Any:
        """Turn a nested mapping's keys into strings, since YAML may give numbers."""
        return {str(name): item for name, item in value.items()} if isinstance(value, Mapping) else value

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """A copy with `update` applied and validated, which pydantic's own method does not do."""
        copy = super().model_copy(deep=deep)
        return type(self)(**{name: getattr(copy, name) for name in copy.model_fields_set} | dict(update or {}))

    def over(self, defaults: Self) -> Self:
        """These options, with those of `defaults` wherever none was given, at any depth."""
        values = {name: getattr(defaults, name) for name in defaults.model_fields_set}
        for name in self.model_fields_set:
            own, below = getattr(self, name), values.get(name)
            values[name] = own.over(below) if isinstance(own, Options) and isinstance(below, Options) else own
        return type(self)(**values)

    @classmethod
    def among(cls, options: Mapping[str, Any]) -> Self:
        """The options of this class, out of a mapping that holds others too."""
        return cls(**{name: options[name] for name in cls.model_fields if name in options})

    @classmethod
    def meanings(cls) -> dict[str, str]:
        """Each option's entry in the docstring of this class, or else of a base."""
        attributes = "\n".join((inspect.getdoc(base) or "").partition("Attributes:")[2] for base in cls.__mro__[::-1])
        entries = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", attributes, re.MULTILINE)
        return {name: " ".join(text.split()) for name, text in entries}

    @classmethod
    def _explain(cls, fault: Mapping[str, Any]) -> str:
        name = fault["loc"][0]
        if fault["type"] == "extra_forbidden":
            return f"Unknown option {name!r}. {suggest(name, list(cls.model_fields))}"
        if fault["type"] == "missing":
            return f"The option {name!r} is missing."
        name += "".join(f"[{key}]" for key in fault["loc"][1:] if str(key).isdecimal())
        reason = fault["msg"].removeprefix("Value error, ")
        return f"Invalid {name} {fault['input']!r}: {reason[0].lower()}{reason[1:]}."


def takes[F: Callable[..., object]](options: type[Options]) -> Callable[[F], F]:
    """Show a function's `**options` as keywords, in its signature and at the end of its docstring's `Args:`."""

    def spell_out(function: F) -> F:
        signature = inspect.signature(function)
        own = [one for one in signature.parameters.values() if one.kind != one.VAR_KEYWORD]
        added = {name: field for name, field in options.model_fields.items() if name not in signature.parameters}
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=added[name].default) for name in added
        ]
        function.__signature__ = signature.replace(parameters=own + keywords)  # type: ignore[attr-defined]
        entries = (f"    {name}: {text}" for name, text in options.meanings().items() if name in added)
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", *entries])
        return function

    return spell_out


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one, with dotted names."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
    return flat
