"""`finetune`'s data: reading it as the run first did, and showing what will be trained."""

import argparse
import datetime
import itertools
from pathlib import Path
from typing import Literal, NamedTuple

from moe_jax.checkpoint.source import Source
from moe_jax.commands import cli
from moe_jax.commands.chat_flags import chat_reader
from moe_jax.errors import MoEJaxError, printable
from moe_jax.options import Options
from moe_jax.text.tokenizer import Tokenizer
from moe_jax.train import first_release
from moe_jax.train.data import read_dataset
from moe_jax.train.packing import Dataset

_EXAMPLE_TOKENS, _EXAMPLE_CHARACTERS = 4096, 300
_DAYS_SOUGHT = 14


class DataRecord(Options):
    """What a checkpoint holds so that the same rows can be made again.

    Attributes:
        packing: 1 for release 0.1.0's rows, and 2 for today's.
        date: The day that the chat template takes it to be.
    """

    packing: Literal[1, 2]
    date: datetime.date
    digest: str


class Data(NamedTuple):
    training: Dataset
    held_out: Dataset
    tokenizer: Tokenizer
    record: DataRecord


def read_data(args: argparse.Namespace, source: Source, length: int, held_out: float, last: DataRecord | None) -> Data:
    if length > source.config.max_positions:
        raise MoEJaxError(f"--seq-len {length} is more than the model's context of {source.config.max_positions}.")
    if last and last.packing == 1:
        return _read_as_first_release(args, source, length, held_out, last)
    tokenizer, date = Tokenizer(source.folder), last.date if last else datetime.date.today()
    dataset = read_dataset(args.data, chat_reader(tokenizer, args, date), source.config.vocab_size, length)
    return Data(
        *_split(dataset, held_out, args.data), tokenizer, DataRecord(packing=2, date=date, digest=dataset.digest())
    )


def _split(dataset: Dataset, held_out: float, path: Path) -> tuple[Dataset, Dataset]:
    kept = dataset.size - (max(1, round(dataset.size * held_out)) if held_out else 0)
    if kept < 1:
        raise MoEJaxError(f"{path} fills only {dataset.size} row(s). Lower --seq-len, or give --eval-fraction 0.")
    return dataset.split(kept)


def _read_as_first_release(
    args: argparse.Namespace, source: Source, length: int, held_out: float, last: DataRecord
) -> Data:
    """That release did not record the date that a template wrote, so it is sought from the last save backwards."""
    if args.chat_template or args.chat_template_kwargs:
        raise MoEJaxError("This run cannot resume that one, which was started without the chat template's flags.")
    cli.logger.warning("Release 0.1.0 started this run, so it keeps that release's targets and rows.")
    tokenizer = first_release.open_tokenizer(source.folder)
    for days in (0, 1, -1, *range(2, _DAYS_SOUGHT)):  # It may have run in another time zone.
        date = last.date - datetime.timedelta(days)
        dataset = first_release.read_dataset(args.data, tokenizer, source.config.vocab_size, length, date)
        training, rest = _split(dataset, held_out, args.data)
        record = DataRecord(packing=1, date=date, digest=training.digest())
        if record.digest == last.digest or not dataset.documents.counts["dated"]:
            break
    return Data(training, rest, tokenizer, record)


def show_data(data: Data) -> None:
    training, held_out, tokenizer, _ = data
    if not (targets := training.count_targets()):
        raise MoEJaxError("The rows to train on have no token to predict. A document needs two tokens or more.")
    counts = training.documents.counts
    cli.logger.info("An example, with its targets «marked»: %s", _example(training, tokenizer))
    cli.logger.info(
        "Training on %d rows with %d targets, and holding out %d with %d. Cuts: %d text(s) go on over several rows, "
        "and %d conversation(s) are cut short.",
        *(training.size, targets, held_out.size, held_out.count_targets()),
        *(counts["texts cut"], counts["conversations cut short"] + counts["conversations left out"]),
    )
    if counts["lost targets"]:
        cli.logger.warning(
            "%d targets are not trained, among them all of %d conversation(s). --seq-len %d would hold them all.",
            *(counts["lost targets"], counts["conversations left out"], counts["longest conversation"]),
        )
    if counts["other roles"]:
        cli.logger.warning("%d message(s) have an unusual role. Only 'assistant' is trained.", counts["other roles"])
    if counts["without reasoning"]:
        cli.logger.warning(
            "The chat template leaves out the reasoning of %d answer(s), so it is not trained. Most templates keep it "
            "only after the last question.",
            counts["without reasoning"],
        )


def _example(dataset: Dataset, tokenizer: Tokenizer) -> str:
    """The first document, as far as it is in the first row."""
    ids, mask, segments, positions = (field[0, :_EXAMPLE_TOKENS] for field in dataset.take([0]))
    first, shown = segments == segments[0], []
    pairs = zip(ids[first].tolist(), ((mask > 0) & (positions > 0))[first], strict=True)
    for is_target, run in itertools.groupby(pairs, lambda pair: pair[1]):
        tokens = [id for id, _ in run]
        text = tokenizer.decode(tokens, skip_special_tokens=False) if tokenizer.exists else str(tokens)
        if len(text) > _EXAMPLE_CHARACTERS:
            text = f"{text[: _EXAMPLE_CHARACTERS // 2]} [...] {text[-_EXAMPLE_CHARACTERS // 2 :]}"
        shown.append(f"«{text}»" if is_target else text)
    return printable("".join(shown[:12]))
