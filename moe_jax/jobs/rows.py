"""Reading a batch job's rows: in this package's own form, or in that of OpenAI's batch files."""

import difflib
import hashlib
import json
import re
from collections.abc import Set
from pathlib import Path
from typing import Any, NamedTuple

from moe_jax.engine.frontend.openai import ParsedRequest, sampling_fields, take, take_chat_fields
from moe_jax.engine.frontend.params import SamplingParams
from moe_jax.engine.frontend.prompts import Prompt, PromptReader, with_system
from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.text.schemas import member
from moe_jax.text.tool_choice import ToolUse

type Id = str | int

_KINDS = {"prompt": str, "messages": list, "token_ids": list, "prompt_token_ids": list}
_CHAT_FIELDS = ("chat_template_kwargs", *ToolUse._fields)
_FIELDS = (*_KINDS, *_CHAT_FIELDS, "system", "sampling_params", *SamplingParams.model_fields)
# Other engines' fields, that must not be taken for a user's own since they would change the answer.
_FOREIGN = (
    *("max_new_tokens", "max_completion_tokens", "do_sample", "num_beams", "best_of", "bad_words", "top_logprobs"),
    *("response_format", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("system_prompt", "system_message", "system_instruction", "chat_template", "reasoning_effort", "enable_thinking"),
    *("add_generation_prompt", "continue_final_message", "functions", "function_call", "multi_modal_data"),
    *("max_output_tokens", "max_length", "min_new_tokens", "stop_sequences", "stop_strings", "json_schema"),
    *("generation_config", "generation_kwargs", "generate_kwargs", "gen_kwargs", "sampling_kwargs", "extra_body"),
)
# A field of one of these names is the user's own, unless it holds sampling values.
_MAY_HOLD_OPTIONS = ("params", "parameters", "options", "sampling", "config", "kwargs", "body")
_RESULTS = ("text", "finish_reason", "outputs", "usage", "error", "settings", "reasoning", "content", "tool_calls")
_URLS = ("/v1/chat/completions", "/v1/completions")
_MISSPELT = 0.85  # The `difflib` similarity to a known field at which a name counts as a misspelling.
_MAX_FAULTS = 100


class JobRow(NamedTuple):
    """One checked row of a batch job's input.

    Attributes:
        own_fields: The user's extra fields, which are copied into the result.
        request: For a line of an OpenAI batch file: the request, and the model that it names.
        is_plain: The row has only text and sampling values, so stored settings of version 1 can be compared with
            its own.
        from_model: The sampling values that the row takes from the model's `generation_config.json`.
    """

    prompt: Prompt
    own_fields: dict[str, Any]
    request: tuple[ParsedRequest, str] | None
    is_plain: bool
    from_model: Set[str] = frozenset()


class RowReader(NamedTuple):
    """Reads an input's rows, with the job's options as their defaults."""

    prompts: PromptReader
    defaults: SamplingParams
    system: str | None
    raw: bool
    model_name: str = ""

    def read(self, lines: list[tuple[int, dict[str, Any]]], path: Path) -> dict[Id, JobRow]:
        """Check and return every row, by id. A row with no seed gets one from its id, so order does not matter."""
        rows: dict[Id, JobRow] = {}
        faults: dict[int, MoEJaxError] = {}
        for line, fields in lines:
            try:
                id = fields.get("custom_id") if fields.get("id") is None else fields["id"]
                if isinstance(id, bool) or not isinstance(id, str | int):
                    raise MoEJaxError("A row needs an 'id' or a 'custom_id' that is a string or a whole number.")
                if id in rows:
                    raise MoEJaxError(f"The id {id!r} is used twice.")
                seed = int.from_bytes(hashlib.sha256(json.dumps([self.defaults.seed, id]).encode()).digest()[:8])
                rows[id] = self._read_row({name: value for name, value in fields.items() if name != "id"}, seed)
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

    def _read_row(self, fields: dict[str, Any], seed: int) -> JobRow:
        ours = {name: value for name, value in fields.items() if name in _FIELDS and value is not None}
        own = {name: value for name, value in fields.items() if name not in _FIELDS}
        is_plain = _is_plain(ours)
        for name, value in take(ours, "sampling_params", dict, {}).items():
            check_choice("field of sampling_params", name, list(SamplingParams.model_fields))
            if ours.setdefault(name, value) != value:
                raise MoEJaxError(f"{name!r} has one value in the row, and another in its 'sampling_params'.")
        request = None
        if "body" in own and not ours.keys() & _KINDS.keys():
            request = self._read_request(own, ours, seed)
        for name, value in own.items():
            _check_own_field(name, value)
        if request:
            return JobRow(request[0].prompts[0], own, request, is_plain=False)
        from_model = self.prompts.model_defaults.model_fields_set - self.defaults.model_fields_set - ours.keys()
        return JobRow(self._read_prompt(ours, seed, self.raw), own, None, is_plain, from_model)

    def _read_request(self, own: dict[str, Any], ours: dict[str, Any], seed: int) -> tuple[ParsedRequest, str]:
        """Read a line of an OpenAI batch file, and remove its OpenAI fields from `own`."""
        if url := own.pop("url", None):
            check_choice("url", url, _URLS)
        own.pop("method", None)
        if "response" in own:
            raise MoEJaxError("The field 'response' cannot be passed on, since this row's result has one. Rename it.")
        body = {name: value for name, value in take(own, "body", dict).items() if value is not None}
        row = {name: body.pop(name) for name in ("prompt", "messages") if name in body}
        if isinstance(row.get("prompt"), list):
            row["token_ids"] = row.pop("prompt")
        shown = {"return_token_ids": take(body, "return_token_ids", bool, False)}
        if is_chat := "messages" in row:
            arguments, use = take_chat_fields(body)
            row |= {"chat_template_kwargs": arguments} | {k: v for k, v in use._asdict().items() if v is not None}
            shown |= {"include_reasoning": take(body, "include_reasoning", bool, True), "names_tool": use.names_one}
        elif take(body, "add_special_tokens", bool, True) is False and isinstance(row.get("prompt"), str):
            row["token_ids"] = self.prompts.tokenizer.encode(row.pop("prompt"), add_special_tokens=False)
        row = ours | row | sampling_fields(body, is_chat=is_chat)
        prompt = self._read_prompt(row, seed, raw=True)
        order = ParsedRequest([prompt], is_chat, wants_prompt_logprobs=prompt.params.prompt_logprobs is not None)
        return order._replace(**shown), str(body.get("model", self.model_name))

    def _read_prompt(self, row: dict[str, Any], seed: int, raw: bool) -> Prompt:
        if len(kinds := [kind for kind in _KINDS if kind in row]) != 1:
            raise MoEJaxError("A row needs exactly one of 'prompt', 'messages' and 'token_ids'.")
        if not isinstance(value := row.pop(kind := kinds[0]), _KINDS[kind]):
            raise MoEJaxError(f"{kind!r} must be a {'string' if kind == 'prompt' else 'list'}, not {value!r}.")
        tools = ToolUse(**{name: row.pop(name) for name in ToolUse._fields if name in row})
        for_chat, system = (row.pop("chat_template_kwargs", None), tools), take(row, "system", str, None)
        params = self.defaults.model_copy(update=row | ({"seed": seed} if row.get("seed") in (None, -1) else {}))
        if kind == "messages":
            own = [{"role": "system", "content": system}] if system else []
            return self.prompts.chats([with_system(own + value, self.system)], params, *for_chat)[0]
        if kind == "prompt" and not raw:
            return self.prompts.turns([value], params, system or self.system, *for_chat)[0]
        if for_chat[0] or tools.tools or tools.tool_choice or system:
            raise MoEJaxError("'system', 'tools' and 'chat_template_kwargs' are for chats, and this row is not one.")
        return self.prompts.completions([value], params)[0]


def _is_plain(row: dict[str, Any]) -> bool:
    """Compute `JobRow.is_plain`. A chat is plain if user and assistant alternate, after any system message.

    Its messages have only a role and a content, and no `</think>`.
    """
    roles = [
        member(one, "role", str) if len(one) == 2 and "</think>" not in str(one.get("content")) else ""
        for one in member(row, "messages", list)
        if isinstance(one, dict)
    ]
    takes_turns = re.fullmatch("(system )?(user assistant )*(user )?", "".join(f"{role} " for role in roles))
    has_grammar = member(row, "structured_outputs", dict).get("grammar")
    return bool(takes_turns) and not has_grammar and row.keys().isdisjoint((*_CHAT_FIELDS, "system", "sampling_params"))


def _check_own_field(name: str, value: Any) -> None:
    if name in _RESULTS:
        raise MoEJaxError(f"The field {name!r} cannot be passed on, since each result has one. Rename it.")
    if name in _MAY_HOLD_OPTIONS and isinstance(value, dict) and not value.keys().isdisjoint((*_FIELDS, *_FOREIGN)):
        raise MoEJaxError(
            f"The values in {name!r} would not reach the model. Put them in 'sampling_params', or rename it."
        )
    if name in _FOREIGN or difflib.get_close_matches(name[:100].lower(), _FIELDS, cutoff=_MISSPELT):
        check_choice("field", name, _FIELDS)
