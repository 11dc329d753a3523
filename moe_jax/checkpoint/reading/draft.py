"""Reading a checkpoint's MTP draft layer. It is no part of the `Model`, and is not trained or exported."""

from moe_jax.checkpoint.reading.formats import SelectiveFormat
from moe_jax.checkpoint.reading.matching import View, WeightFinder
from moe_jax.checkpoint.reading.shards import read_weight
from moe_jax.checkpoint.reading.source import Source
from moe_jax.checkpoint.reading.tensors import tensors_under
from moe_jax.checkpoint.skeleton import Site, fill_randomly, pack_chosen, place, sites
from moe_jax.errors import MoEJaxError
from moe_jax.models.block import DraftLayer
from moe_jax.models.decoder import Model
from moe_jax.moe.layer import slots_of
from moe_jax.moe.weights import ShapesOnly, WeightMaker
from moe_jax.quant.packed import Packed


def check_has_draft_layer(source: Source) -> None:
    if not source.family.draft_tensors or not source.fields.count("num_nextn_predict_layers", default=0, minimum=0):
        raise MoEJaxError(
            "The speculative method 'mtp' needs a checkpoint with a draft layer (num_nextn_predict_layers), as "
            "DeepSeek-V3's and GLM-5's have. Use 'ngram'."
        )


def _formats_in(model: Model) -> set[str]:
    weights = (site.variable.get_value() for site in sites(model))
    return {weight.format for weight in weights if isinstance(weight, Packed)}


class DraftLoader:
    """The `Loader` of the MTP layer. The model's weights may be shapes; if they are random, so are the layer's."""

    def __init__(self, source: Source, model: Model) -> None:
        check_has_draft_layer(source)
        self.layer = DraftLayer(model.config, WeightMaker(model.runtime, ShapesOnly()))
        is_random = model.origin is None
        # With random weights, `quantize` may have taken the place of the config's format.
        if is_random and isinstance(source.format, SelectiveFormat) and source.format in _formats_in(model):
            for module in (self.layer, self.layer.block):
                pack_chosen(module, model.runtime, source.format, source.format.layers[-1])
        elif is_random or source.format is None:  # Otherwise the tensors say which weights are packed.
            self._pack_like(model)
        self._views = None if is_random else self._match(source)
        place(self.layer)

    def read(self) -> DraftLayer:
        if self._views is None:
            fill_randomly(self.layer)
        for site, view in self._views or ():
            site.variable.set_value(read_weight(view, site.variable.get_value(), site.path))
        return self.layer

    def _pack_like(self, model: Model) -> None:
        last = {site.path: site.variable.get_value() for site in sites(model.layers[-1])}
        for site in sites(self.layer.block):
            if isinstance(like := last.get(site.path), Packed):
                site.pack(model.runtime, like.format)

    def _match(self, source: Source) -> list[tuple[Site, View | list[View]]]:
        number = source.fields.count("num_hidden_layers")
        prefixes = source.family.layer_prefixes([number])
        if not (tensors := tensors_under(source, prefixes)):
            raise MoEJaxError(
                f"The speculative method 'mtp' needs the tensors {prefixes[0]}*, and this checkpoint has none. "
                "Use 'ngram'."
            )
        assert self.layer.block.moe is not None
        finder, slots = WeightFinder(source, tensors), slots_of(self.layer.block.moe)
        stored = [
            site._replace(path=f"layers.{number}.{site.path.removeprefix('block.')}") for site in sites(self.layer)
        ]
        return [
            (site, finder.match(site, site.variable.get_value().shape, slots, self.layer.runtime)) for site in stored
        ]
