"""Generate text: `python -m moe_jax.generate --model ibm-granite/granite-3.1-1b-a400m-instruct --prompt "Hello"`."""

import argparse
import contextlib
import dataclasses
import datetime
import json
import logging
import os
import re
import sys
from typing import Any

import jax

from moe_jax.balance.files import check_no_statistics
from moe_jax.commands import cli
from moe_jax.commands.config_file import config_options, print_config, with_flags
from moe_jax.commands.flags import (
    add_chat_flags,
    add_host_flags,
    add_profile_flag,
    add_sampling_flags,
    chat_reader,
    describe_devices,
    parse_ids,
    profiled,
    provide_devices,
    sampling_params,
)
from moe_jax.commands.gpu_sizes import with_gpu_sizes
from moe_jax.engine.cache.plan import plan_cache
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.disaggregation.instances import devices_needed
from moe_jax.engine.frontend.client import require_same_prompts
from moe_jax.engine.frontend.llm import LLM
from moe_jax.engine.frontend.outputs import RequestOutput
from moe_jax.engine.frontend.params import SamplingParams
from moe_jax.engine.frontend.prompts import Prompt, PromptReader
from moe_jax.engine.setup import Job, Setup, prepare
from moe_jax.errors import MoEJaxError, printable
from moe_jax.files import as_path, read_lines
from moe_jax.files.datasets import read_json_rows
from moe_jax.jobs.job import as_json, first_defaults, rows_left, run_job
from moe_jax.jobs.results import Id, Results
from moe_jax.jobs.rows import Row, RowReader
from moe_jax.sharding import hosts

_SHOWN = ("prompt", "prompt_token_ids", "num_cached_tokens")


def _parser() -> cli.Parser:
    parser = cli.Parser(prog="python -m moe_jax.generate", description="Generate text with a mixture-of-experts model.")
    prompts = parser.add_argument_group("prompts (with none of the first four, stdin is read as a prompt file)")
    one_of = prompts.add_mutually_exclusive_group()
    one_of.add_argument("--prompt", action="append", metavar="TEXT", help="may be repeated")
    one_of.add_argument("--prompt-file", metavar="FILE", help="one prompt on each line; - for stdin")
    one_of.add_argument(
        "--prompt-ids", action="append", metavar="IDS", help="token ids, such as 1,5,9; may be repeated"
    )
    one_of.add_argument("--input", type=as_path, metavar="JSONL", help="a batch job: rows with an id and a prompt")
    prompts.add_argument("--output", type=as_path, metavar="JSONL", help="where a batch job appends its results")
    prompts.add_argument("--resume", action="store_true", help="skip the ids that --output already has")
    prompts.add_argument("--raw", action="store_true", help="continue the text as it is, not as a chat turn")
    prompts.add_argument("--system", metavar="TEXT", help="a system message for each chat that has none")
    prompts.add_argument("--json", action="store_true", help="print one line of JSON for each prompt")
    add_chat_flags(parser)
    cli.add_engine_flags(parser, EngineConfig(), grows_on_gpu=True)
    cli.add_decode_flags(parser)
    parser.add_argument(
        "--record-statistics", type=as_path, metavar="FOLDER", help="write the experts' token counts here"
    )
    parser.add_argument("--record-steps", type=_parse_steps, default=range(1000), metavar="A-B", help="(0-1000)")
    add_profile_flag(parser)
    add_host_flags(parser)
    add_sampling_flags(parser)
    return parser


def _read_texts(args: argparse.Namespace) -> list[str]:
    if args.prompt is not None:
        return args.prompt
    if args.prompt_file is None and (sys.stdin is None or sys.stdin.isatty()):
        raise MoEJaxError("There is no prompt. Give --prompt TEXT or --prompt-file FILE, or pipe prompts in.")
    path = None if args.prompt_file in (None, "-") else as_path(args.prompt_file)
    if not (lines := [line for _, line in read_lines(path)]):
        raise MoEJaxError(f"There is no prompt in {path or 'stdin'}. Put one on each line, or give --prompt TEXT.")
    return lines


