"""`finetune`: a whole run, from data files to checkpoints and an export, which can be stopped and resumed."""

import contextlib
import logging
import math
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import optax
from flax import nnx

from moe_jax.checkpoint.load import LoadOptions, load
from moe_jax.checkpoint.reading.source import SourceName
from moe_jax.checkpoint.writing.export import check_target, export
from moe_jax.checkpoint.writing.training import Checkpoints, check_free
from moe_jax.engine.setup import Setup, prepare
from moe_jax.errors import MoEJaxError, printable
from moe_jax.files import check_creatable
from moe_jax.models.decoder import Model
from moe_jax.models.lora import add_lora
from moe_jax.progress import track
from moe_jax.quant.packed import Packed
from moe_jax.sharding import hosts
from moe_jax.train.data import read_data, show_data
from moe_jax.train.log import LOG_NAME, LogRow, LossLog, expert_load
from moe_jax.train.packing import Dataset, PackedRows
from moe_jax.train.settings import FinetuneConfig, check_unchanged, free_settings, last_checkpoint, peak_rate, record_of
from moe_jax.train.step import TrainConfig
from moe_jax.train.trainer import Trainer

logger = logging.getLogger(__name__)

type ShouldStop = Callable[[], bool]


def finetune(
    source: SourceName,
    config: FinetuneConfig,
    *,
    on_row: Callable[[LogRow], None] | None = None,
    around_steps: Callable[[Trainer], contextlib.AbstractContextManager[ShouldStop | None]] | None = None,
    **options: Any,
) -> Model:
    """Fine-tune a model with AdamW, by default with LoRA, and return it. Every host must call this.

    The settings, the folders and every row of the data are checked before any weights are read.

    Args:
        source: The model, as `load` takes it.
        on_row: Called on the first host with each row that `loss.jsonl` gets.
        around_steps: Makes a context manager, such as a profiler's, from the run's `Trainer`. The steps and their saves
            take place inside it. If it gives a function, that is called after each step, and by returning true on all
            hosts has the step saved and the run ended, with no export.
        **options: Those of `load`.
    """
    if not isinstance(config, FinetuneConfig):
        raise MoEJaxError(f"config must be a FinetuneConfig, not a {type(config).__name__}.")
    hosts.compile_alike()
    with hosts.refusing_together():
        setup = prepare(source, options)
        if for_engine := options.keys() - LoadOptions.model_fields.keys():
            raise MoEJaxError(f"{min(for_engine)} is an option of LLM, and finetune takes only those of load.")
        if jax.process_index() == 0:  # Only the first host writes these.
            _check_other_outputs(config, setup)
        done, last = last_checkpoint(config, setup)
        record = record_of(config, setup, last)
        check_unchanged(last, record.settings)  # Before the data is tokenised, which can take long.
        data = read_data(config, setup.source, record, resumes=last is not None)
        record.settings.update(data.settings)
        check_unchanged(last, record.settings)
    hosts.require_same(free_settings(config, setup) | record.settings)

    log, progress = LossLog(config.output / LOG_NAME, on_row), setup.loading.progress
    with Checkpoints(config.output, keep=config.keep_checkpoints) as checkpoints:
        checkpoints.start_writing()
        hosts.require_same({"the last step": done})
        hosts.on_first(lambda: _check_run_folder(config, checkpoints, log, done))
        show_data(data)
        trainer = _make_trainer(source, config, options, checkpoints if last else None)
        _show_weights(trainer)
        if last:
            checkpoints.restore(trainer.model, trainer.optimizer)
        with log.continuing_after(done, config.tensorboard):
            if last is None:
                _evaluate(trainer, data.held_out, config.batch_size, log)
            context = around_steps(trainer) if around_steps else contextlib.nullcontext()
            with context as should_stop, contextlib.closing(checkpoints):  # The last save ends in the caller's context.
                for step in track(range(trainer.steps + 1, config.steps + 1), "Training", progress):
                    log.add(step, _take_step(trainer, data.batch(record.position, config.batch_size, config.seed)))
                    record = record._replace(position=record.position + config.batch_size)
                    if is_due := _is_saved(config, step):
                        _evaluate(trainer, data.held_out, config.batch_size, log)
                    if (stopping := should_stop is not None and should_stop()) or is_due:
                        checkpoints.save(step, trainer.model, trainer.optimizer, record.as_extra())
                    if stopping:
                        return trainer.model
    if config.export:
        logger.info("Exporting to %s.", printable(config.export))
        export(trainer.model, config.export, dtype=config.export_dtype, progress=progress)
        if not config.lora_rank and config.export_dtype not in (None, "float32"):
            logger.warning("The export is rounded to %s, which loses small updates.", config.export_dtype)
    return trainer.model


