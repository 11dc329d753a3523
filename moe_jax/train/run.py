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
from moe_jax.checkpoint.skeleton import skeleton
from moe_jax.checkpoint.writing.export import check_target, export
from moe_jax.checkpoint.writing.peft import export_adapter
from moe_jax.checkpoint.writing.training import Checkpoints, check_free
from moe_jax.engine.setup import Setup, prepare
from moe_jax.errors import MoEJaxError, printable
from moe_jax.files import check_creatable
from moe_jax.models.decoder import Model
from moe_jax.models.lora import add_lora, check_lora
from moe_jax.progress import track
from moe_jax.quant.packed import Packed
from moe_jax.sharding import hosts
from moe_jax.train.log import LOG_NAME, LogRow, LossLog, expert_load
from moe_jax.train.optimizers import adamw, muon
from moe_jax.train.settings import (
    FinetuneConfig,
    check_unchanged,
    free_settings,
    last_checkpoint,
    peak_rate,
    record_of,
    settle_steps,
    steps_of,
)
from moe_jax.train.tasks import TASKS, Task
from moe_jax.train.trainer import BaseTrainer

logger = logging.getLogger(__name__)

type ShouldStop = Callable[[], bool]


def finetune(
    source: SourceName,
    config: FinetuneConfig,
    *,
    on_row: Callable[[LogRow], None] | None = None,
    around_steps: Callable[[BaseTrainer], contextlib.AbstractContextManager[ShouldStop | None]] | None = None,
    **options: Any,
) -> Model:
    """Fine-tune a model, by default on its data's next tokens with LoRA and AdamW, and return it.

    Every host must call this. The settings, the folders and every row of the data are checked before any
    weights are read.

    Args:
        source: The model, as `load` takes it.
        on_row: Called on the first host with each row that `loss.jsonl` gets.
        around_steps: Makes a context manager, such as a profiler's, from the run's `Trainer`, `DPO`, `GRPO` or
            `Distillation`. The steps and their saves take place inside it. If it gives a function, that is called after
            each step, and by returning true on all hosts has the step saved and the run ended, with no export.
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
        if config.lora_rank:
            check_lora(skeleton(setup.source.config, setup.runtime), config.lora_targets, config.modules_to_save)
        done, last = last_checkpoint(config, setup)
        record = record_of(config, setup, last)
        check_unchanged(last, record.settings)  # Before the data is tokenised, which can take long.
        task = TASKS[config.objective](config, setup, record, last is not None)
        record.settings.update(task.settings)
        check_unchanged(last, record.settings)
        record.settings["steps"] = steps = steps_of(config, task.size)
        if last:
            settle_steps(config, steps, done, last.settings)
    hosts.require_same(free_settings(config, setup) | record.settings)

    log, progress = LossLog(config.output / LOG_NAME, on_row), setup.loading.progress
    with Checkpoints(config.output, keep=config.keep_checkpoints) as checkpoints, contextlib.ExitStack() as stack:
        checkpoints.start_writing()
        hosts.require_same({"the last step": done})
        hosts.on_first(lambda: _check_run_folder(config, checkpoints, log, done, steps))
        task.show()
        if config.epochs:
            logger.info("%g epoch(s) are %s steps.", config.epochs, f"{steps:,}")
        model = _load_model(source, config, options, checkpoints if last else None)
        trainer = stack.enter_context(task.trainer(model, _optimizer(config, steps), steps))
        _show_weights(trainer)
        if last:
            checkpoints.restore(model, trainer.optimizer)
        with log.continuing_after(done, config.tensorboard):
            if last is None:
                _evaluate(task, trainer, log)
            context = around_steps(trainer) if around_steps else contextlib.nullcontext()
            with context as should_stop, contextlib.closing(checkpoints):  # The last save ends in the caller's context.
                for step in track(range(trainer.steps + 1, steps + 1), "Training", progress):
                    log.add(step, _take_step(task, trainer, record.position))
                    record = record._replace(position=record.position + config.batch_size)
                    if is_due := _is_saved(config, step, steps):
                        _evaluate(task, trainer, log)
                    if (stopping := should_stop is not None and should_stop()) or is_due:
                        checkpoints.save(step, model, trainer.optimizer, record.as_extra())
                    if stopping:
                        return model
    _export(model, config, progress)
    return model


def _export(model: Model, config: FinetuneConfig, progress: bool) -> None:
    if config.export_adapter:
        logger.info("Writing the adapters to %s.", printable(config.export_adapter))
        export_adapter(model, config.export_adapter)
    if config.export:
        logger.info("Exporting to %s.", printable(config.export))
        export(model, config.export, dtype=config.export_dtype, progress=progress)
        if not config.lora_rank and config.export_dtype not in (None, "float32"):
            logger.warning("The export is rounded to %s, which loses small updates.", config.export_dtype)


def _is_saved(config: FinetuneConfig, step: int, steps: int) -> bool:
    return step % config.save_every == 0 or step == steps


def _check_other_outputs(config: FinetuneConfig, setup: Setup) -> None:
    """Raise if an export or TensorBoard's log could not be written, or would be in the way of something else."""
    output, board = config.output, config.tensorboard
    if config.export and setup.source.folder is None:
        raise MoEJaxError("Only a model loaded from a checkpoint can be exported: its config.json is needed.")
    folders = {"--export": config.export, "--export-adapter": config.export_adapter, "--tensorboard": board}
    for flag in ("--export", "--export-adapter"):
        if (target := folders[flag]) is None:
            continue
        check_target(target)
        # A folder inside a step's, such as run/100/hf, is in nobody's way.
        is_taken = _is_the_runs_own(target, output) and not _is_the_runs_own(target.parent, output)
        if is_taken or _is_inside(output, target):
            raise MoEJaxError(f"{flag} {target} is where the run itself is written. Name another folder.")
        for other, path in folders.items():
            if other != flag and path and _is_inside(path, target):
                raise MoEJaxError(f"{other} {path} is inside {flag}. Name another folder.")
    if board:
        check_creatable(board / "events")
        if _is_the_runs_own(board, output):
            raise MoEJaxError(f"--tensorboard {board} is where the run itself is written. Name another folder.")