def _encode(args: argparse.Namespace, reader: PromptReader, params: SamplingParams) -> list[Prompt]:
    if args.prompt_ids:
        return reader.completions([parse_ids(text, "--prompt-ids") for text in args.prompt_ids], params)
    texts = _read_texts(args)
    if args.raw:
        return reader.completions(texts, params)
    return reader.turns(texts, params, args.system)


def _fit_to_job(options: dict[str, Any], prompts: list[Prompt], engine: EngineConfig, limit: int) -> dict[str, Any]:
    """Shrink the KV cache to what the job can use, in powers of two so that later runs reuse the compilations."""
    is_limited = engine.kv_cache.has_size or engine.max_seq_len
    if not is_limited and max(prompt.max_length for prompt in prompts) > engine.kv_cache.max_tokens:
        return options  # The engine's pool grows if the replies turn out that long.
    each = ((prompt.max_length + engine.kv_cache.tokens_per_block) * prompt.params.n for prompt in prompts)
    tokens = min(
        max(engine.kv_cache.max_tokens, engine.max_seq_len or 0),
        _power_of_two(max(sum(each), engine.max_seq_len or 0, 1024)),
    )
    options = options | {"kv_cache": options.get("kv_cache", {}) | {"max_tokens": tokens}}
    # Page tables are as wide as the longest allowed sequence, which with a GPU's large cache is very long.
    longest = _power_of_two(max(8192, *(prompt.max_length for prompt in prompts)))
    if longest < min(tokens, limit) and not (engine.max_seq_len or engine.disaggregation):
        options["max_seq_len"] = longest
    return options


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _print(output: RequestOutput, args: argparse.Namespace, has_text: bool) -> None:
    if args.json:
        print(json.dumps(as_json(output) | {name: getattr(output, name) for name in _SHOWN}, ensure_ascii=False))
        return
    print(f">>> {output.prompt or output.prompt_token_ids}")
    for sample in output.outputs:
        print(sample.text if has_text else " ".join(map(str, sample.token_ids)), end="\n\n")


def _generate(llm: LLM, prompts: list[Prompt], args: argparse.Namespace, has_text: bool) -> None:
    """Print the answers. A single answer is streamed."""
    checked: Any = prompts
    if len(prompts) == prompts[0].params.n == 1 and not args.json:
        for count, delta in enumerate(llm.stream(checked)):
            cli.logger.setLevel(logging.WARNING)  # A note on stderr would land in the middle of the text.
            separator = " " if count else ""
            print(delta.text if has_text else f"{separator}{delta.token_id}", end="", flush=True)
        print(flush=True)
        cli.logger.setLevel(logging.INFO)
        return
    for output in llm.generate(checked):
        _print(output, args, has_text)
    sys.stdout.flush()


def _check_flags(args: argparse.Namespace) -> None:
    if (args.input is None) != (args.output is None) or (args.resume and args.input is None):
        raise MoEJaxError("A batch job needs both --input and --output, and only a batch job can --resume.")
    if args.input and os.path.realpath(args.input) == os.path.realpath(args.output):
        raise MoEJaxError(f"--output must not be the input file, {args.input}.")
    if args.system is not None and (args.raw or args.prompt_ids):
        raise MoEJaxError("--system is part of a chat, so it cannot go with --raw or --prompt-ids.")
    if (args.chat_template or args.chat_template_kwargs) and (args.prompt_ids or (args.raw and not args.input)):
        raise MoEJaxError("The chat template's flags cannot go with --raw or --prompt-ids.")


def _may_record(args: argparse.Namespace) -> bool:
    """Whether to record statistics. A resumed job that already has some keeps them, and records no more."""
    try:
        check_no_statistics(args.record_statistics)
    except MoEJaxError:
        if not args.resume:
            raise
        cli.logger.warning("%s has statistics already, so no more are recorded.", args.record_statistics)
        return False
    return True


def _shared_settings(setup: Setup, reader: PromptReader) -> dict[str, Any]:
    date = {"date": str(reader.chat.date)} if reader.chat.used_date else {}
    return setup.identity() | {"end tokens": sorted(reader.tokenizer.eos_ids)} | date


