"""Finding a checkpoint and reading its config. Weights are not touched, or downloaded, until they are asked for."""

import copy
import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from moe_jax.catalog import presets
from moe_jax.checkpoint.packing import Packing
from moe_jax.checkpoint.reading import hub
from moe_jax.checkpoint.reading.formats import add_settings_file, declared_format
from moe_jax.checkpoint.reading.gguf import names as gguf_names
from moe_jax.checkpoint.stand_ins import ORIGINAL, as_original
from moe_jax.errors import MoEJaxError, check_count, suggest
from moe_jax.files import blaming, read_json, read_yaml
from moe_jax.models import families, parts
from moe_jax.models.config import ModelConfig
from moe_jax.models.decoder import Model
from moe_jax.models.families import Family
from moe_jax.models.families.family import Fields

if TYPE_CHECKING:  # The gguf package is imported only when such a file is opened.
    from moe_jax.checkpoint.reading.gguf.checkpoint import Gguf

type SourceName = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Source:
    """A model's source with its config read: a folder, a GGUF, a hub model, a preset or a lone `config.json`.

    Attributes:
        folder: None for a preset or a lone config. For a GGUF, the folder in the cache that stands for it.
        hub_id: Where a hub model came from, or where a preset's weights are published.
        fields: The language model's part of `config.json`, with the family's defaults for the keys that it lacks.
        commit: A hub model's commit. None for any other source.
        stand_in: If the model was saved as its family's `StandIn`, that model, whose names the tensors have.
    """

    folder: Path | None
    hub_id: str | None
    fields: Fields
    family: Family
    config: ModelConfig
    format: Packing | None
    commit: str | None = None
    stand_in: "Source | None" = None

    def weights_folder(self) -> Path:
        if self.folder is None:
            kind = "A preset" if self.hub_id else "A lone config"
            published = f", or name the published model, {self.hub_id}" if self.hub_id else ""
            raise MoEJaxError(f"{kind} has no weights. Pass random_weights=True (--random-weights){published}.")
        return self.folder

    def gguf(self) -> "Gguf | None":
        """The GGUF that holds the weights, if one does."""
        if self.folder is None or not os.path.exists(self.folder / gguf_names.TENSOR_INDEX):
            return None
        from moe_jax.checkpoint.reading.gguf.checkpoint import Gguf

        layers = self.stored_layers + min(self.draft_layers, 1)
        return Gguf(self.folder, self.family, self.family.read_config(Fields(self.fields)), layers)

    @property
    def stored_layers(self) -> int:
        """The checkpoint's layers, of which the model may keep fewer. Any draft layers are stored after them."""
        return self.fields.count("num_hidden_layers", default=self.config.num_layers)

    @property
    def draft_layers(self) -> int:
        return self.fields.count("num_nextn_predict_layers", default=0, minimum=0)

    def check_has_draft_layer(self) -> None:
        """Refuse what the config rules out. Of a layer that is stored apart, only its tensors tell."""
        if not self.family.draft_tensors or not (self.family.draft_prefix or self.draft_layers):
            raise MoEJaxError(
                "The speculative method 'mtp' needs a checkpoint with a draft layer (num_nextn_predict_layers), as "
                "DeepSeek's, GLM's and Qwen3.5's have. Use 'ngram'."
            )

    def unread_prefixes(self) -> tuple[str, ...]:
        """The starts of the names of the tensors that the language model does not read."""
        layers = range(self.config.num_layers, self.stored_layers + self.draft_layers)
        return (*self.family.skipped, *self.family.layer_prefixes(layers))


class _Found(NamedTuple):
    """What a model's name stands for. `path` is a `config.json`, a preset or a GGUF file."""

    path: Path
    folder: Path | None = None
    hub_id: str | None = None
    commit: str | None = None
    is_preset: bool = False


