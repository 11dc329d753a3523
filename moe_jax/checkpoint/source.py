"""Finding a checkpoint and reading its config. Weights are not touched, or downloaded, until they are asked for."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from moe_jax.catalog import presets
from moe_jax.checkpoint.storage import declared_format
from moe_jax.errors import MoEJaxError, check_count, suggest
from moe_jax.files import read_json, read_yaml
from moe_jax.models import families
from moe_jax.models.config import ModelConfig
from moe_jax.models.families import Family
from moe_jax.models.families.family import Fields

type SourceName = str | os.PathLike[str]

SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt"]


@dataclasses.dataclass(frozen=True)
class Source:
    """A preset has no folder, and `hub_id` says where its weights are published."""

    folder: Path | None
    hub_id: str | None
    fields: Fields
    family: Family
    config: ModelConfig
    format: str | None

    def fetch(self, names: Sequence[str]) -> None:
        """Make sure that a hub model's files are in the folder."""
        if self.hub_id and self.folder and not all((self.folder / name).exists() for name in names):
            _download(self.hub_id, names, revision=self.folder.name)  # The folder is named after its commit.


def open_source(name: SourceName, num_layers: int | None = None) -> Source:
    """A folder or a config file if one has that name, else a preset, else a hub id."""
    if not isinstance(name, str | os.PathLike):
        raise MoEJaxError(f"A model is named by a folder or a hub id, not by a {type(name).__name__}.")
    text, hub_id = os.fspath(name), None
    path, preset = Path(os.path.expanduser(text)), presets().get(text.lower().replace("_", "-"))
    folder: Path | None
    if text and os.path.isdir(path):
        folder, path = path.absolute(), path / "config.json"
    elif text.endswith(".json") or os.path.isfile(path):
        folder = path.parent.absolute() if path.name == "config.json" else None
    elif preset:
        folder, path = None, preset
    elif isinstance(name, str) and text.count("/") == 1 and not text.startswith((".", "/", "~")):
        folder, hub_id = _download(text, SMALL_FILES), text
        path = folder / "config.json"
    else:
        raise MoEJaxError(
            f"Unknown model {text!r}: it is not a folder, a hub id such as "
            f"'ibm-granite/granite-3.1-1b-a400m-instruct', or a preset. {suggest(text, presets())}"
        )
    if path == preset:
        content = read_yaml(path)
        hub_id, fields = content["hub_id"], Fields(content["config"])
    else:
        fields = Fields(read_json(path))
    try:
        # A multimodal model nests its language model's fields, which win over the outer ones.
        fields = Fields(fields | fields.section("text_config") | {"model_type": fields.get("model_type")})
        family = families.get(fields["model_type"])
        config, format = family.read_config(fields), declared_format(fields)
    except MoEJaxError as error:
        raise MoEJaxError(f"{path}: {error}") from None
    return Source(folder, hub_id, fields, family, _first_layers(config, num_layers), format)


def _first_layers(config: ModelConfig, count: int | None) -> ModelConfig:
    if count is None:
        return config
    check_count("num_layers", count)
    if count > config.num_layers:
        raise MoEJaxError(f"num_layers = {count} is more than the model's {config.num_layers}.")
    return dataclasses.replace(config, num_layers=count)


def _download(hub_id: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError

    try:
        # Subfolders hold the same weights again in other formats.
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=list(patterns), ignore_patterns="*/*"))
    except (OSError, HFValidationError) as error:
        cause = str(error).strip().splitlines()[0].rstrip(".")
        raise MoEJaxError(
            f"Cannot get model {hub_id!r}: it is not a folder, and the Hugging Face hub did not supply it ({cause}). "
            "Check the name and the connection; a gated model needs `hf auth login`."
        ) from None
