"""The folder that stands for a GGUF: its config, its tokenizer and an index of its tensors, in the package's cache.

The rest of the library then treats it as any checkpoint's folder, and a header is parsed only once. The folder's name
is a digest of all that went into it, so it is never changed, and a file that is replaced gets another.
"""

import atexit
import contextlib
import functools
import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from moe_jax.checkpoint.reading import hub
from moe_jax.checkpoint.reading.gguf.config import architecture_of, config_json, config_of
from moe_jax.checkpoint.reading.gguf.header import check_header, read_header
from moe_jax.checkpoint.reading.gguf.metadata import Metadata
from moe_jax.checkpoint.reading.gguf.names import TENSOR_INDEX, parts_of
from moe_jax.checkpoint.reading.gguf.parts import HubPart, Part
from moe_jax.checkpoint.reading.gguf.vocabulary import tokenizer_files
from moe_jax.errors import MoEJaxError
from moe_jax.files import blaming, cache_folder, read_json, writing

# The numbers of an n-gram table's hashes, which are tensors in a checkpoint, and their keys in the metadata.
_HASHES = {"multipliers": "layer_multipliers", "sizes": "head_vocab_sizes", "offsets": "head_offsets"}


def folder_for(path: Path) -> Path:
    """The folder that stands for this GGUF, or for the one that it is a part of."""
    paths = [Path(name) for name in parts_of(str(path.absolute()))]
    if os.path.exists(path) and (missing := [one for one in paths if not os.path.exists(one)]):
        raise MoEJaxError(f"{missing[0]} is missing. All {len(paths)} parts of a split GGUF must be in one folder.")
    parts = [Part(one) for one in paths]
    index = {"parts": [[part.name, *part.stamp] for part in parts]}
    return _cached(index, _digest_of_headers(parts), lambda: _describe(parts, index))


def folder_for_hub(hub_id: str, snapshot: Path, name: str) -> Path:
    """As `folder_for`, for the GGUF of this `name` in a hub model's snapshot. No weights are downloaded."""
    names = parts_of(name)
    index = {"hub_id": hub_id, "snapshot": str(snapshot), "names": names}

    def describe() -> dict[str, str]:
        with writing(tempfile.gettempdir()), tempfile.TemporaryDirectory() as scratch:
            parts = [
                Part(snapshot / one)
                if os.path.exists(snapshot / one)
                else HubPart(Path(scratch, str(number)), hub.RemoteFile(hub_id, snapshot.name, one))
                for number, one in enumerate(names)
            ]
            _digest_of_headers(parts)
            sizes = [[str(snapshot / one), len(part.file)] for one, part in zip(names, parts, strict=True)]
            return _describe(parts, index | {"parts": sizes})

    return _cached(index, "", describe)  # A commit's files never change.


def _digest_of_headers(parts: list[Part]) -> str:
    """Check each header, and hash them."""
    digest = hashlib.sha256()
    for part in parts:
        with blaming(part.name):
            digest.update(part.file[: check_header(part)])
    return digest.hexdigest()


def _cached(index: dict[str, Any], headers: str, describe: Callable[[], dict[str, str]]) -> Path:
    own_code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    name = hashlib.sha256(own_code + json.dumps([index, headers]).encode()).hexdigest()[:32]
    if _is_whole(folder := cache_folder() / "gguf" / name):
        return folder
    texts = describe()
    try:
        return _publish(folder, texts)
    except OSError:  # The cache is read-only or full.
        with writing(tempfile.gettempdir()):
            return _publish(_temporary_cache() / name, texts)


@functools.cache
def _temporary_cache() -> Path:
    folder = tempfile.mkdtemp(prefix="moe_jax-gguf-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _describe(parts: list[Part], index: dict[str, Any]) -> dict[str, str]:
    """The text of each of the folder's files. `index` says where the parts are."""
    header, factors = read_header(parts), None
    with blaming(parts[0].name):
        index = index | {"architecture": architecture_of(header), "tensors": header.tensors}
        if entry := header.tensors.get("rope_freqs.weight"):
            if entry.type != "F32" or entry.size > 2**16:
                raise MoEJaxError("Tensor rope_freqs.weight must be a short vector of float32, so the file is damaged.")
            factors = np.frombuffer(parts[entry.part].read(entry.start, entry.start + entry.size), np.float32)
        config = config_of(model := Metadata(header, factors))
        if config.get("ple_layer_ids"):
            index["hashes"] = {part: model.whole_numbers(f"ple.{key}") for part, key in _HASHES.items()}
        texts, special_ids = tokenizer_files(header.metadata, config["vocab_size"])
    texts["config.json"] = json.dumps(config_json(config, special_ids), indent=1)
    sizes = {name: len(text.encode()) for name, text in texts.items()}
    return texts | {TENSOR_INDEX: json.dumps(index | {"files": sizes})}


def _is_whole(folder: Path) -> bool:
    with contextlib.suppress(MoEJaxError, OSError):
        return all(
            (folder / name).stat().st_size == size for name, size in read_json(folder / TENSOR_INDEX)["files"].items()
        )
    return False


def _publish(folder: Path, texts: dict[str, str]) -> Path:
    """Write the files, each whole or not at all, and the index last. Other processes may be writing the same bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".{uuid.uuid4().hex}"
    try:
        for name, text in texts.items():
            draft.write_bytes(text.encode())
            draft.replace(folder / name)
    finally:
        draft.unlink(missing_ok=True)
    return folder
