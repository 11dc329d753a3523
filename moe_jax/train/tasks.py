"""For each `--objective`, how a run reads its data, makes its trainer, takes a step and evaluates."""

import abc
import collections
import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import optax

from moe_jax.checkpoint.load import Loader, LoadOptions, load
from moe_jax.corpus.layouts import TEMPLATE_KEYS, DataRow
from moe_jax.corpus.preferences import ANSWERS
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.setup import Setup, prepare, suited_to
from moe_jax.errors import MoEJaxError
from moe_jax.files import blaming
from moe_jax.models.decoder import Model
from moe_jax.text.tokenizer import Tokenizer
from moe_jax.train.data import read_data, row_length, show_data, template_arguments, with_targets_marked
from moe_jax.train.distillation import Distillation
from moe_jax.train.dpo import DPO
from moe_jax.train.example_data import read_examples
from moe_jax.train.examples import Encoder, Pair, Question
from moe_jax.train.grpo import GRPO, engine_options
from moe_jax.train.rewards import Rewards
from moe_jax.train.settings import FinetuneConfig, RunRecord, objective_options
from moe_jax.train.step import TrainConfig
from moe_jax.train.trainer import BaseTrainer, Trainer

logger = logging.getLogger(__name__)

_LENGTH_UNIT = 32  # A length that is chosen from pairs or prompts is a multiple of this.
_HOW_IT_RUNS = {"layout", "dtype", "kernels", "exchange", "moe_max_num_tokens", "progress"}  # A teacher's too.


class Task[T: BaseTrainer](abc.ABC):
    """An objective's part in a run. The constructor checks all the data, and reads no weights.

    Attributes:
        size: The rows in an epoch.
        settings: What a `RunRecord` keeps of the data, and of whatever else the task has read.
    """

    size: int
    settings: dict[str, Any]

    def __init__(self, config: FinetuneConfig, setup: Setup, record: RunRecord, resumes: bool) -> None:
        self._config = config
        self._options = config.model_dump(include=set(TrainConfig.model_fields)) | objective_options(config)

    @abc.abstractmethod
    def show(self) -> None:
        """Log an example, and what was read."""

    @abc.abstractmethod
    def trainer(
        self, model: Model, tx: optax.GradientTransformation, steps: int
    ) -> contextlib.AbstractContextManager[T]:
        """The trainer of a run of so many steps."""

    @abc.abstractmethod
    def step(self, trainer: T, position: int) -> Mapping[str, float]:
        """Train on the rows from `position` on. The figures include the number of `tokens`."""

    @abc.abstractmethod
    def evaluate(self, trainer: T) -> Mapping[str, float]:
        """The figures of the held-out rows, if there are any."""


class NextTokens(Task[Trainer]):
    """Supervised fine-tuning, on packed rows."""

    def __init__(self, config: FinetuneConfig, setup: Setup, record: RunRecord, resumes: bool) -> None:
        super().__init__(config, setup, record, resumes)
        self._data = read_data(config, setup.source, record, resumes=resumes)
        self.size, self.settings = self._data.training.size, self._data.settings

    def show(self) -> None:
        show_data(self._data)

    @contextlib.contextmanager
    def trainer(self, model: Model, tx: optax.GradientTransformation, steps: int) -> Iterator[Trainer]:
        yield Trainer(model, tx, **self._options)

    def step(self, trainer: Trainer, position: int) -> Mapping[str, float]:
        batch = self._data.batch(position, self._config.batch_size, self._config.seed)
        return trainer.step(**batch._asdict()) | {"tokens": int((batch.segment_ids >= 0).sum())}

    def evaluate(self, trainer: Trainer) -> Mapping[str, float]:
        total, count = 0.0, 0
        for batch in self._data.held_out.batches(self._config.batch_size):
            batch_total, batch_count = trainer.evaluate(**batch._asdict())
            total, count = total + batch_total, count + batch_count
        return {"loss": total / count} if count else {}


