"""Running a batch job: writing its results, and deciding which of its rows an earlier run has finished."""

import contextlib
import dataclasses
import datetime
import fcntl
import hashlib
import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax

from moe_jax.checkpoint.reading.source import SourceName
from moe_jax.engine.cache.plan import plan_cache
from moe_jax.engine.config import EngineConfig, KVCacheConfig
from moe_jax.engine.frontend.client import require_same_prompts
from moe_jax.engine.frontend.llm import LLM
from moe_jax.engine.frontend.outputs import RequestOutput
from moe_jax.engine.frontend.params import SamplingParams
from moe_jax.engine.frontend.prompts import Prompt
from moe_jax.engine.setup import Setup, prepare
from moe_jax.errors import MoEJaxError, printable
from moe_jax.files import MAX_CHARACTERS, PathName, as_path, is_stream, make_folder, writing
from moe_jax.files.datasets import read_json_rows
from moe_jax.jobs.rows import Id, JobRow, RowReader
from moe_jax.progress import progress_bar
from moe_jax.sharding import hosts
from moe_jax.text.chat import ChatReader
from moe_jax.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


_OF_THE_FIRST = ("text", "token_ids", "finish_reason", "reasoning", "content", "tool_calls")
_READING = "reading"  # The key, in a result's settings, of their format's version. Version 1 lacks it.


