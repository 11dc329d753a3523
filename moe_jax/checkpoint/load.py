"""`load`: from a checkpoint to a sharded model, a slice at a time."""

import contextlib
import dataclasses
import functools
import logging
import mmap
import os
from collections.abc import Callable, Collection, Iterator
from typing import Annotated, Any

import jax
import numpy as np
import pydantic
from flax import nnx
from jax.typing import DTypeLike

from moe_jax.checkpoint import calibration
from moe_jax.checkpoint.memory import check_gpu_room, check_room
from moe_jax.checkpoint.packing import FormatMap, Packing
from moe_jax.checkpoint.reading.matching import WeightFinder, match_tower
from moe_jax.checkpoint.reading.ngrams import table_paths
from moe_jax.checkpoint.reading.peft import PeftAdapter
from moe_jax.checkpoint.reading.peft_names import CONFIG
from moe_jax.checkpoint.reading.shards import read_on_host, read_weight, values_of_view
from moe_jax.checkpoint.reading.source import Source, SourceName, open_source
from moe_jax.checkpoint.reading.tensors import Tensor, open_tensors, sampled_fingerprint, stored_dtype, tensors_under
from moe_jax.checkpoint.reading.views import View
from moe_jax.checkpoint.skeleton import (
    Site,
    draw_ngram_tables,
    fill_randomly,
    pack_chosen,
    place,
    random_weight,
    sites,
    skeleton,
    storages_of,
)
from moe_jax.checkpoint.writing.training import Checkpoints
from moe_jax.corpus.samples import Documents, Samples, read_samples
from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.files import PathName, as_path
from moe_jax.models.decoder import Model
from moe_jax.models.draft import DraftLayer
from moe_jax.models.mixers.softmax import CacheScales
from moe_jax.moe.layer import slots_of
from moe_jax.moe.replicas import first_placement
from moe_jax.moe.runtime import DEFAULT_MAX_NUM_TOKENS, Runtime, as_dtype
from moe_jax.moe.weights import ShapesOnly, WeightMaker
from moe_jax.options import CHECKED_IN_USE, Natural, Options, Whole, takes
from moe_jax.progress import track
from moe_jax.quant.packed import Storage
from moe_jax.quant.quantize import QUANTIZERS, Importance
from moe_jax.sharding import Layout
from moe_jax.sharding.layout import as_layout

logger = logging.getLogger(__name__)


class LoadOptions(Options):
    """How to load a model: the options that `load`, `LLM`, `--config` and the commands' flags share.

    Attributes:
        revision: A hub model's branch, tag or commit. By default, `main`.
        layout: How the model is spread over devices, such as `dep4`, `tep8`, `dtp2ep2` or `fsdp2-dep4`. By default,
            `single`.
        dtype: The compute type: `bfloat16`, `float16`, `float32`, or `auto` for the checkpoint's.
        param_dtype: The type of the weights that are not packed. By default, `dtype`.
        quantize: Pack an unquantised checkpoint as it is read. `int4` packs the experts, and `int4-all` also puts the
            dense layers and the output head in 8 bits. `int8` packs all three, and `fp8` the first two.
        calibration: Sample text for `quantize`, which then rounds most finely the weights that matter most to it: a
            data file, or in Python a list of texts.
        activations: `fp8` rounds the experts' inputs to FP8. By default they keep the compute type.
        kernels: `auto`, `xla`, `native`, `triton`, `tokamax`, `mosaic`, `interpret` or `unsorted`, with any
            exceptions, as in `auto,router=xla`.
        exchange: How tokens reach their experts: `all_to_all`, `allgather`, `balanced` to lend experts until a
            machine's ranks have equal work, or `auto` for the cheapest in each step.
        moe_max_num_tokens: The most token rows that a rank's experts take at once. Larger batches run in chunks.
        num_slots: Places for experts over all `ep` ranks. Spare ones hold replicas.
        replica_split: How an expert's tokens go to its replicas: `auto`, `level`, `whole` or `even`.
        adapter: A folder of training checkpoints, whose last step is put over the weights; one step of it, such as
            `run/20`; or an adapter in PEFT's format.
        random_weights: Make up weights of the right shapes and formats, the same each time. A preset has no others.
        seed: For any `random_weights`, and for an engine's samples of prompts that have no seed of their own.
        num_layers: Keep only this many of the first layers.
        progress: Show a bar on stderr.
    """

    revision: Annotated[str | None, CHECKED_IN_USE] = None
    layout: Annotated[Layout | str | None, CHECKED_IN_USE] = None
    dtype: Annotated[DTypeLike, CHECKED_IN_USE] = "auto"
    param_dtype: Annotated[DTypeLike | None, CHECKED_IN_USE] = None
    quantize: str | None = None
    calibration: Annotated[Documents | None, CHECKED_IN_USE] = None
    activations: str | None = None
    kernels: str = "auto"
    exchange: str = "auto"
    moe_max_num_tokens: Whole = DEFAULT_MAX_NUM_TOKENS
    num_slots: Whole | None = None
    replica_split: str = "auto"
    adapter: Annotated[PathName | None, CHECKED_IN_USE] = None
    random_weights: bool = False
    seed: Annotated[Natural, pydantic.Field(lt=2**31)] | None = None
    num_layers: Whole | None = None
    progress: bool = False