class Imitation(NextTokens):
    """Distillation, on the same rows."""

    def __init__(self, config: FinetuneConfig, setup: Setup, record: RunRecord, resumes: bool) -> None:
        assert config.teacher is not None
        self._teacher, own = config.teacher, config.teacher_options or {}
        self._loading = {name: getattr(setup.loading, name) for name in _HOW_IT_RUNS} | own
        with blaming("--teacher"):
            if "layout" in own:
                raise MoEJaxError("It has the model's layout. Leave that out of --teacher-options.")
            LoadOptions(**own)
            teacher = prepare(config.teacher, self._loading)
            _check_same_tokens(teacher, setup)
            Loader(teacher.source, teacher.runtime, teacher.loading)  # It checks the checkpoint's tensors.
        super().__init__(config, setup, record, resumes)
        if (length := self.settings["seq_len"]) > (context := teacher.source.config.max_positions):
            raise MoEJaxError(f"A row has {length} tokens, and the teacher's context is {context}. Give --seq-len.")
        self.settings = self.settings | {f"the teacher's {name}": x for name, x in teacher.identity().items()}

    @contextlib.contextmanager
    def trainer(self, model: Model, tx: optax.GradientTransformation, steps: int) -> Iterator[Trainer]:
        teacher = load(self._teacher, **self._loading)
        teacher.unroll = model.unroll
        yield Distillation(model, tx, teacher, **self._options)


def _check_same_tokens(teacher: Setup, student: Setup) -> None:
    sizes = [one.source.config.vocab_size for one in (teacher, student)]
    if sizes[0] != sizes[1]:
        raise MoEJaxError(f"It has {sizes[0]:,} tokens and the model {sizes[1]:,}. Use two with one tokenizer.")
    theirs, ours = (Tokenizer(one.source.folder) for one in (teacher, student))
    if theirs.exists and ours.exists:
        # Added tokens may differ, as they do between a base model and its chat model.
        added = {token.id for one in (theirs, ours) for token in one.require("Distillation").added.values()}
        ordinary = [id for id in range(sizes[0]) if id not in added]
        if theirs.decode(ordinary) != ours.decode(ordinary):
            raise MoEJaxError("Its token ids stand for other text than the model's. Use two with one tokenizer.")


def _encoder(config: FinetuneConfig, setup: Setup, record: RunRecord) -> Encoder:
    source = setup.source
    length = row_length(record, source)
    return Encoder(source.folder, source.config, length, config.raw, template_arguments(config), record.date)


def _length_for(longest: int, encoder: Encoder, setup: Setup) -> int:
    return encoder.max_length or min(longest + -longest % _LENGTH_UNIT, setup.source.config.max_positions)


class Preferences(Task[DPO]):
    """DPO, on preference pairs."""

    def __init__(self, config: FinetuneConfig, setup: Setup, record: RunRecord, resumes: bool) -> None:
        super().__init__(config, setup, record, resumes)
        self._encoder, self._longest = _encoder(config, setup, record), 0
        self._counts, self._keys = collections.Counter[str](), dict[str, None]()
        self._data = read_examples(config, self._encode)
        self.size = len(self._data.training)
        self.settings = {"seq_len": _length_for(self._longest, self._encoder, setup), **self._data.digests}

    def _encode(self, row: DataRow, _: str) -> tuple[Pair, Pair] | None:
        pair, length = self._encoder.pair(row), self._encoder.max_length
        self._longest = max(self._longest, pair.length)
        self._keys |= dict.fromkeys(key for key, value in row.items() if value is not None)
        if length and not pair.starts_within(length):
            self._counts["are left out, since their answers start after --seq-len"] += 1
            return None
        if length and pair.length > length:
            self._counts["are cut short at --seq-len"] += 1
        if pair.chosen.ids[:length] == pair.rejected.ids[:length]:
            self._counts["have the same tokens in both answers, and teach nothing"] += 1
        return pair, pair

    def show(self) -> None:
        length = self.settings["seq_len"]
        for name, (ids, targets) in zip(ANSWERS, self._data.training[0], strict=True):
            text = with_targets_marked(ids[:length], targets[:length], self._encoder.tokenizer)
            logger.info("An example's %s answer, with its targets «marked»: %s", name, text)
        logger.info(
            "Training on %d pairs, and holding out %d. A row has %d tokens, and the longest sequence %d.",
            *(self.size, len(self._data.held_out), length, self._longest),
        )
        for what, count in self._counts.items():
            logger.warning("%d pair(s) %s.", count, what)
        if unread := [key for key in self._keys if key not in ("prompt", *ANSWERS, *TEMPLATE_KEYS)]:
            logger.warning("These keys are not read: %.1000s.", ", ".join(map(repr, unread)))

    @contextlib.contextmanager
    def trainer(self, model: Model, tx: optax.GradientTransformation, steps: int) -> Iterator[DPO]:
        yield DPO(model, tx, max_length=self.settings["seq_len"], **self._options)

    def step(self, trainer: DPO, position: int) -> Mapping[str, float]:
        pairs: Any = self._data.batch(position, self._config.batch_size, self._config.seed)
        return trainer.step(pairs)

    def evaluate(self, trainer: DPO) -> Mapping[str, float]:
        pairs: Any = self._data.held_out
        return trainer.evaluate(pairs, self._config.batch_size) if pairs else {}


