"""Batch jobs: JSON Lines in, JSON Lines out, and resuming after a kill at any point."""

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import jax

from moe_jax.engine.llm import LLM
from moe_jax.engine.outputs import RequestOutput
from moe_jax.engine.params import SamplingParams
from moe_jax.engine.prompts import Prompt, PromptReader
from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.files import make_folder, read_json_lines
from moe_jax.progress import progress_bar
from moe_jax.sharding import hosts

type Id = str | int

_KINDS = {"prompt": str, "messages": list, "token_ids": list, "prompt_token_ids": list}


def read_rows(
    path: Path, reader: PromptReader, defaults: SamplingParams, system: str | None, *, raw: bool
) -> dict[Id, Prompt]:
    """Every row, checked. A row with no seed of its own gets one from its id, so order and restarts do not matter."""
    rows: dict[Id, Prompt] = {}
    for line, fields in read_json_lines(path):
        try:
            row = {name: value for name, value in fields.items() if value is not None}
            if isinstance(id := row.pop("id", None), bool) or not isinstance(id, str | int):
                raise MoEJaxError("A row needs an 'id' that is a string or a whole number.")
            if id in rows:
                raise MoEJaxError(f"The id {id!r} is used twice.")
            seed = int.from_bytes(hashlib.sha256(json.dumps([defaults.seed, id]).encode()).digest()[:8])
            rows[id] = _read_row({"seed": seed} | row, reader, defaults, system, raw)
        except MoEJaxError as error:
            raise MoEJaxError(f"{path}, line {line}: {error}") from None
    return rows


def _read_row(
    row: dict[str, Any], reader: PromptReader, defaults: SamplingParams, system: str | None, raw: bool
) -> Prompt:
    for name in row:
        check_choice("field", name, ["id", *_KINDS, *SamplingParams.model_fields])
    if len(kinds := [kind for kind in _KINDS if kind in row]) != 1:
        raise MoEJaxError("A row needs exactly one of 'prompt', 'messages' and 'token_ids'.")
    if not isinstance(value := row.pop(kind := kinds[0]), _KINDS[kind]):
        raise MoEJaxError(f"{kind!r} must be a {'string' if kind == 'prompt' else 'list'}, not {value!r}.")
    params = SamplingParams(**row).over(defaults)
    if kind == "messages":
        return reader.chats([value], params, None)[0]
    return (
        reader.turns([value], params, system) if kind == "prompt" and not raw else reader.completions([value], params)
    )[0]


def as_json(output: RequestOutput) -> dict[str, Any]:
    """The first sample's fields, and every sample under `outputs`."""
    samples = [dataclasses.asdict(sample) for sample in output.outputs]
    for sample in samples:
        if (routes := sample.pop("routed_experts")) is not None:
            sample["routed_experts"] = routes.tolist()
    return {name: samples[0][name] for name in ("text", "token_ids", "finish_reason")} | {"outputs": samples}


class Results:
    """The output file, which only the first host touches. A row is one write, and is on disk before the next step."""

    def __init__(self, file: IO[bytes] | None, path: Path, done: set[Id]) -> None:
        self._file, self._path, self.done = file, path, done

    def append(self, rows: list[dict[str, Any]]) -> None:
        if self._file is None or not rows:
            return
        end = self._file.seek(0, os.SEEK_END)
        try:
            data = memoryview("".join(json.dumps(row) + "\n" for row in rows).encode())
            while data:
                data = data[self._file.write(data) :]
            os.fsync(self._file.fileno())
        except OSError as error:
            self._file.truncate(end)
            raise MoEJaxError(
                f"Cannot write {self._path}: {error.strerror}. Its rows are whole; --resume goes on."
            ) from None


@contextlib.contextmanager
def open_results(path: Path, rows: Mapping[Id, Prompt], *, resume: bool) -> Iterator[Results]:
    with contextlib.ExitStack() as stack:
        file, done, fault = None, list[Id](), None
        try:
            if jax.process_index() == 0:
                make_folder(path.parent)
                file = stack.enter_context(open(path, "a+b", buffering=0))
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                done = _finished_ids(file, path, rows, resume)
        except BlockingIOError:
            fault = f"Another job is writing {path}."
        except OSError as error:
            fault = f"Cannot write {path}: {error.strerror}."
        except MoEJaxError as error:
            fault = str(error)
        done, fault = hosts.gather([done, fault])[0]
        if fault:
            raise MoEJaxError(fault)
        yield Results(file, path, set(done))


def _finished_ids(file: IO[bytes], path: Path, rows: Mapping[Id, Prompt], resume: bool) -> list[Id]:
    if file.seek(0, os.SEEK_END) and not resume:
        raise MoEJaxError(f"{path} is not empty. Add --resume to go on with it, or name a new file.")
    done, end = [], 0
    with open(path, "rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                row = json.loads(line) if line.strip() else None
            except ValueError:
                if line.endswith(b"\n") or not line.startswith(b'{"id"'[: len(line)]):
                    raise MoEJaxError(
                        f"{path}, line {number} is not a result. Remove it, or name a new file."
                    ) from None
                file.truncate(end)  # A kill tore it.
                break
            if row is not None:
                is_result = isinstance(row, dict) and ("outputs" in row or "error" in row)
                if not is_result or not isinstance(row.get("id"), str | int) or row["id"] not in rows:
                    raise MoEJaxError(f"{path}, line {number} is not the result of any row of the input.")
                done.append(row["id"])
            if not line.endswith(b"\n"):
                file.write(b"\n")
                break
            end += len(line)
    return done


def run_job(llm: LLM, rows: Mapping[Id, Prompt], results: Results) -> int:
    """Returns how many rows failed. Only a few batches are queued at once, so memory does not grow with the job."""
    left = [(id, prompt) for id, prompt in reversed(list(rows.items())) if id not in results.done]
    room, failed = 4 * llm.config.max_batch_size * llm.model.layout.num_devices, 0
    with progress_bar("Generating", len(left), jax.process_index() == 0) as advance:
        while left or llm.has_unfinished_requests():
            finished: list[dict[str, Any]] = []
            while left and room:
                id, prompt = left.pop()
                try:
                    llm.add_request(prompt.ids, prompt.params, request_id=id)
                    room -= 1
                except MoEJaxError as error:  # A pool sized from free memory can turn out too small for it.
                    finished.append({"id": id, "error": str(error)})
            for output in llm.step():
                finished.append(
                    {"id": output.request_id} | ({"error": output.error} if output.error else as_json(output))
                )
                room += 1
            results.append(finished)
            for row in finished:
                failed += "error" in row
                advance()
    return failed
