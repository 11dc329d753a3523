"""The files of a Hugging Face checkpoint, and getting them from the hub, or from its cache if that fails."""

import contextlib
import glob
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from moe_jax.checkpoint.reading.gguf import names as gguf_names
from moe_jax.errors import MoEJaxError
from moe_jax.files import read_json, read_text

logger = logging.getLogger(__name__)

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
QUANT_CONFIG = "hf_quant_config.json"  # ModelOpt's description of the weights that it packed.
_MAX_SHARDS = 10_000

# Glob patterns for all but the weights and `tokenizer_code`: configs, the tokenizer, and the licence.
SMALL_FILES = [
    "*.json",
    "*.jinja",
    "*.model",
    "merges.txt",
    "additional_chat_templates/*",
    "encoding/encoding_dsv*.py",  # It holds part of DeepSeek-V3.2's or V4's prompt, and is never run.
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


def weight_files(folder: Path, is_wanted: Callable[[str], bool] = lambda name: True) -> list[str]:
    """The names of the files that hold the wanted tensors."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    index = read_json(folder / INDEX).get("weight_map")
    if not isinstance(index, dict) or not index or not all(isinstance(name, str) for name in index.values()):
        raise MoEJaxError(f"{folder / INDEX} must have a 'weight_map' from tensor names to file names.")
    if len(names := set(index.values())) > _MAX_SHARDS:
        raise MoEJaxError(f"{folder / INDEX} lists {len(names):,} files, which is above the limit of {_MAX_SHARDS:,}.")
    for name in names:
        # Judged by name, since the hub's cache is made of links that lead out of the folder.
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise MoEJaxError(f"{folder / INDEX} points outside its folder, at {name!r}.")
        if not name.isprintable() or not 0 < len(name) <= 255:
            raise MoEJaxError(f"{folder / INDEX} lists {name[:255]!r}, which is not a file's name.")
    wanted = {name for tensor, name in index.items() if is_wanted(tensor)}
    return sorted({Path(name).as_posix() for name in wanted})


def _has_all_weights(folder: Path) -> bool:
    return all(os.path.isfile(folder / name) for name in weight_files(folder))


class _HubError(MoEJaxError):
    """The hub's failure to supply a model, after which the cache may still have it."""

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


def open_snapshot(hub_id: str, revision: str | None, quantisation: str | None = None) -> tuple[Path, str | None]:
    """The cache's folder for a revision, whose name is the commit, and the name of the GGUF in it if the model is one.

    The folder has the model's small files. No weights are downloaded, and so no GGUF.
    """
    from huggingface_hub import constants, model_info

    if revision is not None and not (isinstance(revision, str) and revision):
        raise MoEJaxError(f"revision must be a string that names a branch, a tag or a commit, not {revision!r}.")
    try:
        with _asking_the_hub(hub_id):  # A download has no timeout, and would fall back to the cache without a word.
            info = model_info(hub_id, revision=revision or "main", timeout=constants.HF_HUB_ETAG_TIMEOUT)
        files = [file.rfilename for file in info.siblings or ()]
        if quantisation is None and not gguf_names.has_only_gguf(files):
            return _download_small_files(hub_id, revision), None
        name = gguf_names.choose(files, quantisation, hub_id)
        return _download(hub_id, revision, [".gitattributes"]), name  # Any download makes the folder.
    except _HubError as error:
        if (cached := _cached_model(hub_id, revision, quantisation)) is None:
            raise
        if not constants.HF_HUB_OFFLINE:
            logger.warning("Using the cached %s, since the hub did not supply it (%s).", hub_id, error.reason)
        return cached


def fetch(hub_id: str, folder: Path, names: Sequence[str]) -> None:
    """Download those of the files that a snapshot lacks."""
    if missing := [name for name in names if not (folder / name).exists()]:
        _download(hub_id, folder.name, [glob.escape(name) for name in missing])


class RemoteFile:
    """A file of a hub model's commit, of which parts are read without downloading the rest."""

    def __init__(self, hub_id: str, commit: str, name: str) -> None:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        self.hub_id, self.name = hub_id, name
        with _asking_the_hub(hub_id):
            self._url = hf_hub_url(hub_id, name, revision=commit)
            self.size = int(get_hf_file_metadata(self._url).size)

    def read(self, start: int, end: int) -> bytes:
        from huggingface_hub import constants, get_session
        from huggingface_hub.utils import build_hf_headers

        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        options = {"headers": headers, "follow_redirects": True, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
        with _asking_the_hub(self.hub_id), get_session().stream("GET", self._url, **options) as response:
            response.raise_for_status()
            data, position = bytearray(), start if response.status_code == 206 else 0  # A mirror may ignore the range.
            for piece in response.iter_bytes():
                data += piece[max(start - position, 0) : end - position]
                if (position := position + len(piece)) >= end:
                    return bytes(data)
            raise OSError(f"{self.name} ends at byte {position:,}")


def _download(hub_id: str, revision: str | None, patterns: list[str], ignore: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    with _asking_the_hub(hub_id):
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=patterns, ignore_patterns=ignore))


def _download_small_files(hub_id: str, revision: str | None) -> Path:
    # The client's `*` also matches in subfolders, which hold the same model again in other formats.
    folder = _download(hub_id, revision, SMALL_FILES, ignore="*/*")
    if not (folder / "config.json").exists():
        raise MoEJaxError(f"Model {hub_id!r} has no config.json. Name one that is in transformers' format.")
    # The client warns if it matches nothing, so config.json is always named.
    patterns = ["config.json", *(pattern for pattern in SMALL_FILES if "/" in pattern)]
    code = tokenizer_code(folder)
    while True:  # Each file of the tokenizer's code may import more.
        _download(hub_id, folder.name, [*patterns, *code])
        code, asked = tokenizer_code(folder), code
        if code == asked:
            return folder


def _cached_model(hub_id: str, revision: str | None, quantisation: str | None) -> tuple[Path, str | None] | None:
    """As `open_snapshot`, from the cache alone."""
    from huggingface_hub import constants, scan_cache_dir
    from huggingface_hub.errors import CacheNotFound

    folder = _cached_snapshot(hub_id, revision) if quantisation is None else None
    if folder is not None and not gguf_names.has_only_gguf(gguf_names.files_in(folder)):
        return folder, None
    try:
        repos = [
            repo
            for repo in scan_cache_dir(constants.HF_HUB_CACHE).repos
            if (repo.repo_type, repo.repo_id) == ("model", hub_id)
        ]
    except CacheNotFound:
        return None
    # Fetching another quantisation may have moved the branch, away from the snapshot that has this one.
    snapshots = sorted(
        (one for repo in repos for one in repo.revisions), key=lambda one: (not one.refs, -one.last_modified)
    )
    for one in snapshots:
        if (revision or "main") in (*one.refs, one.commit_hash) or (revision is None and not one.refs):
            with contextlib.suppress(MoEJaxError):
                return one.snapshot_path, gguf_names.choose(
                    gguf_names.files_in(one.snapshot_path), quantisation, hub_id
                )
    return None


def _cached_snapshot(hub_id: str, revision: str | None) -> Path | None:
    from huggingface_hub import scan_cache_dir, try_to_load_from_cache

    with _asking_the_hub(hub_id):
        config = try_to_load_from_cache(hub_id, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    if revision is not None or _has_all_weights(folder):
        return folder

    # Reading a newer config moves the branch, away from the cached weights. Other branches' snapshots are not ours.
    repos = (repo for repo in scan_cache_dir(folder.parents[2]).repos if repo.repo_path.name == folder.parents[1].name)
    others = [one.snapshot_path for repo in repos for one in repo.revisions if not one.refs]
    if not (whole := [other for other in others if (other / "config.json").exists() and _has_all_weights(other)]):
        return folder
    newest = max(whole, key=lambda other: other.stat().st_mtime)
    logger.warning("The cache lacks weights for %s at %s, so commit %s is used.", hub_id, folder.name, newest.name)
    return newest
