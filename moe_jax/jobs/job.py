"""Batch jobs: JSON Lines in, JSON Lines out, and resuming after a kill at any point."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Mapping
from typing import Any, cast

import jax

from moe_jax.engine.frontend.llm import LLM
from moe_jax.engine.frontend.outputs import RequestOutput
from moe_jax.engine.frontend.params import SamplingParams
from moe_jax.engine.frontend.prompts import Prompt
from moe_jax.errors import MoEJaxError
from moe_jax.jobs.results import Id, Results
from moe_jax.jobs.rows import Row
from moe_jax.progress import progress_bar
from moe_jax.sharding import hosts
from moe_jax.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


_OF_THE_FIRST = ("text", "token_ids", "finish_reason", "reasoning", "content", "tool_calls")
_READING = "reading"  # The key, in a result's settings, of their format's version. Results stored by 0.2.0 lack it.


def settings_of(prompt: Prompt, common: Mapping[str, Any]) -> dict[str, Any]:
    """Return every setting that decides a row's result, rounding apart. `common` holds those that all rows share."""
    unused = {"cache_salt", "max_tokens"} | (
        {"seed", "top_k", "top_p", "min_p"} if prompt.params.temperature == 0 else set()
    )
    sampling = prompt.params.model_dump(mode="json", exclude=unused, exclude_defaults=True)
    digest = hashlib.sha256(json.dumps(prompt.ids).encode()).hexdigest()[:12]
    return {**common, "prompt's digest": digest, "max_tokens": prompt.max_length - len(prompt.ids), **sampling}


def _as_first_read(now: dict[str, Any], stored: dict[str, Any], row: Row, common: Mapping[str, Any]) -> dict[str, Any]:
    """Adapt `now` for comparison with settings stored by 0.2.0, taking `stored` values where the formats differ."""
    if not row.is_plain:
        return {name: value for name, value in stored.items() if name not in common} | dict(common)
    unstored = {name for name in row.from_model if name not in stored}
    grammar = {"structured_outputs": stored.get("structured_outputs")} if row.prompt.reply else {}
    now = {name: value for name, value in now.items() if name not in unstored}
    return now | (grammar if "structured_outputs" in now else {})


def first_defaults(params: SamplingParams, results: Results) -> SamplingParams:
    """Return the job's default sampling values. In results stored by 0.1.0 or 0.2.0, no `max_tokens` meant 128."""
    if params.max_tokens or all(_READING in (row.settings or {}) for row in results.finished):
        return params
    logger.info("An earlier release began this job, so a row with no max_tokens keeps that release's 128.")
    return params.model_copy(update={"max_tokens": 128})


def rows_left(
    rows: Mapping[Id, Row], results: Results, common: Mapping[str, Any], default_limit: float
) -> dict[Id, Row]:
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
        accepted = [settings_of(prompt, common), settings_of(limited, common)]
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
            "%d finished row(s) are kept as release 0.2.0 made them. Today they are read differently.", reread
        )
    results.repair()
    return left


def as_json(output: RequestOutput) -> dict[str, Any]:
    """Return an output as JSON: the first sample's fields at the top level, and every sample under `outputs`."""
    samples = [dataclasses.asdict(sample) for sample in output.outputs]
    for sample in samples:
        del sample["weight_versions"]  # A command's weights do not change.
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


def _result(id: Id, row: Row, outcome: RequestOutput | str, tokenizer: Tokenizer) -> dict[str, Any]:
    """`outcome` is an output or an error. A line of an OpenAI batch file also gets the fields of OpenAI's results."""
    if row.request is None:
        return {"id": id} | ({"error": outcome} if isinstance(outcome, str) else as_json(outcome))
    if isinstance(outcome, str):
        return {"id": id, "response": None, "error": {"code": "request_failed", "message": outcome}}
    order, model_name = row.request
    body = order.writer(tokenizer, model_name).whole([outcome])
    response = {"status_code": 200, "request_id": body["id"], "body": body}
    return {"id": id} | as_json(outcome) | {"response": response, "error": None}


def run_job(llm: LLM, rows: Mapping[Id, Row], results: Results, common: Mapping[str, Any]) -> int:
    """Run the rows and write their results. Returns how many failed. Only a few batches are queued at once."""
    left = list(rows.items())[::-1]
    room, failed = 4 * llm.config.max_batch_size * llm.model.layout.num_devices, 0
    with progress_bar("Generating", len(left), jax.process_index() == 0) as advance:
        while left or llm.has_unfinished_requests():
            outcomes: dict[Any, RequestOutput | str] = {}
            while left and room:
                id, row = left.pop()
                try:
                    llm.add_request(cast(Any, row.prompt), request_id=id)
                    room -= 1
                except MoEJaxError as error:  # A pool sized from free memory can turn out too small for it.
                    outcomes[id] = str(error)
            for output in llm.step():
                outcomes[output.request_id] = output.error or output
                room += 1
            finished = []
            for id, outcome in outcomes.items():
                settings = settings_of((row := rows[id]).prompt, common) | {_READING: 2}
                finished.append(_result(id, row, outcome, llm.tokenizer) | row.own_fields | {"settings": settings})
                failed += isinstance(outcome, str)
                advance()
            results.append(finished)
    return failed