def _is_saved(config: FinetuneConfig, step: int) -> bool:
    return step % config.save_every == 0 or step == config.steps


def _check_other_outputs(config: FinetuneConfig, setup: Setup) -> None:
    """Raise if the export or TensorBoard's log could not be written, or would be in the way of something else."""
    output = config.output
    if config.export:
        if setup.source.folder is None:
            raise MoEJaxError("Only a model loaded from a checkpoint can be exported: its config.json is needed.")
        check_target(config.export)
        # A folder inside a step's, such as run/100/hf, is in nobody's way.
        is_taken = _is_the_runs_own(config.export, output) and not _is_the_runs_own(config.export.parent, output)
        if is_taken or _is_inside(output, config.export):
            raise MoEJaxError(f"--export {config.export} is where the run itself is written. Name another folder.")
    if board := config.tensorboard:
        check_creatable(board / "events")
        if _is_the_runs_own(board, output):
            raise MoEJaxError(f"--tensorboard {board} is where the run itself is written. Name another folder.")
        if config.export and _is_inside(board, config.export):
            raise MoEJaxError(f"--tensorboard {board} is inside --export. Name another folder.")


def _is_inside(path: Path, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def _is_the_runs_own(path: Path, output: Path) -> bool:
    """Whether a path is, or lies in, the run's log or a step's folder."""
    name = os.path.relpath(os.path.realpath(path), os.path.realpath(output)).partition(os.sep)[0]
    return name == LOG_NAME or name.isdecimal()


def _check_run_folder(config: FinetuneConfig, checkpoints: Checkpoints, log: LossLog, done: int) -> None:
    """Raise if the run's folder holds something that this run would overwrite."""
    if (checkpoints.latest_step or 0) != done:
        raise MoEJaxError(f"Another run has just written {config.output}.")
    for step in (int(name) for name in os.listdir(config.output) if name.isdecimal()):
        if done < step <= config.steps and _is_saved(config, step):
            check_free(config.output, step)
    log.rows_until(done)


def _make_trainer(
    source: SourceName, config: FinetuneConfig, options: dict[str, Any], resumed: Checkpoints | None
) -> Trainer:
    wide: dict[str, Any] = {} if config.lora_rank else {"param_dtype": "float32"}  # 16 bits lose small updates.
    model = load(source, **wide | options)
    if resumed:
        resumed.expand_trained_tables(model)
    if config.lora_rank:
        add_lora(model, config.lora_rank, targets=config.lora_targets, seed=config.seed)
    peak = peak_rate(config.learning_rate, config.lora_rank)
    schedule = optax.warmup_cosine_decay_schedule(peak / 10, peak, config.steps // 10, config.steps, peak / 10)
    adamw = optax.adamw(schedule, weight_decay=config.weight_decay, mask=_decay_mask)
    return Trainer(model, adamw, **config.model_dump(include=set(TrainConfig.model_fields)))


def _decay_mask(weights: nnx.State) -> nnx.State:
    """True for all weights but norms and biases. Expert biases are 2-D, so this goes by name too."""
    return jax.tree.map_with_path(lambda path, x: x.ndim > 1 and "bias" not in jax.tree_util.keystr(path), weights)


def _show_weights(trainer: Trainer) -> None:
    def count(variables: nnx.State) -> int:
        return sum(math.prod(variable.get_value().shape) for _, variable in nnx.to_flat_state(variables))

    weights = nnx.Any(nnx.Param, lambda _, variable: isinstance(variable.get_value(), Packed))
    trained = count(nnx.state(trainer.model, trainer.optimizer.wrt))
    frozen = count(nnx.state(trainer.model, weights)) - trained
    why = ", since packed weights cannot be trained" if frozen and trainer.model.lora is None else ""
    logger.info("%s weights are trained, and %s are frozen%s.", f"{trained:,}", f"{frozen:,}", why)


def _take_step(trainer: Trainer, batch: PackedRows) -> Mapping[str, object]:
    """Take a step, and return its figures for the log."""
    start = time.perf_counter()
    metrics = trainer.step(**batch._asdict())
    tokens = int((batch.segment_ids >= 0).sum())
    speed = {"tokens": tokens, "tokens_per_second": tokens / (time.perf_counter() - start)}
    return metrics | speed | expert_load(trainer.expert_counts, trainer.model.moe_layer_ids)


def _evaluate(trainer: Trainer, held_out: Dataset, batch_size: int, log: LossLog) -> None:
    total, count = 0.0, 0
    for batch in held_out.batches(batch_size):
        batch_total, batch_count = trainer.evaluate(**batch._asdict())
        total, count = total + batch_total, count + batch_count
    if count:
        log.add(trainer.steps, {"eval_loss": total / count})
