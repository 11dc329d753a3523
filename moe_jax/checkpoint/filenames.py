"""The files that make up a checkpoint's folder."""

import os
import re
from pathlib import Path

from moe_jax.errors import MoEJaxError
from moe_jax.files import read_json, read_text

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
