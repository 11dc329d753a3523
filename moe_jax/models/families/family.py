"""What a model family is: a reader of its `config.json`, and a table of its tensors' names."""

import contextlib
import contextvars
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from moe_jax.errors import MoEJaxError, check_at_most
from moe_jax.models.config import ModelConfig

MAX_POSITIONS = 2**31 - 1
# The most that a count may be, by how its name ends: several times the largest published size. Layers are unrolled, so
# a wrong count would otherwise be a long wait. Any other count must fit an int32, as a position does.
_LIMITS = {
    2**28: ("ngram_vocab_size_base",),
    2**24: ("vocab_size",),
    2**20: ("hidden_size", "intermediate_size", "lora_rank", "index_topk", "indexer_budget", "latent_size"),
    4096: ("_heads", "head_dim", "shared_experts", "_ratio", "kpool", "block_size", "state_size", "_attention"),
    1024: ("patch_size", "pos_emb_height", "pos_emb_width"),
    512: ("num_hidden_layers", "num_nextn_predict_layers"),
    64: ("kernel_dim", "kernel_size", "conv_kernel", "ngram_size", "per_ngram", "sinkhorn_iters"),
    16: ("hc_count", "hc_mult"),
}
_SMALLEST, _LARGEST = 1e-30, 1e30  # Well within float32, so that a number and its reciprocal are both finite.
_ASKED = contextvars.ContextVar[set[str] | None]("asked", default=None)


@contextlib.contextmanager
def noting_keys() -> Iterator[set[str]]:
    """Collects every key that is sought in any `Fields`, whether or not it is there."""
    token = _ASKED.set(asked := set[str]())
    try:
        yield asked
    finally:
        _ASKED.reset(token)


