"""Getting a model's files from the Hugging Face hub, or from its cache when the hub cannot be reached.

The cache has a folder `snapshots/COMMIT` for each commit of a model, and a file `refs/BRANCH` that names one of them.
Offline, that file is all that says which snapshot to use. So files are downloaded by commit, which leaves it alone,
and it is never moved from a snapshot that has weights to one that lacks some.
"""

import contextlib
import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from moe_jax.errors import MoEJaxError
from moe_jax.files import read_json, read_text, write_atomically

logger = logging.getLogger(__name__)

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
QUANT_CONFIG = "hf_quant_config.json"  # ModelOpt's description of the weights that it packed.
MAX_SHARDS = 10_000

# Glob patterns for all but the weights and `tokenizer_code`: configs, the tokenizer, and the licence.
SMALL_FILES = [
    "*.json",
    "*.jinja",
    "*.model",
    "merges.txt",
    "additional_chat_templates/*",
    "encoding/encoding_dsv32.py",  # It holds part of DeepSeek-V3.2's prompt, and is never run.
    "LICEN[CS]E*",
    "[Ll]icen[cs]e*",
    "*NOTICE*",
    "[Nn]otice*",
    "USAGE_POLICY*",
]

_MODULE_AND_CLASS = re.compile(r"(\w{1,200})\.\w+", re.ASCII)
_RELATIVE_IMPORT = re.compile(r"^[ \t]*from +\.(\w{1,200}) +import", re.ASCII | re.MULTILINE)


def tokenizer_code(folder: Path) -> list[str]:
    """The Python files that `tokenizer_config.json` names, and those that they import. Some may be absent.

    The files are only ever copied, so that transformers can open an export's tokenizer.
    """
    settings = folder / "tokenizer_config.json"
    auto_map = read_json(settings).get("auto_map") if settings.is_file() else None
    classes = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
    matches = (_MODULE_AND_CLASS.fullmatch(str(name)) for name in (classes if isinstance(classes, list) else [classes]))
    waiting, found = {f"{match[1]}.py" for match in matches if match}, set[str]()
    while waiting:
        found.add(name := waiting.pop())
        if (folder / name).is_file():
            waiting |= {f"{module}.py" for module in _RELATIVE_IMPORT.findall(read_text(folder / name))} - found
    return sorted(found)


