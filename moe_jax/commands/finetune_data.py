"""`finetune`'s data: its flags, reading it in the format that the run began with, and showing what is trained."""

import argparse
import datetime
import itertools
from typing import Any, Literal, NamedTuple

from moe_jax.checkpoint.reading.source import Source
from moe_jax.commands import cli
from moe_jax.commands.flags import chat_reader
from moe_jax.errors import MoEJaxError, printable
from moe_jax.files import as_path
from moe_jax.options import Options
from moe_jax.text.tokenizer import Tokenizer
from moe_jax.train import first_release
from moe_jax.train.data import DataReader, check_files
from moe_jax.train.packing import Dataset, Packer, Rows, shuffled_row

_EXAMPLE_TOKENS, _EXAMPLE_CHARACTERS, _KEY_CHARACTERS = 4096, 300, 60
_DAYS_SOUGHT = 14
SHORTEST_ROW = 256  # Of a length that is chosen from the data.
_ROW_UNIT = 128


class DataRecord(Options):
    """What a checkpoint stores about its data, so that a resumed run makes the same rows.

    Attributes:
        packing: The version of the row format, which a run keeps. 1 has its own packing and order (`first_release`), 2
            holds out the last rows, and 3 holds out rows from all over the data.
        reader: The version of the file reader that made `digest`. Version 1 (0.2.0) read some files differently.
        date: The date that the chat template uses as today.
    """

    packing: Literal[1, 2, 3]
    reader: Literal[1, 2] = 1
    date: datetime.date
    digest: str


class Data(NamedTuple):
    """A run's tokenised data. `readers` has the `DataReader` of `--data` and of any `--eval-data`, by flag."""

    training: Dataset
    held_out: Dataset
    readers: dict[str, DataReader]
    record: DataRecord

    def batch(self, position: int, size: int, seed: int) -> Rows:
        """Return `size` rows from `position` on, in an endless stream of shuffled epochs."""
        row_at = first_release.shuffled_row if self.record.packing == 1 else shuffled_row
        return self.training.take(row_at(place, self.training.size, seed) for place in range(position, position + size))


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("data")
    files: dict[str, Any] = {"type": as_path, "nargs": "+", "action": "extend", "metavar": "FILE"}
    group.add_argument(
        "--data",
        required=True,
        help="text, or rows in .jsonl, .json, .csv or .parquet: of text, messages, token_ids, prompt and completion, "
        "Alpaca or ShareGPT. All but Parquet may be .gz",
        **files,
    )
    group.add_argument("--eval-data", help="to evaluate on, in place of --eval-fraction", **files)
    group.add_argument("--raw", action="store_true", help="join prompts and completions with no chat template")


def read_data(
    args: argparse.Namespace, source: Source, length: int | None, held_out: float, last: DataRecord | None
) -> Data:
    """Read and tokenise every row now, so that a bad one is found before the weights are loaded.

    With no `length`, a row holds the longest conversation, and one that is longer than the model's context is refused.
    """
    context = source.config.max_positions
    if length and length > context:
        raise MoEJaxError(f"--seq-len {length} is more than the model's context of {context}.")
    check_files([*(args.eval_data or []), *args.data], raw=args.raw)
    if length and last and last.packing == 1:
        return _read_as_first_release(args, source, length, held_out, last)
    date, packing = (last.date, last.packing) if last else (datetime.date.today(), 3)
    chat = chat_reader(Tokenizer(source.folder), args, date)
    readers, datasets = dict[str, DataReader](), dict[str, Dataset]()
    for flag, paths in (("--eval-data", args.eval_data), ("--data", args.data)):  # The smaller first.
        if paths:
            cli.logger.info("Tokenising %s.", flag)
            packer = Packer(length) if length else Packer(SHORTEST_ROW, cut_anywhere=True)
            readers[flag] = DataReader(
                chat,
                source.config.vocab_size,
                packer,
                raw=args.raw,
                context=None if length else context,
                splits_conversations=packing >= 3,
                resumes=last is not None,
            )
            datasets[flag] = readers[flag].read(paths)
            if flag == "--eval-data" and not datasets[flag].count_targets():
                raise MoEJaxError("--eval-data has no token to predict. A document needs two tokens or more.")
    if length is None:
        longest = max(reader.counts["longest conversation"] for reader in readers.values())
        length = min(max(SHORTEST_ROW, longest + -longest % _ROW_UNIT), context)
        for flag, reader in readers.items():
            datasets[flag] = datasets[flag].pack_into(packer := Packer(length))
            reader.counts["texts cut"] = packer.counts["texts cut"]
    training, rest = _split(datasets["--data"], held_out, packing)
    record = DataRecord(packing=packing, reader=2, date=date, digest=datasets["--data"].digest())
    return Data(training, datasets.get("--eval-data", rest), readers, record)


