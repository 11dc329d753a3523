"""The presets and recipes that come with the package."""

from pathlib import Path

_PACKAGE = Path(__file__).parent


def _files(folder: str) -> dict[str, Path]:
    # A wheel carries the folder inside the package; a checkout has it at the top.
    inside = _PACKAGE / "_data" / folder
    found = inside if inside.is_dir() else _PACKAGE.parent / folder
    return {path.stem: path for path in sorted(found.glob("*.yaml"))}


def presets() -> dict[str, Path]:
    return _files("models")


def recipes() -> dict[str, Path]:
    return _files("sharding")
