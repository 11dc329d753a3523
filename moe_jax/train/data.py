"""A run's data: tokenising its files a row at a time, holding some out, and showing the user what is trained."""

import collections
import itertools
import logging
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from moe_jax.checkpoint.reading.source import Source
from moe_jax.corpus import layouts
from moe_jax.corpus.layouts import DataRow, RowConversation, RowTokens, is_marked_bad, layout_of
from moe_jax.corpus.preferences import shared_length
from moe_jax.errors import MoEJaxError, printable, suggest
from moe_jax.files import blaming, datasets, read_text
from moe_jax.text.chat import Chat, ChatReader
from moe_jax.text.conversation import ROLES, read_messages
from moe_jax.text.tokenizer import Tokenizer
from moe_jax.train.packing import Dataset, PackedRows, Packer, shuffled_row
from moe_jax.train.settings import DATA_DIGEST, EVAL_DIGEST, FinetuneConfig, RunRecord
from moe_jax.train.turns import MAX_CHARACTERS, encode_parts

logger = logging.getLogger(__name__)

SHORTEST_ROW, _ROW_UNIT = 256, 128  # For a length that is chosen from the data.
_EXAMPLE_TOKENS, _EXAMPLE_CHARACTERS, _KEY_CHARACTERS = 4096, 300, 60
_MAX_UNREAD_KEYS = 20
_ROWS_BETWEEN_NOTES = 50_000
_MESSAGE_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", *layouts.MARKS}
# For each of a `DataReader`'s counts that should be 0, its warning.
_WARNINGS = {
    "lost targets": "{lost targets} targets are lost, among them all of {conversations left out} conversation(s). "
    "The longest has {longest conversation} tokens.",
    "other roles": "{other roles} message(s) have an unusual role. Only 'assistant' is trained.",
    "without reasoning": "the chat template leaves out the reasoning of {without reasoning} answer(s), so it is not "
    "trained.",
}


class RunData(NamedTuple):
    """A run's tokenised data.

    Attributes:
        readers: The `DataReader` of `--data` and of any `--eval-data`, by flag.
        settings: What a `RunRecord` keeps of it: the rows' length, and digests of all of them, held out or not.
    """

    training: Dataset
    held_out: Dataset
    readers: dict[str, "DataReader"]
    settings: dict[str, object]

    def batch(self, position: int, size: int, seed: int) -> PackedRows:
        """Return `size` rows from `position` on, in an endless stream of shuffled epochs."""
        places = range(position, position + size)
        return self.training.take(shuffled_row(place, self.training.size, seed) for place in places)


def read_data(config: FinetuneConfig, source: Source, record: RunRecord, *, resumes: bool) -> RunData:
    """Read and tokenise every row now, so that a bad one is found before the weights are loaded.

    With no `seq_len`, a row holds the longest conversation, and one that is longer than the model's context is refused.
    """
    context, vocab_size = source.config.max_positions, source.config.vocab_size
    length = row_length(record, source)
    check_files([*config.eval_data, *config.data], raw=config.raw)
    chat = ChatReader(Tokenizer(source.folder), template_arguments(config), record.date)
    readers, packed = dict[str, DataReader](), dict[str, Dataset]()
    for flag, paths in (("--eval-data", config.eval_data), ("--data", config.data)):  # The smaller first.
        if paths:
            logger.info("Tokenising %s.", flag)
            packer, limit = (Packer(length), None) if length else (Packer(SHORTEST_ROW), context)
            readers[flag] = DataReader(chat, vocab_size, packer, raw=config.raw, context=limit, resumes=resumes)
            packed[flag] = readers[flag].read(paths)
            if flag == "--eval-data" and not packed[flag].count_targets():
                raise MoEJaxError("--eval-data has no token to predict. A document needs two tokens or more.")
    if length is None:
        longest = max(reader.counts["longest conversation"] for reader in readers.values())
        length = min(max(SHORTEST_ROW, longest + -longest % _ROW_UNIT), context)
        for flag, reader in readers.items():
            packed[flag] = packed[flag].pack_into(packer := Packer(length))
            reader.counts["texts cut"] = packer.counts["texts cut"]
    whole, fraction = packed["--data"], record.settings["eval_fraction"]
    count = max(1, round(whole.size * fraction)) if fraction else 0
    if count >= whole.size:
        raise MoEJaxError(
            f"--data fills only {whole.size} row(s) of {length} tokens, which leaves none to hold out. Give "
            "--eval-fraction 0."
        )
    training, held_out = whole.hold_out(count, at_the_end=record.holds_out_the_end)
    held_out = packed.get("--eval-data", held_out)
    digests = {DATA_DIGEST: whole.digest(), EVAL_DIGEST: held_out.digest() if config.eval_data else None}
    return RunData(training, held_out, readers, {"seq_len": length, **digests})