def _split(dataset: Dataset, held_out: float, packing: int) -> tuple[Dataset, Dataset]:
    count = max(1, round(dataset.size * held_out)) if held_out else 0
    if count >= dataset.size:
        raise MoEJaxError(
            f"--data fills only {dataset.size} row(s) of {dataset.length} tokens, which leaves none to hold out. Give "
            "--eval-fraction 0."
        )
    return dataset.hold_out(count) if packing >= 3 else dataset.split(dataset.size - count)


def _read_as_first_release(
    args: argparse.Namespace, source: Source, length: int, held_out: float, last: DataRecord
) -> Data:
    """Read data for `packing` 1. That format stores no template date, so try dates until the digest matches."""
    if args.chat_template or args.chat_template_kwargs or args.raw or args.eval_data:
        raise MoEJaxError(
            "This run cannot resume that one, which was started without the chat template's flags, --raw and "
            "--eval-data."
        )
    cli.logger.warning("Release 0.1.0 started this run, so it keeps that release's targets, rows and order.")
    tokenizer = first_release.open_tokenizer(source.folder)
    for days in (0, 1, -1, *range(2, _DAYS_SOUGHT)):  # The run may have used another time zone.
        date = last.date - datetime.timedelta(days)
        reader = first_release.Reader(tokenizer, source.config.vocab_size, length, date)
        training, rest = _split(reader.read(args.data), held_out, 1)
        record = DataRecord(packing=1, reader=2, date=date, digest=first_release.digest(training))
        if record.digest == last.digest or not reader.counts["dated"]:
            break
    return Data(training, rest, {"--data": reader}, record)


def show_data(data: Data) -> None:
    training, held_out, readers, _ = data
    if not (targets := training.count_targets()):
        raise MoEJaxError("The rows to train on have no token to predict. A document needs two tokens or more.")
    cli.logger.info("An example, with its targets «marked»: %s", _example(training, readers["--data"].tokenizer))
    cli.logger.info(
        "Training on %d rows with %d targets, and holding out %d with %d. A row has %d tokens.",
        *(training.size, targets, held_out.size, held_out.count_targets(), training.length),
    )
    for flag, reader in readers.items():
        _show_reading(flag, reader)


def _show_reading(flag: str, reader: DataReader) -> None:
    counts = reader.counts
    if reader.layouts:
        cli.logger.info("%s has %s.", flag, ", ".join(f"{n} row(s) of {name}" for name, n in reader.layouts.items()))
    cli.logger.info(
        "%s: %d text(s) go on over several rows, and %d conversation(s) are cut short.",
        *(flag, counts["texts cut"], counts["conversations cut short"] + counts["conversations left out"]),
    )
    if counts["marked rows"]:
        cli.logger.info("%s: %d row(s) are marked as not to be trained, and are left out.", flag, counts["marked rows"])
    if reader.unread_keys:
        keys = ", ".join(repr(key[:_KEY_CHARACTERS]) for key in reader.unread_keys)
        cli.logger.warning("%s: these keys are not read: %s.", flag, keys)
    if counts["lost targets"]:
        cli.logger.warning(
            "%s: %d targets are lost, among them all of %d conversation(s). The longest has %d tokens.",
            *(flag, counts["lost targets"], counts["conversations left out"], counts["longest conversation"]),
        )
    if counts["other roles"]:
        cli.logger.warning(
            "%s: %d message(s) have an unusual role. Only 'assistant' is trained.", flag, counts["other roles"]
        )
    if counts["without reasoning"]:
        cli.logger.warning(
            "%s: the chat template leaves out the reasoning of %d answer(s), so it is not trained.",
            *(flag, counts["without reasoning"]),
        )


def _example(dataset: Dataset, tokenizer: Tokenizer) -> str:
    """Return the first row's first document as text, with its targets marked."""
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