@takes(LoadOptions)
def load(source: SourceName, *, seed: int = 0, **options: Any) -> Model:
    """Read a checkpoint into a differentiable model. Each host reads only its own shards.

    Args:
        source: A folder of safetensors, a GGUF file, or a model's id on the Hugging Face hub, which for GGUF ends in
            a name such as `:Q4_K_M`. With `random_weights`, also a preset's name or a `config.json`.
        seed: Another one gives other `random_weights`.
    """
    loading = LoadOptions(seed=seed, **options)
    opened = open_source(source, loading.num_layers, loading.revision)
    loader = Loader(opened, make_runtime(opened, loading), loading)
    if loading.random_weights:
        check_room(loader.model)
    check_gpu_room(loader.model)
    return loader.read()


class Loader:
    """`load` in two stages: the constructor checks everything and makes `model` as shapes, and `read` fills it.

    Attributes:
        files: The stamp of each of the checkpoint's mapped files.
    """

    def __init__(self, source: Source, runtime: Runtime, options: LoadOptions) -> None:
        quantize, num_slots, random_weights = options.quantize, options.num_slots, options.random_weights
        self._source, self._options = source, options
        format, experts = storage_format(source, quantize, from_shapes=random_weights), source.config.moe.num_experts
        # Where there are tensors, they say which weights are packed, and not the config.
        self.model = skeleton(source.config, runtime, format if quantize or random_weights else None, num_slots)
        if random_weights:
            draw_ngram_tables(self.model, options.seed or 0, spread=1)
        placed = first_placement(experts, runtime.layout.ep, num_slots) if source.config.moe_layer_ids else None
        runtime.check_devices()
        self._samples, self._importance = calibration_samples(source, options), dict[str, Importance]()
        self._trained = None if options.adapter is None else open_adapter(options.adapter)
        if self._trained and not isinstance(self._trained, PeftAdapter):
            # This also finds a damaged adapter folder before the weights are read.
            self._trained.check_base_by_fingerprint(lambda: None if random_weights else sampled_fingerprint(source))
        self._tensors = None if random_weights else open_tensors(source)
        self.files = {tensor.file: tensor.stamp for tensor in (self._tensors or {}).values() if tensor.stamp}
        if self._tensors is not None:
            self._slot_to_expert = np.arange(experts) if placed is None else placed
            self._views = _match(self.model, source, self._tensors, self._slot_to_expert)
        self.model.folder, self.model.model_type = source.folder, source.fields["model_type"]
        if isinstance(self._trained, PeftAdapter):
            self._trained.check(self.model, source.stored_layers)
        place(self.model)

    def read(self, skipped: Collection[str] = ()) -> Model:
        """Fill the model in. The weights at the `skipped` paths stay shapes."""
        if self._tensors is None:
            fill_randomly(self.model, self._options.progress, self._options.seed or 0, skipped)
        else:
            self._fill([(site, view) for site, view in self._views if site.path not in skipped], self._options.progress)
        if self._trained:
            self._trained.restore(self.model)
        return self.model

    @contextlib.contextmanager
    def loaded(self, weights: list[Site]) -> Iterator[None]:
        """In place of `read`: fill only these weights, and make them shapes again at the end of the block."""
        shapes = {id(site.variable): site.variable.get_value() for site in weights}
        views = [(site, view) for site, view in self._views if id(site.variable) in shapes]
        try:
            self._fill(views, progress=False)
            yield
        finally:
            for site, _ in views:
                site.variable.set_value(shapes[id(site.variable)])

    def _fill(self, views: list[tuple[Site, View | list[View]]], progress: bool) -> None:
        self.calibrate()
        for site, view in track(views, "Loading weights", progress):
            importance = self._importance_of(site, view)
            site.variable.set_value(read_weight(view, site.variable.get_value(), site.path, site.kind, importance))
            self.drop_pages()

    def _importance_of(self, site: Site, view: View | list[View]) -> Any:
        own = self.calibrate().get(site.path)
        if own and own.feedback is not None:  # All the experts share it, so it goes to the device once.
            own = own._replace(feedback=jax.device_put(own.feedback))
        if own and isinstance(view, list):
            each = np.broadcast_to(own.weights, (self._source.config.moe.num_experts, own.weights.shape[-1]))
            return [own._replace(weights=each[expert]) for expert in self._slot_to_expert]
        return own

    def drop_pages(self) -> None:
        """Drop the files' mapped pages, which would count towards the process's memory."""
        for file in self.files:
            file.madvise(mmap.MADV_DONTNEED)

    def expert_views(self, path: str) -> list[View] | None:
        """Each expert's stored values of the stack at `path`. None for random weights."""
        views = None if self._tensors is None else next(view for site, view in self._views if site.path == path)
        assert isinstance(views, list | None)
        return views

    def expert_reader(self, path: str) -> Callable[[int], Any]:
        """In place of `read`, for the stack at `path`: a function that gives one expert's part of it, on the host."""
        number, site = self._numbered_sites[path]
        one, stack_of_one = (
            jax.tree.map(lambda x, n=n: jax.ShapeDtypeStruct((*n, *x.shape[1:]), x.dtype), site.variable.get_value())
            for n in ((), (1,))
        )
        if (views := self.expert_views(path)) is None:
            make = functools.partial(random_weight, site, number, self._options.seed or 0, stack_of_one)
            return lambda expert: jax.device_get(make(np.array([expert])))[0]
        each = self._importance_of(site, views)
        return lambda expert: read_on_host(views[expert], one, path, site.kind, each and each[expert])

    @functools.cached_property
    def _numbered_sites(self) -> dict[str, tuple[int, Site]]:
        return {site.path: (number, site) for number, site in enumerate(sites(self.model))}

    def calibrate(self) -> dict[str, Importance]:
        """What any calibration text shows of each weight. It is measured once, on one device whatever the layout."""
        if self._samples is not None:
            runtime = dataclasses.replace(self.model.runtime, layout=as_layout(None), activations=None)
            plain, progress = Loader(self._source, runtime, LoadOptions()), self._options.progress
            self._importance = calibration.measure_importance(plain.model, plain.loaded, self._samples, progress)
            self._samples = None
        return self._importance