def row_length(record: RunRecord, source: Source) -> int | None:
    """The length of a row that the user gave or the run already has, if any."""
    length, context = record.settings["seq_len"], source.config.max_positions
    if length and length > context:
        raise MoEJaxError(f"--seq-len {length} is more than the model's context of {context}.")
    return length


def template_arguments(config: FinetuneConfig) -> dict[str, Any]:
    template = {"chat_template": read_text(config.chat_template)} if config.chat_template else {}
    return (config.chat_template_kwargs or {}) | template


def check_files(paths: Sequence[Path], *, raw: bool = False) -> None:
    """Check the data files as far as is possible without a tokenizer, which is much quicker than tokenising."""
    for path in paths:
        datasets.check_file(path)
    for path in filter(Path.is_file, paths):  # A pipe can be read only once.
        for place, row in datasets.read(path).rows or ():
            with blaming(place):
                layout = layout_of(row, raw=raw)
                if not is_marked_bad(row, layout) and isinstance(found := layout.read(row), RowConversation):
                    messages, _ = read_messages(found.name, found.messages)
                    if not any(message["role"] == "assistant" for message in messages):
                        raise MoEJaxError(f"{found.name} has no assistant's answer to learn from.")


class DataReader:
    """Tokenises data files and packs them into one `Dataset`.

    Args:
        raw: Join each prompt and its completion as they are, with no chat template.
        context: The model's context length, if the user gave no row length. Conversations are then whole, or refused.
        resumes: The run has begun, so answers and reasoning that cannot be trained are counted, and not refused.

    Attributes:
        counts: What was cut or left out, by its description.
        layouts: How many rows had each layout.
        unread_keys: The first few keys of rows and messages that neither a layout nor the template reads.
    """

    def __init__(
        self,
        chat: ChatReader,
        vocab_size: int,
        packer: Packer,
        *,
        raw: bool = False,
        context: int | None = None,
        resumes: bool = False,
    ) -> None:
        self.chat, self.tokenizer, self.packer = chat, chat.tokenizer, packer
        self._vocab_size, self._raw, self._context, self._resumes = vocab_size, raw, context, resumes
        self.counts, self.layouts = packer.counts, collections.Counter[str]()
        self.unread_keys: list[str] = []

    def read(self, paths: Sequence[Path]) -> Dataset:
        """The packed rows of all the files, in order. A plain text file is one document."""
        for rows, text in map(datasets.read, paths):
            if text is not None:
                self._add_text(self.tokenizer.encode_pieces(text))
            for place, row in rows or ():
                with blaming(place):
                    self._add_row(row)
                if (done := self.layouts.total()) % _ROWS_BETWEEN_NOTES == 0:
                    logger.info("%s rows are tokenised.", f"{done:,}")
        if (dataset := self.packer.finish()).size:
            return dataset
        if not self.counts["conversations left out"]:
            raise MoEJaxError(f"Every row in {', '.join(map(str, paths))} is marked as not to be trained.")
        raise MoEJaxError(
            f"No conversation in {', '.join(map(str, paths))} has an answer that starts within --seq-len "
            f"{self.packer.length}. The longest has {self.counts['longest conversation']} tokens."
        )

    def _note_unread(self, values: DataRow, known: Iterable[str]) -> None:
        known = {*known, *self.unread_keys}
        self.unread_keys += [key for key in values if key not in known and values[key] is not None]
        del self.unread_keys[_MAX_UNREAD_KEYS:]

    def _add_row(self, row: DataRow) -> None:
        layout = layout_of(row, raw=self._raw)
        self.layouts[layout.name] += 1
        if is_marked_bad(row, layout):
            self.counts["marked rows"] += 1
            return
        as_written = self._raw and layout is layouts.PROMPT_AND_COMPLETION
        self._note_unread(row, {*layout.keys, *layout.optional} - set(layouts.TEMPLATE_KEYS if as_written else ()))
        if as_written:
            self._add_raw_completion(row["prompt"], row["completion"])
            return
        match layout.read(row):
            case RowConversation() if self._raw:
                raise MoEJaxError(f"A row of {layout.name} needs the chat template. Leave out --raw.")
            case RowConversation() as conversation:
                self.add_conversation(conversation)
            case str(text):
                self._add_text(self.tokenizer.encode_lazily(text))
            case RowTokens(ids, targets):
                if min(ids) < 0 or max(ids) >= self._vocab_size:
                    raise MoEJaxError(f"'token_ids' must hold ids from 0 to {self._vocab_size - 1}.")
                if targets is None:
                    self.packer.add([ids])
                else:
                    self._add_answered(ids, targets)

    def add_conversation(self, given: RowConversation) -> None:
        conversation = self.chat.read(
            given.name, given.messages, given.tools, given.template_arguments, untrained=given.untrained
        )
        if conversation.images:
            raise MoEJaxError(f"{given.name} has an image, and training data may hold only text.")
        for message in given.messages:
            self._note_unread(
                message, _MESSAGE_KEYS.union(key for key in message if key in conversation.template.source)
            )
        self._check_roles(conversation, given.untrained)
        for turns in encode_parts(conversation, self.tokenizer, given.untrained):
            if turns.without_reasoning and not self._resumes:
                raise MoEJaxError(
                    "The chat template has no place for the reasoning of message "
                    f"{conversation.origins[turns.without_reasoning[-1]]}, so it would not be trained. Remove it, "
                    "write it in the answer's content, or give a --chat-template that writes it."
                )
            self.counts["without reasoning"] += len(turns.without_reasoning)
            self._add_answered(turns.ids, turns.targets)

    def _check_roles(self, chat: Chat, untrained: Container[int]) -> None:
        """Refuse an unusual role, which may be an answer's, unless the template knows it or it is marked as context."""
        for message, index in zip(chat.messages, chat.origins, strict=True):
            if (role := message["role"]) in ROLES or index in untrained:
                continue
            if not self._resumes and not chat.template.knows_role(role):
                raise MoEJaxError(
                    f"Message {index} has the role {role!r}, and only 'assistant' is trained. Rename it, or give it "
                    f'"weight": 0 if it is only to be read. {suggest(role, ROLES)}'
                )
            self.counts["other roles"] += 1

    def _add_raw_completion(self, prompt: object, completion: object) -> None:
        """Add a prompt and completion, tokenised as one text. A token that spans the join is the completion's."""
        if not isinstance(prompt, str) or not isinstance(completion, str):
            raise MoEJaxError("With --raw, 'prompt' and 'completion' must be strings.")
        if len(prompt) + len(completion) > MAX_CHARACTERS:
            raise MoEJaxError(f"The prompt and its completion are above the limit of {MAX_CHARACTERS:,} characters.")
        ids = self.tokenizer.encode(prompt + completion)
        start = shared_length(ids, self.tokenizer.encode(prompt))
        ids = ids + self.tokenizer.document_end
        self._add_answered(ids, [place >= start for place in range(len(ids))])

    def _add_answered(self, ids: list[int], targets: list[bool]) -> None:
        """Add a document with marked targets. A long one keeps its start, so no answer loses its question."""
        counts, length = self.counts, self._context or self.packer.length
        self._check_ids(ids)
        if not any(targets):
            counts["marked rows"] += 1
            return
        ids = ids[: len(targets) - targets[::-1].index(True)]  # Nothing is learnt from what follows the last target.
        if self._context and len(ids) > self._context:
            raise MoEJaxError(
                f"It has {len(ids):,} tokens up to its last target, and the model's context is {length:,}. Shorten or "
                f"split it, or give --seq-len {length} or less to train only its start."
            )
        counts["longest conversation"] = max(counts["longest conversation"], len(ids))
        counts["lost targets"] += sum(targets[length:])
        if not any(targets[1:length]):
            counts["conversations left out"] += 1
            return
        counts["conversations cut short"] += len(ids) > length
        self.packer.add([ids[:length]], targets[:length])

    def _add_text(self, pieces: Iterable[list[int]]) -> None:
        self.packer.add(map(self._check_ids, itertools.chain(pieces, [self.tokenizer.document_end])))

    def _check_ids(self, ids: list[int]) -> list[int]:
        if (largest := max(ids, default=0)) >= self._vocab_size:
            raise MoEJaxError(
                f"The tokenizer gave token {largest}, but the model's vocabulary has only {self._vocab_size}."
            )
        return ids


