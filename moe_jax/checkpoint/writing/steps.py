"""A run folder's step folders. Users keep their own files there too, so only what is recognised is ever deleted.

This is the only module that knows orbax's layout on disk. orbax's own `CheckpointManager` takes every numbered folder
for a step, and deletes it with whatever it holds.
"""

import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import Any

from moe_jax.errors import MoEJaxError
from moe_jax.files import read_json

_UNFINISHED = ".orbax-checkpoint-tmp"
_ANY_UNFINISHED = re.escape(_UNFINISHED) + "(-[0-9]+)?"  # orbax 0.11.19 adds a number.
_CONTENTS = {"arrays", "meta", "_CHECKPOINT_METADATA", "commit_success.txt"}


def steps_in(folder: Path) -> list[int]:
    """The folder's step numbers, ascending. A damaged step is listed too, so that reading it can report the damage."""
    names = (name for name in (os.listdir(folder) if folder.is_dir() else ()) if re.fullmatch("0|[1-9][0-9]*", name))
    return sorted(int(name) for name in names if _is_step(folder / name))


def _is_step(path: Path) -> bool:
    return all((path / item).is_dir() for item in ("arrays", "meta"))


def own_number(folder: Path) -> int | None:
    """The step number of a step's own folder, or None for any other. A copy under another name counts as step 0."""
    if not _is_step(folder) or not (folder / "meta" / "metadata").exists():
        return None
    name = os.path.basename(os.path.realpath(folder))
    return int(name) if name.isdecimal() else 0


def read_meta(step_folder: Path) -> dict[str, Any]:
    return read_json(step_folder / "meta" / "metadata")


def saved_at(step_folder: Path) -> float:
    return read_json(step_folder / "_CHECKPOINT_METADATA").get("init_timestamp_nsecs", 0) / 1e9


def check_free(folder: Path, step: int) -> None:
    if os.path.lexists(path := folder / str(step)):
        raise MoEJaxError(
            f"{path} is in the way of step {step}, and is not a checkpoint. Move it, or use a new folder."
        )


def remove_old(folder: Path, keep: int) -> None:
    """Delete all but the last `keep` steps. A step that holds a user's files, or that is a link, stays."""
    for path in (folder / str(step) for step in steps_in(folder)[:-keep]):
        with contextlib.suppress(MoEJaxError):
            is_ours = read_meta(path).keys() >= {"format_version", "lora", "shapes"}
            if is_ours and not path.is_symlink() and _CONTENTS.issuperset(os.listdir(path)):
                shutil.rmtree(path.rename(path.with_name(path.name + _UNFINISHED)))  # A reader sees all of it or none.


def remove_unfinished(folder: Path) -> None:
    """Delete what a killed save, or a killed removal, left behind."""
    for path in folder.glob(f"*{_UNFINISHED}*"):
        is_step = re.fullmatch(f"[0-9]+{_ANY_UNFINISHED}", path.name) and path.is_dir() and not path.is_symlink()
        if is_step and _CONTENTS.issuperset(re.sub(f"{_ANY_UNFINISHED}$", "", name) for name in os.listdir(path)):
            shutil.rmtree(path)
