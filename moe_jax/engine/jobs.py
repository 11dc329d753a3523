"""Batch jobs: JSON Lines in, JSON Lines out, and resuming after a kill at any point."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from moe_jax.engine.llm import LLM
from moe_jax.engine.outputs import RequestOutput
from moe_jax.engine.params import SamplingParams
from moe_jax.engine.prompts import Prompt, PromptReader, with_system
from moe_jax.engine.results import Id, Results
from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.progress import progress_bar
from moe_jax.sharding import hosts

logger = logging.getLogger(__name__)

_KINDS = {"prompt": str, "messages": list, "token_ids": list, "prompt_token_ids": list}
_CHAT_FIELDS = ("chat_template_kwargs", "tools")
_MAX_FAULTS = 100


class RowReader(NamedTuple):
    """Reads an input's rows, with the command's flags as their defaults."""

    prompts: PromptReader
    defaults: SamplingParams
    system: str | None
    raw: bool

    def read(self, lines: list[tuple[int, dict[str, Any]]], path: Path) -> dict[Id, Prompt]:
        """Every row, checked. One with no seed gets one from its id, so order and restarts do not matter."""
        rows: dict[Id, Prompt] = {}
        faults: dict[int, MoEJaxError] = {}
        for line, fields in lines:
            try:
                row = {name: value for name, value in fields.items() if value is not None}
                if isinstance(id := row.pop("id", None), bool) or not isinstance(id, str | int):
                    raise MoEJaxError("A row needs an 'id' that is a string or a whole number.")
                if id in rows:
                    raise MoEJaxError(f"The id {id!r} is used twice.")
                seed = int.from_bytes(hashlib.sha256(json.dumps([self.defaults.seed, id]).encode()).digest()[:8])
                rows[id] = self._read_row({"seed": seed} | row)
            except MoEJaxError as error:
                faults[line] = error
                if len(faults) == _MAX_FAULTS:
                    break
        if faults:
            first, *others = faults
            more = f" Also refused: line(s) {', '.join(map(str, others))}" if others else ""
            end = ", and the rest was not checked." if len(faults) == _MAX_FAULTS else "." if others else ""
            raise MoEJaxError(f"{path}, line {first}: {faults[first]}{more}{end}")
        return rows

    def _read_row(self, row: dict[str, Any]) -> Prompt:
        for name in row:
            check_choice("field", name, ["id", *_KINDS, *_CHAT_FIELDS, *SamplingParams.model_fields])
        if len(kinds := [kind for kind in _KINDS if kind in row]) != 1:
            raise MoEJaxError("A row needs exactly one of 'prompt', 'messages' and 'token_ids'.")
        if not isinstance(value := row.pop(kind := kinds[0]), _KINDS[kind]):
            raise MoEJaxError(f"{kind!r} must be a {'string' if kind == 'prompt' else 'list'}, not {value!r}.")
        for_chat = [row.pop(name, None) for name in _CHAT_FIELDS]
        params = SamplingParams(**row).over(self.defaults)
        if kind == "messages":
            return self.prompts.chats([with_system(value, self.system)], params, *for_chat)[0]
        if kind == "prompt" and not self.raw:
            return self.prompts.turns([value], params, self.system, *for_chat)[0]
        if any(for_chat):
            raise MoEJaxError("'tools' and 'chat_template_kwargs' are for chats, and this row is not one.")
        return self.prompts.completions([value], params)[0]


def settings_of(prompt: Prompt, common: Mapping[str, Any]) -> dict[str, Any]:
    """All that decides a row's result, but for rounding. `common` is what every row shares."""
    unused = {"cache_salt", "max_tokens"} | ({"seed", "top_k", "top_p"} if prompt.params.temperature == 0 else set())
    sampling = prompt.params.model_dump(mode="json", exclude=unused, exclude_defaults=True)
    digest = hashlib.sha256(json.dumps(prompt.ids).encode()).hexdigest()[:12]
    return {**common, "prompt's digest": digest, "max_tokens": prompt.max_length - len(prompt.ids), **sampling}


def rows_left(
    rows: Mapping[Id, Prompt], results: Results, common: Mapping[str, Any], default_limit: float
) -> dict[Id, Prompt]:
    """Refuse to go on unless each finished row is what this run would have written.

    `default_limit` is the longest sequence before the cache was sized for a GPU. A job that began with that, on a CPU
    or in an earlier release, keeps the rows that it limited.
    """
    left = dict(rows)
    for line, id, settings in results.finished:
        if id not in rows:
            raise MoEJaxError(f"{results.path}, line {line} is not the result of any row of the input.")
        limited = rows[id]._replace(max_length=int(min(rows[id].max_length, default_limit)))
        difference = settings and hosts.first_difference(settings, settings_of(rows[id], common))
        if difference and settings != settings_of(limited, common):
            name, was, now = ("the default" if value is None else value for value in difference)
            raise MoEJaxError(
                f"This job cannot resume {results.path}: for the row with id {id!r}, {name} was {was}, and is now "
                f"{now}. Change it back, remove line {line} to run that row again, or name a new file."
            )
        left.pop(id, None)
    if unchecked := sum(row.settings is None for row in results.finished):
        logger.warning("%d finished row(s) have no 'settings', so a change to them cannot be noticed.", unchecked)
    results.repair()
    return left


def as_json(output: RequestOutput) -> dict[str, Any]:
    """The first sample's fields, and every sample under `outputs`."""
    samples = [dataclasses.asdict(sample) for sample in output.outputs]
    for sample in samples:
        if (routes := sample.pop("routed_experts")) is not None:
            sample["routed_experts"] = routes.tolist()
    return {name: samples[0][name] for name in ("text", "token_ids", "finish_reason")} | {"outputs": samples}


def run_job(llm: LLM, rows: Mapping[Id, Prompt], results: Results, common: Mapping[str, Any]) -> int:
    """Returns how many rows failed. Only a few batches are queued at once, so memory does not grow with the job."""
    left = list(rows.items())[::-1]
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
            results.append([row | {"settings": settings_of(rows[row["id"]], common)} for row in finished])
            for row in finished:
                failed += "error" in row
                advance()
    return failed
