"""Training checkpoints, with orbax. They hold logical experts, so they restore onto any layout and placement."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from flax import nnx

from moe_jax.checkpoint.copying import first_rows, rows_of, take_rows
from moe_jax.checkpoint.skeleton import sites
from moe_jax.errors import MoEJaxError, check_count
from moe_jax.files import PathName, make_folder
from moe_jax.models.decoder import Model
from moe_jax.models.lora import add_lora
from moe_jax.moe.routing import SelectionBias

FORMAT_VERSION = 1


class _Entry(NamedTuple):
    name: str
    variable: nnx.Variable
    rows: np.ndarray | None  # What each row stands for, unless they are simply in order.


def _entries(model: Model, optimizer: nnx.Optimizer | None) -> Iterator[_Entry]:
    """What training changes: the rest comes from the published checkpoint."""
    trained, tables = nnx.Param if model.lora is None else nnx.LoRAParam, {}
    for site in sites(model):
        if isinstance(site.variable, trained | SelectionBias):
            rows = rows_of(model, site)
            tables[site.path] = None if rows is None or np.array_equal(rows, np.arange(len(rows))) else rows
            yield _Entry(f"model.{site.path}", site.variable, tables[site.path])
    for path, variable in () if optimizer is None else nnx.to_flat_state(nnx.state(optimizer)):
        endings = (".".join(map(str, path[i:])) for i in range(len(path)))
        rows = next((tables[ending] for ending in endings if ending in tables), None)
        yield _Entry(
            ".".join(map(str, ("optimizer", *path))),
            variable,
            rows if rows is not None and variable.shape[:1] == rows.shape else None,
        )


def _logical_shape(entry: _Entry) -> jax.ShapeDtypeStruct:
    value = entry.variable.get_value()
    shape, sharding = value.shape, value.sharding
    if entry.rows is not None:
        shape = (int(entry.rows.max()) + 1, *shape[1:])
        if isinstance(sharding, jax.NamedSharding) and shape[0] % (len(value) // sharding.shard_shape(value.shape)[0]):
            sharding = sharding.update(spec=jax.P(None, *sharding.spec[1:]))
    return jax.ShapeDtypeStruct(shape, value.dtype, sharding=sharding)


class Checkpoints:
    """A folder with the last `keep` steps. Saves go on in the background, and a step appears whole or not at all.

    Use it in a `with` block, or call `close`, which waits for the last save.
    """

    def __init__(self, folder: PathName, *, keep: int = 2, read_only: bool = False) -> None:
        import orbax.checkpoint as ocp

        check_count("keep", keep)
        self.folder, self._args = Path(folder).expanduser().absolute(), ocp.args
        if not read_only:
            make_folder(self.folder)
        elif not self.folder.is_dir():
            raise MoEJaxError(f"There is no folder {self.folder}.")
        options = ocp.CheckpointManagerOptions(
            preservation_policy=None if read_only else ocp.checkpoint_managers.LatestN(keep),
            create=False,
            read_only=read_only,
            cleanup_tmp_directories=not read_only,
        )
        self._manager = ocp.CheckpointManager(self.folder, options=options, item_names=("arrays", "meta"))

    @property
    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def save(
        self, step: int, model: Model, optimizer: nnx.Optimizer | None = None, extra: Mapping[str, Any] | None = None
    ) -> None:
        """`extra` is JSON data of your own, such as the position in the data."""
        if (latest := self.latest_step) is not None and step <= latest:
            raise MoEJaxError(f"{self.folder} already has step {latest}, so it cannot take step {step}.")
        arrays = {
            entry.name: entry.variable.get_value()
            if entry.rows is None
            else take_rows(entry.variable.get_value(), first_rows(entry.rows), _logical_shape(entry).sharding)
            for entry in _entries(model, optimizer)
        }
        meta = {
            "format_version": FORMAT_VERSION,
            "lora": model.lora and dict(zip(("rank", "alpha", "targets"), model.lora, strict=True)),
            "shapes": {name: array.shape for name, array in arrays.items()},
            "extra": dict(extra or {}),
        }
        self._manager.save(
            step,
            args=self._args.Composite(arrays=self._args.PyTreeSave(arrays), meta=self._args.JsonSave(meta)),
            force=True,
        )

    def extra(self, step: int | None = None) -> dict[str, Any]:
        return self._meta(step)["extra"]

    def restore(self, model: Model, optimizer: nnx.Optimizer | None = None, step: int | None = None) -> dict[str, Any]:
        """Read a step, by default the last, in place, and return its `extra`. Missing adapters are added."""
        import orbax.checkpoint as ocp

        meta = self._meta(step)
        if (lora := meta["lora"]) and model.lora is None and optimizer is None:
            add_lora(model, **lora)
        if (stored := lora and (lora["rank"], lora["alpha"], tuple(lora["targets"]))) != model.lora:
            raise MoEJaxError(
                f"{self.folder} has LoRA's rank, alpha and targets {stored}, but the model has {model.lora}."
            )
        entries = list(_entries(model, optimizer))
        wanted = {entry.name: _logical_shape(entry) for entry in entries}
        for name in sorted(wanted.keys() | {name for name in meta["shapes"] if optimizer or name.startswith("model.")}):
            theirs, ours = meta["shapes"].get(name, "absent"), list(wanted[name].shape) if name in wanted else "absent"
            if theirs != ours:
                raise MoEJaxError(
                    f"{name} is {theirs} in {self.folder}, but {ours} here. It is another model or optimiser."
                )
        restore_args = ocp.checkpoint_utils.construct_restore_args(wanted)
        arrays = self._read(
            step, arrays=self._args.PyTreeRestore(wanted, restore_args=restore_args, partial_restore=True)
        )
        for name, variable, rows in entries:
            value = arrays.pop(name)
            variable.set_value(value if rows is None else take_rows(value, rows, variable.get_value().sharding))
        return meta["extra"]

    def _meta(self, step: int | None) -> dict[str, Any]:
        meta = self._read(step, meta=self._args.JsonRestore())
        if (version := meta.get("format_version")) != FORMAT_VERSION:
            raise MoEJaxError(f"{self.folder} has format version {version}, and this release reads {FORMAT_VERSION}.")
        return meta

    def _read(self, step: int | None, **item: Any) -> Any:
        self._manager.wait_until_finished()
        steps = self._manager.all_steps()
        if (step := self.latest_step if step is None else step) not in steps:
            raise MoEJaxError(
                f"{self.folder} has no step {step}, only {list(steps)}."
                if steps
                else f"{self.folder} has no checkpoint."
            )
        try:
            return self._manager.restore(step, args=self._args.Composite(**item))[next(iter(item))]
        except Exception as error:  # tensorstore's faults come as many types.
            raise MoEJaxError(
                f"Step {step} in {self.folder} is damaged: {' '.join(str(error).split())[:300]}"
            ) from None

    def close(self) -> None:
        self._manager.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