def calibration_samples(source: Source, options: LoadOptions) -> Samples | None:
    if options.calibration is None:
        return None
    if options.quantize in (None, "fp8") or options.random_weights:
        raise MoEJaxError("calibration is for a checkpoint's own weights, with quantize 'int4', 'int4-all' or 'int8'.")
    if jax.process_count() > 1:  # Hosts that differed in a last bit would get different weights.
        raise MoEJaxError("calibration runs in one process. Save the model with moe-jax quantize, and load that.")
    sizes = source.config.vocab_size, min(calibration.WINDOW, source.config.max_positions), calibration.MOST_TOKENS
    samples, is_cut = read_samples("calibration", options.calibration, source.weights_folder(), *sizes)
    if is_cut:
        logger.info("Calibration uses the text's first %s tokens.", f"{calibration.MOST_TOKENS:,}")
    return samples


def make_runtime(source: Source, options: LoadOptions) -> Runtime:
    dtype = options.dtype
    if isinstance(dtype, str) and dtype == "auto":
        dtype = source.fields.get("dtype") or source.fields.get("torch_dtype") or stored_dtype(source) or "bfloat16"
        if not isinstance(dtype, str) or not dtype.isidentifier():
            raise MoEJaxError(f"config.json's dtype must be a name such as 'bfloat16', not {dtype!r}.")
    compute = as_dtype("dtype", dtype)
    return Runtime(
        layout=as_layout(options.layout),
        dtype=compute,
        param_dtype=compute if options.param_dtype is None else as_dtype("param_dtype", options.param_dtype),
        kernels_choice=options.kernels,
        exchange=options.exchange,
        moe_max_num_tokens=options.moe_max_num_tokens,
        replica_split=options.replica_split,
        activations=options.activations,
    )


def storage_format(source: Source, quantize: str | None, *, from_shapes: bool) -> Packing | None:
    if quantize is None:
        return source.format
    check_choice("quantize", quantize, QUANTIZERS)
    if source.format and not from_shapes:
        raise MoEJaxError(f"This checkpoint is already quantised, as {source.format}. Leave out quantize={quantize!r}.")
    return quantize


