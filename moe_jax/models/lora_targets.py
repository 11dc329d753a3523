"""The weights that each of `add_lora`'s targets and `modules_to_save` stands for."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from flax import nnx

from moe_jax.models.block import Block, block_in
from moe_jax.models.decoder import Model
from moe_jax.models.layers import MLP, LayerNorm, Linear, RMSNorm, TokenTable
from moe_jax.models.mixers.linear_attention import Mamba2
from moe_jax.models.mixers.pooling import Pooler
from moe_jax.moe.experts import Experts, Gated, GatedMLP, LatentSpace
from moe_jax.moe.layer import MoE, moe_layers
from moe_jax.moe.routing import Router
from moe_jax.moe.weights import Adapter, PackedWeight, adapter_of, is_callers

ALL_LINEAR, NORMS = "all-linear", "norms"
IN_A_LAYER = ("experts", "shared_experts", "router")  # The targets that any module with `MoE` layers has.
LINEAR = ("attention", "kv_b_proj", "mlp", *IN_A_LAYER, "other")
TABLES = ("embedding", "head")
_BY_NAME = {"kv_up": "kv_b_proj", "shared_gate": "shared_experts"}


class Weight(NamedTuple):
    """One of a model's own weights, as the attribute `name` of a `module`.

    Attributes:
        start: The path of its block, such as `layers.3.`, or else empty.
        within: The rest of its path.
        group: The target that gives it an adapter, or `norms`, or None.
        layer: The `MoE` that it is in, if any.
    """

    start: str
    within: str
    module: nnx.Module
    name: str
    group: str | None
    layer: MoE | None

    @property
    def path(self) -> str:
        return self.start + self.within

    @property
    def variable(self) -> nnx.Variable:
        return getattr(self.module, self.name)

    @property
    def adapter(self) -> Adapter | None:
        return adapter_of(self.module, self.name)

    @property
    def can_be_trained(self) -> bool:
        return isinstance(self.variable, nnx.Param | PackedWeight)

    @property
    def is_saved(self) -> bool:
        """Whether it is trained in full beside the adapters."""
        return isinstance(self.variable, nnx.LoRAParam)

    def is_named_by(self, name: str) -> bool:
        """Whether `name` is its group, or the start of its path, with or without its block's."""
        return name == self.group or any(f"{path}.".startswith(f"{name}.") for path in (self.path, self.within))


def weights_of(model: nnx.Module, head: TokenTable | None = None) -> list[Weight]:
    """A decoder's weights, with any new `head`; or those of any other module's `MoE` layers."""
    if not isinstance(model, Model):
        layers = (("".join(f"{key}." for key in path), layer) for path, layer in moe_layers(model))
        return [weight for start, layer in layers for weight in _walk(layer, start)]
    blocks = ((f"layers.{index}.", block_in(layer)) for index, layer in enumerate(model.layers))
    found = [weight for start, block in blocks if block for weight in _walk(block, start)]
    others = {name: getattr(model, name) for name in ("embedding", "head_connection", "norm")}
    for name, module in (others | {"head": head or model.head}).items():
        for weight in _walk(module, "", f"{name}.") if isinstance(module, nnx.Module) else ():
            found.append(weight._replace(group=name) if isinstance(module, TokenTable) else weight)
    return found


def _walk(module: nnx.Module, start: str, within: str = "", above: Sequence[nnx.Module] = ()) -> Iterator[Weight]:
    layer = next((one for one in (module, *above) if isinstance(one, MoE)), None)
    for name, value in vars(module).items():
        if isinstance(value, nnx.Variable) and not is_callers(value):
            yield Weight(start, within + name, module, name, _group(module, name, above), layer)
        elif isinstance(value, nnx.Module) and name not in ("lora", "frozen"):
            yield from _walk(value, start, f"{within}{name}.", (*above, module))


def _group(module: nnx.Module, name: str, above: Sequence[nnx.Module]) -> str | None:
    match module:
        case RMSNorm() | LayerNorm():
            return NORMS
        case LatentSpace():
            return NORMS if name == "norm" else "other"
        case Experts():
            return "experts" if name in Gated._fields else None
        case GatedMLP():
            return "mlp" if isinstance(module, MLP) else "shared_experts"
        case Router() if name == "weight":
            return "router"
        case Linear() if name == "weight":
            # transformers holds GLM's pooling gate as a bare parameter of the indexer, which PEFT cannot then adapt.
            pooler = above[-1] if above else None
            if isinstance(pooler, Pooler) and (pooler.field, pooler.pooling) == ("index_keys", "gated"):
                return None
            if len(above) != 2 or not isinstance(above[0], Block) or above[0].attention is not above[1]:
                return "other"
            # PEFT refuses an adapter on Mamba-2's output.
            return None if isinstance(above[1], Mamba2) and module is above[1].out else "attention"
    return _BY_NAME.get(name)


def named_by(names: Sequence[str], weights: Sequence[Weight]) -> list[Weight]:
    """The weights that `modules_to_save` trains. A linear map, a router or a layer's experts is taken whole."""

    def unit(weight: Weight) -> object:
        return id(weight.module) if isinstance(weight.module, Linear | Router | Experts) else weight.path

    trainable = [weight for weight in weights if weight.can_be_trained]
    chosen = {unit(weight) for weight in trainable if any(map(weight.is_named_by, names))}
    return [weight for weight in trainable if unit(weight) in chosen]


def shortest_names(chosen: Sequence[Weight], weights: Sequence[Weight]) -> list[str]:
    """The paths of the `chosen` weights. One that is chosen in every block that has it is named once, for them all."""
    paths = {weight.path for weight in chosen}
    in_part = {weight.within for weight in weights if weight.path not in paths}
    return sorted({weight.path if weight.within in in_part else weight.within for weight in chosen})