def run(
    source: SourceName,
    input: PathName,
    output: PathName,
    *,
    resume: bool = False,
    sampling_params: SamplingParams | None = None,
    system: str | None = None,
    raw: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> int:
    """Answer the rows of a file, as `moe-jax generate --input` does. Returns how many rows failed.

    Args:
        source: A folder or a hub id, as for `load`.
        input: JSON Lines, or a JSON array, of rows that each have an `id` and a `prompt`, `messages` or `token_ids`.
        output: Each row's result is appended to this file as it finishes.
        resume: Skip the rows that `output` already has. Without it, a file that is not empty is refused.
        sampling_params: The values for rows that do not give their own.
        system: A system message for each chat that has none.
        raw: Continue each `prompt` as it is, not as a chat turn.
        **options: Those of `LLM`.
    """
    setup = prepare(source, options).with_gpu_sizes()
    with hosts.refusing_together():
        reader = setup.reader(chat_template_kwargs)
    rows = RowReader(reader, sampling_params or SamplingParams(), system, raw, str(source))
    with contextlib.ExitStack() as stack:
        job = BatchJob(setup, rows, as_path(input), as_path(output), stack, resume=resume)
        return job.run(stack.enter_context(job.start_engine())) if job.left else 0


class Finished(NamedTuple):
    """A row that is already in the output file."""

    line: int
    id: Id
    settings: dict[str, Any] | None  # None in the results' first format.


class ResultsFile:
    """A job's locked output file, which only the first host touches. Rows are on disk before the next step."""

    def __init__(self, path: Path, stack: contextlib.ExitStack, *, resume: bool) -> None:
        self.path, self._is_stream = path, is_stream(path)
        self._file: IO[bytes] | None = None
        self._end = 0  # The offset just after the last complete row.
        self.finished = [Finished(*row) for row in hosts.on_first(lambda: self._open(stack, resume))]

    @property
    def date(self) -> datetime.date | None:
        """The day that the chat template wrote into the finished rows' prompts."""
        for row in self.finished:
            with contextlib.suppress(TypeError, ValueError):
                return datetime.date.fromisoformat((row.settings or {}).get("date", ""))
        return None

    def repair(self) -> None:
        """Truncate a partly written last line, or add the newline that a complete last row lacks."""
        if self._file and not self._is_stream:
            with writing(self.path):
                self._file.truncate(self._end)
                if self._end and os.pread(self._file.fileno(), 1, self._end - 1) != b"\n":
                    self._end += self._file.write(b"\n")

    def append(self, rows: list[dict[str, Any]]) -> None:
        if self._file is None or not rows:
            return
        left = data = memoryview("".join(json.dumps(row) + "\n" for row in rows).encode())
        with writing(self.path):
            try:
                while left:
                    left = left[self._file.write(left) :]
                if not self._is_stream:
                    os.fsync(self._file.fileno())
            except OSError:
                self.repair()
                raise
        self._end += len(data)

    def _open(self, stack: contextlib.ExitStack, resume: bool) -> list[Finished]:
        if self._is_stream and resume:
            raise MoEJaxError(f"{self.path} is a pipe or a device, so it cannot be read back for --resume.")
        make_folder(self.path.parent)
        with writing(self.path):
            self._file = stack.enter_context(open(self.path, "ab" if self._is_stream else "a+b", buffering=0))  # noqa: SIM115
            if self._is_stream:
                return []
            try:  # The file itself is locked, so that every name for it counts. A kill releases it.
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise MoEJaxError(f"Another job is writing {self.path}.") from None
            if self._file.seek(0, os.SEEK_END) and not resume:
                raise MoEJaxError(f"{self.path} is not empty. Add --resume to go on with it, or name a new file.")
            return list(self._read())

    def _read(self) -> Iterator[Finished]:
        with open(self.path, "rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS), b""), 1):
                try:
                    row = json.loads(line) if line.strip() else {}
                except (ValueError, RecursionError):
                    if not line.endswith(b"\n") and line.startswith(b'{"id"'[: len(line)]) and not file.peek():
                        return
                    row = {}
                match row:
                    case {"id": str() | int() as id} if "outputs" in row or "error" in row:
                        yield Finished(number, id, row["settings"] if isinstance(row.get("settings"), dict) else None)
                    case _ if line.strip():
                        raise MoEJaxError(f"{self.path}, line {number} is not a result. Remove it, or name a new file.")
                self._end += len(line)


class BatchJob:
    """A job whose rows are checked, and whose output file is locked until `stack` closes. No weights are read yet.

    Attributes:
        left: The rows that have no result yet.
    """

    def __init__(
        self, setup: Setup, rows: RowReader, input: Path, output: Path, stack: contextlib.ExitStack, *, resume: bool
    ) -> None:
        rows = _dated(rows, today := datetime.date.today())
        with hosts.refusing_together():
            if os.path.realpath(input) == os.path.realpath(output):
                raise MoEJaxError(f"The output must not be the input file, {input}.")
            lines = list(read_json_rows(input))
            self._rows = rows.read(lines, input)
        require_same_prompts([row.prompt for row in self._rows.values()])
        self._results = results = ResultsFile(output, stack, resume=resume)
        date, defaults = results.date or today, _first_defaults(rows.defaults, results)
        if (date, defaults) != (today, rows.defaults):
            rows = _dated(rows, date)._replace(defaults=defaults)
            self._rows = rows.read(lines, input)
        self._setup, self._reader = setup, rows.prompts

        setup.renew_digests([row.settings for row in results.finished if row.settings])
        self._common: dict[str, Any] = setup.identity() | {"end tokens": sorted(self._reader.tokenizer.eos_ids)}
        if self._reader.chat.used_date:
            self._common["date"] = str(date)
        self.left = _rows_left(self._rows, results, self._common, _default_limit(setup))
        logger.info("%d of %d rows are left to do.", len(self.left), len(self._rows))
        if own_fields := sorted({name for row in self.left.values() for name in row.own_fields} - {"custom_id"}):
            logger.info("These fields are only copied into the results: %s", printable(own_fields[:20]))

    def start_engine(self) -> LLM:
        """Load the model, and compile for the rows that are left. The cache is sized for all, as in the first run."""
        setup = self._setup.for_prompts([row.prompt for row in self._rows.values()])
        return LLM.from_setup(setup, self._reader, [row.prompt for row in self.left.values()])

    def run(self, llm: LLM) -> int:
        """Run the rows and write their results. Returns how many failed. Only a few batches are queued at once."""
        left = list(self.left.items())[::-1]
        room, failed = 4 * llm.config.max_batch_size * llm.model.layout.num_devices, 0
        with progress_bar("Generating", len(left), self._setup.loading.progress and not jax.process_index()) as advance:
            while left or llm.has_unfinished_requests():
                outcomes: dict[Any, RequestOutput | str] = {}
                while left and room:
                    id, row = left.pop()
                    try:
                        llm.add_request(row.prompt, request_id=id)
                        room -= 1
                    except MoEJaxError as error:  # A pool sized from free memory can turn out too small for it.
                        outcomes[id] = str(error)
                for output in llm.step():
                    outcomes[output.request_id] = output.error or output
                    room += 1
                finished = []
                for id, outcome in outcomes.items():
                    settings = _settings_of((row := self.left[id]).prompt, self._common) | {_READING: 2}
                    finished.append(_result(id, row, outcome, llm.tokenizer) | row.own_fields | {"settings": settings})
                    failed += isinstance(outcome, str)
                    advance()
                self._results.append(finished)
        return failed


def _dated(rows: RowReader, date: datetime.date) -> RowReader:
    """The same reader, with a chat template that takes `date` for today."""
    chat = ChatReader(rows.prompts.tokenizer, rows.prompts.chat.arguments, date)
    return rows._replace(prompts=dataclasses.replace(rows.prompts, chat=chat))


def _default_limit(setup: Setup) -> float:
    """The longest sequence in a cache of the size that the user gave, or else of the library's default."""
    config = setup.config
    if setup.origins["kv_cache.max_tokens"] == "GPU":
        config = config.with_cache_tokens(KVCacheConfig().max_tokens)
    if setup.origins["max_num_tokens"] == "GPU":
        config = config.model_copy(update={"max_num_tokens": EngineConfig().max_num_tokens})
    return plan_cache(setup.source.config, config).longest_sequence()


def _settings_of(prompt: Prompt, common: Mapping[str, Any]) -> dict[str, Any]:
    """Return every setting that decides a row's result, rounding apart. `common` holds those that all rows share."""
    for_draws = {"seed", "top_k", "top_p", "min_p"} if prompt.params.temperature == 0 else set()
    unused = {"cache_salt", "max_tokens"} | for_draws
    sampling = prompt.params.model_dump(mode="json", exclude=unused, exclude_defaults=True)
    digest = hashlib.sha256(json.dumps(prompt.ids).encode()).hexdigest()[:12]
    return {**common, "prompt's digest": digest, "max_tokens": prompt.max_length - len(prompt.ids), **sampling}


def _as_first_read(
    now: dict[str, Any], stored: dict[str, Any], row: JobRow, common: Mapping[str, Any]
) -> dict[str, Any]:
    """Adapt `now` for comparison with stored settings of version 1, taking `stored` values where the formats differ."""
    if not row.is_plain:
        return {name: value for name, value in stored.items() if name not in common} | dict(common)
    unstored = {name for name in row.from_model if name not in stored}
    grammar = {"structured_outputs": stored.get("structured_outputs")} if row.prompt.reply else {}
    now = {name: value for name, value in now.items() if name not in unstored}
    return now | (grammar if "structured_outputs" in now else {})


def _first_defaults(params: SamplingParams, results: ResultsFile) -> SamplingParams:
    """Return the job's default sampling values. Before version 2 of the settings, no `max_tokens` meant 128."""
    if params.max_tokens or all(_READING in (row.settings or {}) for row in results.finished):
        return params
    logger.info("This job began with 128 as the default for max_tokens, and keeps it.")
    return params.model_copy(update={"max_tokens": 128})


def _rows_left(
    rows: Mapping[Id, JobRow], results: ResultsFile, common: Mapping[str, Any], default_limit: float
) -> dict[Id, JobRow]:
    """Return the rows still to run. Raises if a finished row's stored settings differ from this run's.

    `default_limit` is the longest sequence with the default cache size. A row that was cut to that length, as on a CPU,
    is accepted even if this run's cache was sized for a GPU and is larger.
    """
    left, reread = dict(rows), 0
    for line, id, stored in results.finished:
        if id not in rows:
            raise MoEJaxError(f"{results.path}, line {line} is not the result of any row of the input.")
        prompt, settings = rows[id].prompt, {name: value for name, value in (stored or {}).items() if name != _READING}
        limited = prompt._replace(max_length=int(min(prompt.max_length, default_limit)))
        accepted = [_settings_of(prompt, common), _settings_of(limited, common)]
        if stored and _READING not in stored and settings not in accepted:
            accepted, reread = [_as_first_read(now, settings, rows[id], common) for now in accepted], reread + 1
        if stored and settings not in accepted and (difference := hosts.first_difference(settings, accepted[0])):
            name, was, now = ("the default" if value is None else value for value in difference)
            raise MoEJaxError(
                f"This job cannot resume {results.path}: for the row with id {id!r}, {name} was {was}, and is now "
                f"{now}. Change it back, remove line {line} to run that row again, or name a new file."
            )
        left.pop(id, None)
    if unchecked := sum(row.settings is None for row in results.finished):
        logger.warning("%d finished row(s) have no 'settings', so a change to them cannot be noticed.", unchecked)
    if reread:
        logger.warning(
            "%d finished row(s) are kept as they were made, though their input is now read differently.", reread
        )
    results.repair()
    return left


def as_json(output: RequestOutput) -> dict[str, Any]:
    """Return an output as JSON: the first sample's fields at the top level, and every sample under `outputs`."""
    samples = [dataclasses.asdict(sample) for sample in output.outputs]
    for sample in samples:
        del sample["weight_versions"]  # A command's weights do not change.
        del sample["events"]
        if sample["stop_reason"] is None:
            del sample["stop_reason"]
        if not (sample["reasoning"] or sample["tool_calls"]) and sample["content"] == sample["text"]:
            del sample["reasoning"], sample["content"], sample["tool_calls"]
        if (routes := sample.pop("routed_experts")) is not None:
            sample["routed_experts"] = routes.tolist()
    read, written = len(output.prompt_token_ids), sum(len(sample.token_ids) for sample in output.outputs)
    fields = {name: samples[0][name] for name in _OF_THE_FIRST if name in samples[0]} | {
        "outputs": samples,
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }
    if output.prompt_logprobs is not None:
        fields["prompt_logprobs"] = [
            entry and {token: dataclasses.asdict(value) for token, value in entry.items()}
            for entry in output.prompt_logprobs
        ]
    return fields


def _result(id: Id, row: JobRow, outcome: RequestOutput | str, tokenizer: Tokenizer) -> dict[str, Any]:
    """`outcome` is an output or an error. A line of an OpenAI batch file also gets the fields of OpenAI's results."""
    if row.request is None:
        return {"id": id} | ({"error": outcome} if isinstance(outcome, str) else as_json(outcome))
    if isinstance(outcome, str):
        return {"id": id, "response": None, "error": {"code": "request_failed", "message": outcome}}
    order, model_name = row.request
    body = order.writer(tokenizer, model_name).whole([outcome])
    response = {"status_code": 200, "request_id": body["id"], "body": body}
    return {"id": id} | as_json(outcome) | {"response": response, "error": None}