class Rewarded(Task[GRPO]):
    """GRPO, on prompts."""

    def __init__(self, config: FinetuneConfig, setup: Setup, record: RunRecord, resumes: bool) -> None:
        super().__init__(config, setup, record, resumes)
        self._rewards = Rewards(config.reward_funcs, config.reward_weights)
        with blaming("--engine"):
            suited_to(EngineConfig(**engine_options(config.engine, None)), setup.source.config)
        self._encoder, self._longest, self._columns = _encoder(config, setup, record), 0, dict[str, None]()
        self._data = read_examples(config, self._encode)
        self._rewards.check_columns(self._columns)
        self.size = len(self._data.training)
        length = _length_for(self._longest + config.max_completion_length, self._encoder, setup)
        self.settings = {"seq_len": length, "reward_funcs": self._rewards.names, **self._data.digests}

    def _encode(self, row: DataRow, place: str) -> tuple[Question, Any]:
        question = self._encoder.question(row, place, self._config.max_completion_length)
        self._longest = max(self._longest, len(question.ids))
        self._columns |= dict.fromkeys(question.columns)
        return question, [question.ids, {name: x for name, x in question.columns.items() if x is not None}]

    def show(self) -> None:
        ids = self._data.training[0].ids
        logger.info("An example's prompt: %s", with_targets_marked(ids, [False] * len(ids), self._encoder.tokenizer))
        logger.info(
            "Training on %d prompts, and holding out %d. A row has %d tokens, and the longest prompt %d.",
            *(self.size, len(self._data.held_out), self.settings["seq_len"], self._longest),
        )
        logger.info("The reward functions get these columns: %.1000s.", ", ".join(map(repr, self._columns)) or "none")

    @contextlib.contextmanager
    def trainer(self, model: Model, tx: optax.GradientTransformation, steps: int) -> Iterator[GRPO]:
        sizes = {"max_length": self.settings["seq_len"], "engine": self._config.engine}
        with GRPO(model, tx, self._rewards.funcs, **sizes, **self._options) as trainer:
            trainer.max_steps = steps
            yield trainer

    def step(self, trainer: GRPO, position: int) -> Mapping[str, float]:
        questions = self._data.batch(position, self._config.batch_size, self._config.seed)
        return trainer.step(map(self._with_every_column, questions))

    def evaluate(self, trainer: GRPO) -> Mapping[str, float]:
        questions = self._data.held_out
        return trainer.evaluate(map(self._with_every_column, questions), self._config.batch_size) if questions else {}

    def _with_every_column(self, question: Question) -> Any:
        return question._replace(columns=self._columns | question.columns)


TASKS: dict[str, type[Task[Any]]] = {"sft": NextTokens, "dpo": Preferences, "grpo": Rewarded, "distill": Imitation}
