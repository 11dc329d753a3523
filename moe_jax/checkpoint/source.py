"""Finding a checkpoint and reading its config. Weights are not touched, or downloaded, until they are asked for."""

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from moe_jax.errors import MoEJaxError
from moe_jax.models.config import ModelConfig
from moe_jax.models.families import Family, Fields, family_of
from moe_jax.options import read_text

type SourceName = str | os.PathLike[str]

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt"]


@dataclasses.dataclass(frozen=True)
class Source:
    folder: Path
    hub_id: str | None
    fields: Fields
    family: Family
    config: ModelConfig

    def fetch(self, names: Sequence[str]) -> None:
        """Make sure that a hub model's files are in the folder."""
        if self.hub_id and not all((self.folder / name).exists() for name in names):
            _download(self.hub_id, names, revision=self.folder.name)  # The folder is named after its commit.


def open_source(name: SourceName) -> Source:
    """A folder, or else a hub id."""
    if not isinstance(name, str | os.PathLike):
        raise MoEJaxError(f"A model is named by a folder or a hub id, not by a {type(name).__name__}.")
    path, hub_id = Path(name).expanduser(), None
    if name == "" or not os.path.isdir(path):
        if not isinstance(name, str) or name.count("/") != 1 or name.startswith((".", "/", "~")) or path.exists():
            raise MoEJaxError(
                f"Unknown model {os.fspath(name)!r}: it is not a folder, nor a hub id such as "
                "'ibm-granite/granite-3.1-1b-a400m-instruct'."
            )
        path, hub_id = _download(name, _SMALL_FILES), name
    fields = Fields(read_json(path / "config.json"))
    try:
        family = family_of(fields)
        return Source(path.absolute(), hub_id, fields, family, family.read_config(fields))
    except MoEJaxError as error:
        raise MoEJaxError(f"{path / 'config.json'}: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise MoEJaxError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise MoEJaxError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value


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