def read_index(folder: Path) -> dict[str, str] | None:
    """Each tensor's file, or None if the weights are not in shards."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return None
    index = read_json(folder / INDEX).get("weight_map")
    if not isinstance(index, dict) or not index or not all(isinstance(name, str) for name in index.values()):
        raise MoEJaxError(f"{folder / INDEX} must have a 'weight_map' from tensor names to file names.")
    if len(names := set(index.values())) > MAX_SHARDS:
        raise MoEJaxError(f"{folder / INDEX} lists {len(names):,} files, which is above the limit of {MAX_SHARDS:,}.")
    for name in names:
        # Judged by name, since the hub's cache is made of links that lead out of the folder.
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise MoEJaxError(f"{folder / INDEX} points outside its folder, at {name!r}.")
        if not name.isprintable() or not 0 < len(name) <= 255:
            raise MoEJaxError(f"{folder / INDEX} lists {name[:255]!r}, which is not a file's name.")
    tidy = {name: Path(name).as_posix() for name in names}
    return {tensor: tidy[name] for tensor, name in index.items()}


def weight_files(folder: Path) -> list[str]:
    index = read_index(folder)
    return [SINGLE] if index is None else sorted(set(index.values()))


def has_all_weights(folder: Path) -> bool:
    return all(os.path.isfile(folder / name) for name in weight_files(folder))


_DEFAULT_REVISION = "main"
_COMMIT = re.compile(r"[0-9a-f]{40}")


class _HubError(MoEJaxError):
    def __init__(self, hub_id: str, error: Exception) -> None:
        lines = [line for line in str(error).splitlines() if line.strip()]
        self.reason = f"{type(error).__name__}: {' '.join(lines[:2])[:300].rstrip('.')}"
        super().__init__(
            f"Cannot get model {hub_id!r}: it is not a folder, and the Hugging Face hub did not supply it "
            f"({self.reason}). Check the name, the connection and the disk; a gated model needs `hf auth login`."
        )


@contextlib.contextmanager
def _asking_the_hub(hub_id: str) -> Iterator[None]:
    from huggingface_hub.errors import RevisionNotFoundError

    try:
        yield
    except RevisionNotFoundError:
        raise MoEJaxError(
            f"Model {hub_id!r} has no such revision. Name one of its branches, tags or commits."
        ) from None
    except Exception as error:  # The client passes on whatever its transport, or its parsing of a proxy's page, raises.
        raise _HubError(hub_id, error) from None


def open_snapshot(hub_id: str, revision: str | None) -> Path:
    """The cache's folder for a revision, with its small files. The folder's name is the commit."""
    from huggingface_hub import constants, model_info

    if revision is not None:
        _check_revision(revision)
    try:
        with _asking_the_hub(hub_id):
            timeout = constants.HF_HUB_ETAG_TIMEOUT
            commit = model_info(hub_id, revision=revision or _DEFAULT_REVISION, timeout=timeout).sha
            if not _COMMIT.fullmatch(str(commit)):
                raise ValueError("Its answer names no commit")
        folder = _download_small_files(hub_id, commit)
    except _HubError as error:
        if (cached := _cached_snapshot(hub_id, revision)) is None:
            raise
        if not constants.HF_HUB_OFFLINE:
            logger.warning("Using the cached %s, since the hub did not supply it (%s).", hub_id, error.reason)
        return cached
    _update_ref(folder, revision)
    return folder


def fetch(hub_id: str, revision: str | None, folder: Path, names: Sequence[str]) -> None:
    """Download those of the files that a snapshot lacks."""
    if missing := [name for name in names if not (folder / name).exists()]:
        _download(hub_id, folder.name, [glob.escape(name) for name in missing])
        _update_ref(folder, revision)


def _check_revision(revision: object) -> None:
    """Refuse a revision that is not safe as a path in the cache."""
    if not (
        isinstance(revision, str)
        and revision.isprintable()
        and len(revision.encode()) <= 200
        and not {"", ".", ".."} & set(revision.split("/"))
    ):
        raise MoEJaxError(f"revision must be a string that names a branch, a tag or a commit, not {revision!r}.")


def _download(hub_id: str, commit: str, patterns: Sequence[str], ignore: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    with _asking_the_hub(hub_id):
        return Path(snapshot_download(hub_id, revision=commit, allow_patterns=list(patterns), ignore_patterns=ignore))


def _download_small_files(hub_id: str, commit: str) -> Path:
    # The client's `*` also matches in subfolders, which hold the same model again in other formats.
    folder = _download(hub_id, commit, SMALL_FILES, ignore="*/*")
    if not (folder / "config.json").exists():
        raise MoEJaxError(f"Model {hub_id!r} has no config.json. Name one that is in transformers' format.")
    # The client warns if it matches nothing, so config.json is always named.
    patterns = ["config.json", *(pattern for pattern in SMALL_FILES if "/" in pattern)]
    code = tokenizer_code(folder)
    while True:  # Each file of the tokenizer's code may import more.
        _download(hub_id, commit, [*patterns, *code])
        code, asked = tokenizer_code(folder), code
        if code == asked:
            return folder


def _snapshot_of(ref: Path, storage: Path) -> Path | None:
    commit = read_text(ref).strip() if ref.is_file() else ""
    return storage / "snapshots" / commit if _COMMIT.fullmatch(commit) else None


def _update_ref(folder: Path, revision: str | None) -> None:
    storage = folder.parents[1]
    ref = storage / "refs" / (revision or _DEFAULT_REVISION)
    old = _snapshot_of(ref, storage)
    if revision == folder.name or old == folder:
        return
    if old is None or not any(old.glob("*.safetensors")) or has_all_weights(folder):
        try:
            write_atomically(ref, folder.name.encode())
        except MoEJaxError as error:  # The cache may be shared and read-only.
            logger.warning("Offline, this model will need revision=%r. %s", folder.name, error)


def _cached_snapshot(hub_id: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with _asking_the_hub(hub_id):
        config = try_to_load_from_cache(hub_id, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    if revision is not None or has_all_weights(folder):
        return folder

    # Another program may have moved the branch by reading a newer config. Other branches' snapshots are not ours.
    storage = folder.parents[1]
    named = {_snapshot_of(ref, storage) for ref in (storage / "refs").rglob("*")}
    others = (path.parent for path in folder.parent.glob("*/config.json") if path.parent not in named)
    if not (whole := [other for other in others if has_all_weights(other)]):
        return folder
    newest = max(whole, key=lambda other: other.stat().st_mtime)
    logger.warning("The cache lacks weights for %s at %s, so commit %s is used.", hub_id, folder.name, newest.name)
    return newest