def _match(
    model: Model, source: Source, tensors: dict[str, Tensor], slot_to_expert: np.ndarray
) -> list[tuple[Site, View | list[View]]]:
    """Each weight with its stored view. A missing, extra or misshapen tensor is refused here, before any is loaded."""
    config, matcher = model.config, WeightFinder(source, tensors)
    table = (config.vocab_size, config.hidden_size)  # Without the model's padding.
    views: list[tuple[Site, View | list[View]]] = []
    for site in sites(model):
        if site.path.startswith("vision."):
            continue
        shape = table if site.path in ("embedding.weight", "head.weight") else site.variable.get_value().shape
        views.append((site, matcher.match(site, shape, slot_to_expert, model.runtime)))
    if config.tie_embeddings and matcher.has("head.weight"):
        head, embedding = (values_of_view(matcher.view(path, table)) for path in ("head.weight", "embedding.weight"))
        if not np.array_equal(head, embedding):
            raise MoEJaxError(
                "config.json ties the output head to the embeddings, but the checkpoint holds a different head. Set "
                "tie_word_embeddings to false to use it."
            )
    paths = [site.path for site, _ in views]
    for index, block in enumerate(model.layers):
        if block.ngrams is not None:
            block.ngrams.table = matcher.ngram_table(index, block.ngrams.config)
            paths += table_paths(index)
        if hasattr(block.attention, "cache_scales") and (scales := matcher.cache_scales(index)) != (1, 1):
            block.attention.cache_scales = nnx.data(CacheScales(np.array(scales, np.float32), dims=()))
    matcher.check_all_used()
    model.origin = matcher.origin(paths)
    if model.vision is not None and (tower := match_tower(model.vision, source, tensors)):
        views += [(site, tower[site.path]) for site in sites(model.vision)]
    else:
        model.vision, model.config = None, dataclasses.replace(config, vision=None)
    return views


def open_adapter(folder: PathName) -> Checkpoints | PeftAdapter:
    path = as_path(folder)
    return PeftAdapter(path) if os.path.lexists(path / CONFIG) else Checkpoints(folder, read_only=True)


def adapter_settings(folder: PathName | None, source: Source, runtime: Runtime) -> dict[str, Any] | None:
    """`add_lora`'s arguments for any adapter in a folder, without reading the model's weights."""
    if folder is None:
        return None
    if not isinstance(adapter := open_adapter(folder), PeftAdapter):
        return adapter.lora()
    model = skeleton(source.config, dataclasses.replace(runtime, layout=as_layout(None)))
    model.model_type = source.fields["model_type"]
    return adapter.lora(model)


class DraftLoader:
    """The `Loader` of the MTP draft layer, which is no part of the `Model`, and is not trained or exported.

    The model's weights may be shapes. If they are random, so are the layer's.
    """

    def __init__(self, source: Source, model: Model) -> None:
        source.check_has_draft_layer()
        self.layer = DraftLayer(model.config, WeightMaker(model.runtime, ShapesOnly()))
        is_random = model.origin is None
        # With random weights, `quantize` may have taken the place of the config's format.
        if is_random and isinstance(source.format, FormatMap) and _is_packed_by(source.format, model):
            for module in (self.layer, self.layer.block):
                pack_chosen(module, model.runtime, source.format.layers[-1])
        elif is_random or source.format is None:  # Otherwise the tensors say which weights are packed.
            packed = (pair for layer in model.layers for pair in storages_of(layer))
            usual = ((path, Storage.usual(storage.format)) for path, storage in packed)
            pack_chosen(self.layer.block, model.runtime, usual)
        self._views = None if is_random else self._match(source)
        place(self.layer)

    def read(self) -> DraftLayer:
        if self._views is None:
            fill_randomly(self.layer)
        for site, view in self._views or ():
            site.variable.set_value(read_weight(view, site.variable.get_value(), site.path))
        return self.layer

    def _match(self, source: Source) -> list[tuple[Site, View | list[View]]]:
        number, family = source.stored_layers, source.family
        prefixes = (*family.spellings(family.draft_prefix),) if family.draft_prefix else family.layer_prefixes([number])
        if not (tensors := tensors_under(source, prefixes)):
            raise MoEJaxError(
                f"The speculative method 'mtp' needs the tensors {prefixes[0]}*, and this checkpoint has none. "
                "Use 'ngram'."
            )
        assert self.layer.block.moe is not None
        names = {**family.tensors, **family.draft_tensors}
        own = dataclasses.replace(source, family=dataclasses.replace(family, tensors=names))
        finder, slots = WeightFinder(own, tensors), slots_of(self.layer.block.moe)
        stored = [
            site._replace(path=f"layers.{number}.{site.path.removeprefix('block.')}") for site in sites(self.layer)
        ]
        return [
            (site, finder.match(site, site.variable.get_value().shape, slots, self.layer.runtime)) for site in stored
        ]


def _is_packed_by(format: FormatMap, model: Model) -> bool:
    declared = {storage.format for layer in format.layers for _, storage in layer}
    return any(storage.format in declared for _, storage in storages_of(model))