def show_data(data: RunData) -> None:
    """Log an example and what was read. Raises if there is nothing to train on."""
    training, held_out, readers, _ = data
    if not (targets := training.count_targets()):
        raise MoEJaxError("The rows to train on have no token to predict. A document needs two tokens or more.")
    logger.info("An example, with its targets «marked»: %s", _example(training, readers["--data"].tokenizer))
    logger.info(
        "Training on %d rows with %d targets, and holding out %d with %d. A row has %d tokens.",
        *(training.size, targets, held_out.size, held_out.count_targets(), training.length),
    )
    for flag, reader in readers.items():
        _show_reading(flag, reader)


def _show_reading(flag: str, reader: DataReader) -> None:
    counts = reader.counts
    if reader.layouts:
        logger.info("%s has %s.", flag, ", ".join(f"{n} row(s) of {name}" for name, n in reader.layouts.items()))
    logger.info(
        "%s: %d text(s) go on over several rows, and %d conversation(s) are cut short.",
        *(flag, counts["texts cut"], counts["conversations cut short"] + counts["conversations left out"]),
    )
    if counts["marked rows"]:
        logger.info("%s: %d row(s) are marked as not to be trained, and are left out.", flag, counts["marked rows"])
    if reader.unread_keys:
        keys = ", ".join(repr(key[:_KEY_CHARACTERS]) for key in reader.unread_keys)
        logger.warning("%s: these keys are not read: %s.", flag, keys)
    for name, text in _WARNINGS.items():
        if counts[name]:
            logger.warning("%s: %s", flag, text.format_map(counts))


def _example(dataset: Dataset, tokenizer: Tokenizer) -> str:
    """Return the first row's first document as text, with its targets marked."""
    ids, mask, segments, positions = (field[0, :_EXAMPLE_TOKENS] for field in dataset.take([0]))
    first = segments == segments[0]
    return with_targets_marked(ids[first].tolist(), ((mask > 0) & (positions > 0))[first].tolist(), tokenizer)


def with_targets_marked(ids: Sequence[int], targets: Sequence[bool], tokenizer: Tokenizer) -> str:
    shown = []
    for is_target, run in itertools.groupby(zip(ids, targets, strict=True), lambda pair: pair[1]):
        tokens = [id for id, _ in run]
        text = tokenizer.decode(tokens, skip_special_tokens=False) if tokenizer.exists else str(tokens)
        if len(text) > _EXAMPLE_CHARACTERS:
            text = f"{text[: _EXAMPLE_CHARACTERS // 2]} [...] {text[-_EXAMPLE_CHARACTERS // 2 :]}"
        shown.append(f"«{text}»" if is_target else text)
    return printable("".join(shown[:12]))