def _parse_steps(text: str) -> range:
    if not (match := re.fullmatch(r"(\d{1,18})-(\d{1,18})", text)) or not (
        steps := range(int(match[1]), int(match[2]))
    ):
        raise argparse.ArgumentTypeError(f"write START-STOP, such as 100-200, not {text!r}")
    return steps


def main(argv: list[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    params, options = sampling_params(args), with_flags(config_options(args), args)

    # Everything that the user typed is checked before any weights are read.
    _check_flags(args)
    given = prepare(args.model, options)
    if args.print_config:
        print_config(with_gpu_sizes(given, options)[0], args)
        return
    provide_devices(devices_needed(given, options), args)
    # Only the first host writes these, but the others take part.
    hosts.require_same(
        {"having --output": bool(args.output), "having --record-statistics": bool(args.record_statistics)}
    )
    records = args.record_statistics and hosts.on_first(lambda: _may_record(args))
    setup, options = with_gpu_sizes(given, options)
    with hosts.refusing_together():
        reader = setup.reader()
        today = datetime.date.today() if args.input else None
        reader = dataclasses.replace(reader, chat=chat_reader(reader.tokenizer, args, today))
        lines = list(read_json_rows(args.input)) if args.input else []

        def read_rows(reader: PromptReader, params: SamplingParams) -> dict[Id, Row]:
            return RowReader(reader, params, args.system, args.raw, args.model).read(lines, args.input)

        rows = read_rows(reader, params)
        prompts = [row.prompt for row in rows.values()] or _encode(args, reader, params)
    require_same_prompts(prompts)

    with contextlib.ExitStack() as stack:
        if jax.process_index():  # Only the first host prints.
            stack.enter_context(contextlib.redirect_stdout(stack.enter_context(open(os.devnull, "w"))))
        if rows:
            results = Results(args.output, stack, resume=args.resume)
            date, defaults = results.date or today, first_defaults(params, results)
            if (date, defaults) != (today, params):
                reader = dataclasses.replace(reader, chat=chat_reader(reader.tokenizer, args, date))
                rows = read_rows(reader, defaults)
            default_limit = plan_cache(given.source.config, given.config).longest_sequence()
            setup.renew_digests([row.settings for row in results.finished if row.settings])
            left = rows_left(rows, results, settings := _shared_settings(setup, reader), default_limit)
            cli.logger.info("%d of %d rows are left to do.", len(left), len(rows))
            if own_fields := sorted({name for row in left.values() for name in row.own_fields} - {"custom_id"}):
                cli.logger.info("These fields are only copied into the results: %s", printable(own_fields[:20]))
            if not (prompts := [row.prompt for row in left.values()]):
                return
        if not given.config.kv_cache.has_size:
            options = _fit_to_job(
                options, [row.prompt for row in rows.values()] or prompts, setup.config, reader.max_seq_len
            )
        llm = LLM(Job(args.model, reader, prompts), **{"progress": True, **options})
        cli.logger.info(describe_devices(setup.runtime))
        stack.enter_context(profiled(args.profile))
        if records:
            stack.enter_context(llm.record_statistics(args.record_statistics, args.record_steps))
        if not rows:
            _generate(llm, prompts, args, reader.tokenizer.exists)
        elif failed := run_job(llm, left, results, settings):
            cli.logger.warning("%d row(s) failed. Each has an 'error' in %s.", failed, args.output)
    stats = llm.stats()
    if setup.config.disaggregation:
        cli.logger.info("%d prompt(s) came from prefill instances.", stats.handoffs)
    if setup.config.speculative:
        cli.logger.info("%d of %d drafts were right.", stats.accepted_tokens, stats.draft_tokens)
    cli.logger.info(
        "%d prompt tokens and %d new tokens in %.1f s: %.1f tokens/s (and %.1f s compiling)",
        *(stats.prompt_tokens, stats.generated_tokens, stats.seconds, stats.tokens_per_second, llm.compile_seconds),
    )