def _is_inside(path: Path, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def _is_the_runs_own(path: Path, output: Path) -> bool:
    """Whether a path is, or lies in, the run's log or a step's folder."""
    name = os.path.relpath(os.path.realpath(path), os.path.realpath(output)).partition(os.sep)[0]
    return name == LOG_NAME or name.isdecimal()


def _check_run_folder(config: FinetuneConfig, checkpoints: Checkpoints, log: LossLog, done: int, steps: int) -> None:
    """Raise if the run's folder holds something that this run would overwrite."""
    if (checkpoints.latest_step or 0) != done:
        raise MoEJaxError(f"Another run has just written {config.output}.")
    for step in (int(name) for name in os.listdir(config.output) if name.isdecimal()):
        if done < step <= steps and _is_saved(config, step, steps):
            check_free(config.output, step)
    log.rows_until(done)


def _load_model(
    source: SourceName, config: FinetuneConfig, options: dict[str, Any], resumed: Checkpoints | None
) -> Model:
    wide: dict[str, Any] = {} if config.lora_rank else {"param_dtype": "float32"}  # 16 bits lose small updates.
    model = load(source, **wide | options)
    model.unroll = config.unroll
    if resumed:
        resumed.expand_trained_tables(model)
    if config.lora_rank:
        options = config.model_dump(include={"modules_to_save", "ensure_weight_tying", "seed"})
        add_lora(model, config.lora_rank, alpha=config.lora_alpha, targets=config.lora_targets, **options)
    return model


def _optimizer(config: FinetuneConfig, steps: int) -> optax.GradientTransformation:
    peak, updates = peak_rate(config.learning_rate, config.lora_rank, config.objective), steps * config.num_iterations
    schedule = optax.warmup_cosine_decay_schedule(peak / 10, peak, updates // 10, updates, peak / 10)
    return (muon if config.optimizer == "muon" else adamw)(schedule, config.weight_decay)


def _show_weights(trainer: BaseTrainer) -> None:
    def count(variables: nnx.State) -> int:
        return sum(math.prod(variable.get_value().shape) for _, variable in nnx.to_flat_state(variables))

    weights = nnx.Any(nnx.Param, lambda _, variable: isinstance(variable.get_value(), Packed))
    trained = count(nnx.state(trainer.model, trainer.optimizer.wrt))
    frozen = count(nnx.state(trainer.model, weights)) - trained
    why = ", since packed weights cannot be trained" if frozen and trainer.model.lora is None else ""
    logger.info("%s weights are trained, and %s are frozen%s.", f"{trained:,}", f"{frozen:,}", why)


def _take_step[T: BaseTrainer](task: Task[T], trainer: T, position: int) -> Mapping[str, object]:
    """Take a step, and return its figures for the log."""
    start = time.perf_counter()
    metrics = task.step(trainer, position)
    speed = {"tokens_per_second": metrics["tokens"] / (time.perf_counter() - start)}
    return {**metrics, **speed, **expert_load(trainer.expert_counts, trainer.model.moe_layer_ids)}


def _evaluate[T: BaseTrainer](task: Task[T], trainer: T, log: LossLog) -> None:
    if metrics := task.evaluate(trainer):
        log.add(trainer.steps, {f"eval_{name}": value for name, value in metrics.items()})