class Fields(dict[str, Any]):
    """The fields of a `config.json`, with checked getters. A null or absent field takes `default`, or is an error."""

    def __contains__(self, name: object) -> bool:
        if (asked := _ASKED.get()) is not None:
            asked.add(str(name))
        return super().__contains__(name)

    def get(self, name: str, default: Any = None, /) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 - this is `get`.

    def set_defaults(self, defaults: Mapping[str, Any]) -> None:
        """Add the keys that are missing. A null stays, since it can mean something else, such as "no window"."""
        for name, value in defaults.items():
            self[name] = self.get(name, value)

    def _value(self, names: Sequence[str], default: Any) -> tuple[str, Any]:
        for name in names:
            if self.get(name) is not None:
                return name, self[name]
        if default is not None:
            return names[0], default
        if nulls := [name for name in names if name in self]:
            raise MoEJaxError(f"The field {nulls[0]!r} is null. Give it a value.")
        raise MoEJaxError(f"The field {names[0]!r} is missing.")

    def count(self, *names: str, default: int | None = None, minimum: int = 1) -> int:
        """A whole number, under the first of `names` that is present."""
        name, value = self._value(names, default)
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        most = next((limit for limit, endings in _LIMITS.items() if name.endswith(endings)), MAX_POSITIONS)
        check_at_most(name, value, most, minimum)
        return value

    def number(self, *names: str, default: float | None = None, above: float | None = None) -> float:
        name, value = self._value(names, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or value < 0:
            raise MoEJaxError(f"{name} must be a number that is not negative, not {value!r}.")
        if above is not None and value <= above:
            raise MoEJaxError(f"{name} must be above {above}, not {value!r}.")
        if value != 0 and not _SMALLEST <= value <= _LARGEST:
            raise MoEJaxError(f"{name} must be from {_SMALLEST} to {_LARGEST}, not {value!r}.")
        return float(value)

    def flag(self, name: str, *, default: bool = False) -> bool:
        _, value = self._value([name], default)
        if not isinstance(value, bool):
            raise MoEJaxError(f"{name} must be true or false, not {value!r}.")
        return value

    def require(self, name: str, *supported: Any) -> None:
        """Refuse a field that asks for something which the decoder does not do."""
        if self.get(name) is not None and self[name] not in supported:
            raise MoEJaxError(f"{name} = {self[name]!r} is not supported; only {supported[0]!r} is.")

    def refuse(self, *names: str) -> None:
        """Refuse these fields, unless they are empty."""
        for name in names:
            if self.get(name):
                raise MoEJaxError(f"{name} is not supported. Use a checkpoint that does not need it.")

    def by_layer(self, name: str, choices: Sequence[str]) -> list[str] | None:
        """A list with one of `choices` for each layer, if the field is there."""
        values, layers = self.get(name), self.count("num_hidden_layers")
        if values is not None and not (
            isinstance(values, list) and len(values) == layers and all(value in choices for value in values)
        ):
            raise MoEJaxError(f"{name} must list one of {', '.join(choices)} for each of the {layers} layers.")
        return values

    def layers_in(self, name: str, first: int = 0) -> list[int]:
        """The layers that a field lists, whose numbers there start at `first`."""
        values, layers = self.get(name) or [], self.count("num_hidden_layers")
        if not isinstance(values, list) or not all(type(one) is int and 0 <= one - first < layers for one in values):
            raise MoEJaxError(f"{name} must list layers by their numbers, from {first} to {layers - 1 + first}.")
        return sorted({one - first for one in values})

    def section(self, *names: str) -> "Fields":
        name, value = self._value(names, {})
        if not isinstance(value, dict):
            raise MoEJaxError(f"{name} must be a mapping, not {value!r}.")
        return Fields(value)


class Stored(NamedTuple):
    """Where a checkpoint keeps one of the model's weights.

    Attributes:
        name: The tensor's name. It may hold `{layer}`, and `{expert}` if each expert has a tensor of its own.
        part: Which of the tensor's outputs, if it holds several weights, such as the gate and the up projection.
        transposed: Unless it is quantised, the matrix is stored as `[in, out]`.
        when: If given, the name is only for the layers whose attention config passes this test.
        shape: For a vector that is stored with further axes of 1: that shape, with -1 for its own. Any such shape is
            read, and so is one with padding at its end.
        is_module: transformers holds the weight under this name, so PEFT's adapters have it. By default, the first.
    """

    name: str
    part: Literal["first_half", "second_half", "even", "odd", "first_third", "second_third", "last_third"] | None = None
    transposed: bool = False
    when: Callable[[Any], bool] | None = None
    shape: tuple[int, ...] | None = None
    is_module: bool = False


class StandIn(NamedTuple):
    """A model of another family that has the same logits: its `config.json`, and some weights' factors by path."""

    fields: dict[str, Any]
    factors: dict[str, float]


@dataclasses.dataclass(frozen=True)
class Family:
    """A model family: how to read the config, and find the weights, of one `model_type`.

    Attributes:
        read_config: Makes the decoder's config from `config.json`.
        tensors: For each weight's path in the model, with `{layer}` for the block's number, the places where
            checkpoints keep it. The first that exists is used.
        prefix: What every one of those names starts with in this family's checkpoints.
        skipped: The starts of the names of tensors that are knowingly left unread.
        defaults: The engine options that this family prefers, unless the user sets them.
        draft_tensors: As `tensors`, for a `DraftLayer`'s own weights, and for its block's if they are named unlike a
            layer's. Empty if there is none.
        respellings: Pairs of a usual prefix of tensor names, and the prefix that some checkpoints have instead.
        text_types: If the language model's fields are under `text_config`, the `model_type`s that it may have there.
        may_be_flat: A config with no `text_config` has those fields outside it.
        stand_in: If transformers cannot read this family's experts packed: gives the model that they are saved as.
        adapter_prefixes: What comes before a layer's number in the names of an exported PEFT adapter. It has each.
        cut_fields: Changes the fields of a model that is exported with only so many layers. Those that end in
            `_types` or `_pattern` have been cut already.
        new_prefix: A model that came from no checkpoint is saved under the spellings that start so, where it has them.
        names_by_path: A weight that `tensors` lacks is stored under its own path.
        draft_prefix: What the names of `draft_tensors` start with, unless that layer is stored after the last.
        unread_methods: The `quant_method`s in which transformers cannot read this family. A packed export warns.
    """

    read_config: Callable[[Fields], ModelConfig]
    tensors: Mapping[str, Sequence[Stored]]
    prefix: str = ""
    skipped: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    draft_tensors: Mapping[str, Sequence[Stored]] = dataclasses.field(default_factory=dict)
    respellings: tuple[tuple[str, str], ...] = ()
    text_types: tuple[str, ...] = ()
    stand_in: Callable[[Fields, ModelConfig], StandIn] | None = None
    may_be_flat: bool = False
    adapter_prefixes: tuple[str, ...] = ("model.layers.",)
    cut_fields: Callable[[dict[str, Any], int], None] | None = None
    new_prefix: str = ""
    names_by_path: bool = False
    draft_prefix: str = ""
    unread_methods: tuple[str, ...] = ()

    def spellings(self, name: str) -> list[str]:
        """The full names that a name or prefix from `tensors` may have in a checkpoint. The usual one is first."""
        usual = self.prefix + name
        return [usual, *(other + usual.removeprefix(own) for own, other in self.respellings if usual.startswith(own))]

    def places(self, path: str, config: ModelConfig) -> list[Stored]:
        """Where a checkpoint may keep the weight at `path`. The names are complete but for `{expert}`."""
        layer = re.match(r"layers\.(\d+)\.", path)
        key, number = (path.replace(layer[0], "layers.{layer}.", 1), layer[1]) if layer else (path, "")
        own = [Stored(f"model.{key}")] if self.names_by_path else []
        if not (listed := self.tensors.get(key) or self.draft_tensors.get(key) or own):
            raise MoEJaxError(f"The model family's table of tensors has no entry for {key!r}.")
        return [
            place._replace(name=name)
            for place in listed
            if place.when is None or place.when(config.mixer_of(int(number)))
            for name in self.spellings(place.name.replace("{layer}", number))
        ]

    def new_place(self, path: str, config: ModelConfig) -> Stored:
        """Where a model that came from no checkpoint saves the weight at `path`."""
        places = self.places(path, config)
        return next((place for place in places if place.name.startswith(self.new_prefix)), places[0])

    def layer_prefixes(self, layers: Iterable[int]) -> tuple[str, ...]:
        """How the names of these layers' tensors may start."""
        return tuple(prefix for layer in layers for prefix in self.spellings(f"model.layers.{layer}."))