def _find(name: SourceName, revision: str | None) -> _Found:
    text = os.fspath(name)
    path, preset = Path(os.path.expanduser(text)), presets().get(text.lower().replace("_", "-"))
    place, quantisation = text.rsplit(":", 1) if ":" in text and not os.path.exists(path) else (text, None)
    if place and os.path.isdir(folder := Path(os.path.expanduser(place))):
        files = gguf_names.files_in(folder)
        if quantisation is not None or gguf_names.has_only_gguf(files):
            return _Found(folder / gguf_names.choose(files, quantisation, place))
        return _Found(folder / "config.json", folder.absolute())
    if text.endswith(".json") or os.path.isfile(path) or (quantisation is None and gguf_names.is_gguf(path)):
        return _Found(path, path.parent.absolute() if path.name == "config.json" else None)
    if preset:
        return _Found(preset, is_preset=True)
    if isinstance(name, str) and place.count("/") == 1 and not place.startswith((".", "/", "~")):
        snapshot, gguf = hub.open_snapshot(place, revision, quantisation)
        return _Found(snapshot / (gguf or "config.json"), snapshot, text, snapshot.name)
    raise MoEJaxError(
        f"Unknown model {text!r}: it is not a folder, a GGUF file, a hub id such as "
        f"'ibm-granite/granite-3.1-1b-a400m-instruct', or a preset. {suggest(text, presets())}"
    )


def open_source(name: SourceName, num_layers: int | None = None, revision: str | None = None) -> Source:
    """Read the config of `name`: a folder, a GGUF or a config file if one exists, else a preset, else a hub id."""
    if not isinstance(name, str | os.PathLike):
        raise MoEJaxError(f"A model is named by a folder or a hub id, not by a {type(name).__name__}.")
    path, folder, hub_id, commit, is_preset = _find(name, revision)
    if revision is not None and commit is None:
        raise MoEJaxError(
            f"revision = {revision!r} is only for a hub id, and {os.fspath(name)!r} is not one. Leave it out."
        )
    if is_preset:
        content = read_yaml(path)
        hub_id, fields = content["hub_id"], Fields(content["config"])
    elif gguf_names.is_gguf(path):
        from moe_jax.checkpoint.reading.gguf.folder import folder_for, folder_for_hub

        if hub_id and folder:
            folder = folder_for_hub(hub_id.partition(":")[0], folder, path.relative_to(folder).as_posix())
        else:
            folder = folder_for(path)
        fields = Fields(read_json(folder / "config.json"))
    else:
        fields = Fields(read_json(path))
    with blaming(path):
        fields, family, config = _read(fields)
    config = _first_layers(config, num_layers)
    source = Source(folder, hub_id, fields, family, config, None, commit)
    if gguf := source.gguf():
        gguf.report_widening()
        return dataclasses.replace(source, format=gguf.format(config.num_layers, source.stored_layers))
    with blaming(add_settings_file(fields, folder) or path):
        source = dataclasses.replace(source, format=declared_format(fields, family, config))
        if ORIGINAL not in fields:
            return source
        fields, family, config = _read(Fields(as_original(fields)))
        if not family.stand_in:
            raise MoEJaxError(f"{ORIGINAL} names a family that is never saved as another. Remove it.")
        config = _first_layers(config, num_layers)
        return dataclasses.replace(source, fields=fields, family=family, config=config, stand_in=source)


def source_of_fields(fields: Mapping[str, Any], folder: Path | None = None, num_layers: int | None = None) -> Source:
    """A `Source` for a config in no file. `folder` has the tokenizer, and any tensors that the model does not read."""
    own, family, config = _read(Fields(copy.deepcopy(fields)))
    return Source(folder, None, own, family, _first_layers(config, num_layers), None)


def config_of(model: Model) -> dict[str, Any]:
    """A model's whole `config.json`."""
    if model.config_json is not None:
        return json.loads(model.config_json)
    if model.folder is None:
        raise MoEJaxError("This model's config.json is needed, and it has none. Use a checkpoint, or moe_jax.create.")
    return as_original(read_json(model.folder / "config.json"))


def _read(whole: Fields) -> tuple[Fields, Family, ModelConfig]:
    has_parts = whole.get("model_type") == parts.MODEL_TYPE
    fields = families.language_fields(Fields(whole, model_type=whole.get(parts.BASE_TYPE)) if has_parts else whole)
    family = families.get(fields["model_type"])
    if has_parts:
        family = parts.extended(family, whole.section(parts.PARTS))
    config = family.read_config(fields)
    fields.count("num_nextn_predict_layers", default=0, minimum=0)
    return fields, family, config


def _first_layers(config: ModelConfig, count: int | None) -> ModelConfig:
    if count is None:
        return config
    check_count("num_layers", count)
    if count > config.num_layers:
        raise MoEJaxError(f"num_layers = {count} is more than the model's {config.num_layers}.")
    return dataclasses.replace(config, num_layers=count)
