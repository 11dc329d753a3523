"""Which GGUF files a name stands for: one quantisation among many, and the parts of a split file."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from moe_jax.errors import MoEJaxError
from moe_jax.files import reading

MAGIC = b"GGUF"
# In the folder that stands for a GGUF, the index of its tensors. An export would copy it if its name ended in .json.
TENSOR_INDEX = "gguf.index"

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_NO_MODEL = re.compile(r"mmproj|^mtp-|^ple-|^imatrix|^(?!.*q\d).*imatrix\.gguf$", re.IGNORECASE)
_MOST_PARTS = 1000


def is_gguf(path: Path) -> bool:
    """Whether a file is named as a GGUF, or else starts as one. Ollama's have no suffix."""
    if path.suffix.lower() == ".gguf":
        return not os.path.isdir(path)
    if not os.path.isfile(path):
        return False
    with reading(path), open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def parts_of(name: str) -> list[str]:
    """The names of all the parts of a split file, from that of any one. A whole file is its own only part."""
    if not (part := _PART.search(name)):
        return [name]
    if not 1 <= (count := int(part[2])) <= _MOST_PARTS:
        raise MoEJaxError(f"{name} is one of {count:,} parts, and a GGUF may have from 1 to {_MOST_PARTS:,}.")
    return [_PART.sub(f"-{number:05}-of-{count:05}", name) for number in range(1, count + 1)]


def files_in(folder: Path) -> list[str]:
    """The files in a folder and in its subfolders, where publishers put the parts of a large quantisation."""
    return [path.relative_to(folder).as_posix() for pattern in ("*", "*/*") for path in folder.glob(pattern)]


def models_among(files: Iterable[str]) -> list[str]:
    """The first part of each GGUF model. Towers, draft layers, lone tables and importance matrices are left out."""
    ggufs = (name for name in files if name.lower().endswith(".gguf") and not _NO_MODEL.search(Path(name).name))
    return sorted({_PART.sub(r"-00001-of-\2", name) for name in ggufs})


def has_only_gguf(files: Iterable[str]) -> bool:
    """Whether the weights of a folder or a repository are GGUF files. It may have a config.json all the same."""
    files = list(files)
    return bool(models_among(files)) and not any("/" not in name and ".safetensors" in name for name in files)


def choose(files: Iterable[str], quantisation: str | None, place: str) -> str:
    """The first part of the model that `quantisation` names, or of the only one. `place` is where the files are."""
    if not (models := models_among(files)):
        raise MoEJaxError(f"{place} has no GGUF model. Leave out ':{quantisation}'.")
    labels, wanted = _labels(models), (quantisation or "").lower()
    word = re.compile(rf"(^|[-./]){re.escape(wanted)}($|[-./])")
    exact = [name for name in models if wanted in (labels[name].lower(), name.lower(), Path(name).name.lower())]
    found = models if quantisation is None else exact or [name for name in models if word.search(name.lower())]
    if len(found) == 1:
        return found[0]
    choices = [labels[name] for name in found or models]
    problem = "several GGUF models" if found else "no GGUF model"
    named = "" if quantisation is None else f" named {quantisation!r}"
    raise MoEJaxError(f"{place} has {problem}{named}. Name one as in '{place}:{choices[0]}': {', '.join(choices)}.")


def _labels(models: list[str]) -> dict[str, str]:
    """What tells each model from the others, such as UD-Q4_K_XL: its file's name without the words that all share."""
    stems = [Path(_PART.sub("", name)).stem for name in models]
    if len(set(stems)) < len(stems):
        return {name: name for name in models}
    starts = (stems[0][: found.end()] for found in re.finditer(r"[-.]", stems[0]))
    shared = max((start for start in starts if all(stem.startswith(start) for stem in stems)), key=len, default="")
    return {name: stem.removeprefix(shared) for name, stem in zip(models, stems, strict=True)}
