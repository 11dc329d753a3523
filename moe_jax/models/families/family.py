"""What a model family is: a reader of its `config.json`, and a table of its tensors' names."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from moe_jax.errors import MoEJaxError, check_count
from moe_jax.models.config import ModelConfig


class Fields(dict[str, Any]):
    """A `config.json`, read by type. A field that is null counts as absent, and with no default that is an error."""

    def _value(self, names: Sequence[str], default: Any) -> tuple[str, Any]:
        for name in names:
            if self.get(name) is not None:
                return name, self[name]
        if default is None:
            raise MoEJaxError(f"The field {names[0]!r} is missing.")
        return names[0], default

    def count(self, *names: str, default: int | None = None, minimum: int = 1) -> int:
        """A whole number, under the first of `names` that is present."""
        name, value = self._value(names, default)
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        check_count(name, value, minimum)
        return value

    def number(self, *names: str, default: float | None = None, above: float | None = None) -> float:
        name, value = self._value(names, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise MoEJaxError(f"{name} must be a number that is not negative, not {value!r}.")
        if above is not None and value <= above:
            raise MoEJaxError(f"{name} must be above {above}, not {value!r}.")
        return float(value)

    def flag(self, name: str, *, default: bool) -> bool:
        _, value = self._value([name], default)
        if not isinstance(value, bool):
            raise MoEJaxError(f"{name} must be true or false, not {value!r}.")
        return value

    def require(self, name: str, *supported: Any) -> None:
        """Refuse a field that asks for something which the decoder does not do."""
        if self.get(name) is not None and self[name] not in supported:
            raise MoEJaxError(f"{name} = {self[name]!r} is not supported; only {supported[0]!r} is.")

    def by_layer(self, name: str, choices: Sequence[str]) -> list[str] | None:
        """A list with one of `choices` for each layer, if the field is there."""
        values, layers = self.get(name), self.count("num_hidden_layers")
        if values is not None and not (
            isinstance(values, list) and len(values) == layers and all(value in choices for value in values)
        ):
            raise MoEJaxError(f"{name} must list one of {', '.join(choices)} for each of the {layers} layers.")
        return values

    def section(self, *names: str) -> "Fields":
        name, value = self._value(names, {})
        if not isinstance(value, dict):
            raise MoEJaxError(f"{name} must be a mapping, not {value!r}.")
        return Fields(value)


class Stored(NamedTuple):
    """Where a checkpoint keeps one of the model's weights.

    Attributes:
        name: The tensor's name. It may hold `{layer}`, and `{expert}` if each expert has a tensor of its own.
        part: Which of the tensor's outputs, if it holds both the gate and the up projection.
        transposed: Unless it is quantised, the matrix is stored as `[in, out]`.
    """

    name: str
    part: Literal["first_half", "second_half", "even", "odd"] | None = None
    transposed: bool = False


@dataclasses.dataclass(frozen=True)
class Family:
    """One `model_type`.

    Attributes:
        read_config: Makes the decoder's config from `config.json`.
        tensors: For each weight's path in the model, with `{layer}` for the block's number, the places where
            checkpoints keep it. The first that exists is used.
        prefix: What every one of those names starts with in this family's checkpoints.
        skipped: The starts of the names of tensors that are knowingly left unread.
        defaults: The engine options that this family prefers, unless the user sets them.
    """

    read_config: Callable[[Fields], ModelConfig]
    tensors: Mapping[str, Sequence[Stored]]
    prefix: str = ""
    skipped: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
