"""Generate text: `moe-jax generate --model ibm-granite/granite-3.1-1b-a400m-instruct --prompt "Hello"`."""

import argparse
import contextlib
import json
import logging
import os
import re
import sys

import jax

from moe_jax.balance.files import check_no_statistics
from moe_jax.commands.common import cli, config_file, flags
from moe_jax.engine.frontend.client import require_same_prompts
from moe_jax.engine.frontend.llm import LLM
from moe_jax.engine.frontend.params import SamplingParams
from moe_jax.engine.frontend.prompts import Prompt, PromptReader
from moe_jax.engine.setup import prepare
from moe_jax.errors import MoEJaxError
from moe_jax.files import as_path, read_lines
from moe_jax.jobs.job import BatchJob, as_json
from moe_jax.jobs.rows import RowReader
from moe_jax.sharding import hosts

_SHOWN = ("prompt", "prompt_token_ids", "num_cached_tokens")


def _parser() -> cli.Parser:
    parser = cli.Parser(prog="moe-jax generate", description="Generate text with a mixture-of-experts model.")
    prompts = parser.add_argument_group("prompts (with none of the first four, stdin is read as a prompt file)")
    one_of = prompts.add_mutually_exclusive_group()
    one_of.add_argument("--prompt", action="append", metavar="TEXT", help="may be repeated")
    one_of.add_argument("--prompt-file", metavar="FILE", help="one prompt on each line; - for stdin")
    one_of.add_argument("--prompt-ids", action="append", metavar="IDS", help="token ids, as in 1,5,9; may be repeated")
    one_of.add_argument("--input", type=as_path, metavar="JSONL", help="a batch job: rows with an id and a prompt")
    prompts.add_argument("--output", type=as_path, metavar="JSONL", help="where a batch job appends its results")
    prompts.add_argument("--resume", action="store_true", help="skip the ids that --output already has")
    prompts.add_argument("--raw", action="store_true", help="continue the text as it is, not as a chat turn")
    prompts.add_argument("--system", metavar="TEXT", help="a system message for each chat that has none")
    prompts.add_argument("--json", action="store_true", help="print one line of JSON for each prompt")
    flags.add_chat_flags(parser)
    config_file.add_engine_flags(parser)
    config_file.add_print_flag(parser)
    parser.add_argument("--record-statistics", type=as_path, metavar="FOLDER", help="for the experts' token counts")
    parser.add_argument("--record-steps", type=_parse_steps, default=range(1000), metavar="A-B", help="(0-1000)")
    flags.add_profile_flag(parser)
    flags.add_host_flags(parser)
    flags.add_sampling_flags(parser)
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
        return reader.completions([flags.parse_ids(text, "--prompt-ids") for text in args.prompt_ids], params)
    texts = _read_texts(args)
    if args.raw:
        return reader.completions(texts, params)
    return reader.turns(texts, params, args.system)


def _generate(llm: LLM, prompts: list[Prompt], args: argparse.Namespace, has_text: bool) -> None:
    """Print the answers. A single answer is streamed."""
    if len(prompts) == prompts[0].params.n == 1 and not args.json:
        for count, delta in enumerate(llm.stream(prompts)):
            cli.logger.setLevel(logging.WARNING)  # A note on stderr would land in the middle of the text.
            separator = " " if count else ""
            print(delta.text if has_text else f"{separator}{delta.token_id}", end="", flush=True)
        print(flush=True)
        cli.logger.setLevel(logging.INFO)
        return
    for output in llm.generate(prompts):
        if args.json:
            print(json.dumps(as_json(output) | {name: getattr(output, name) for name in _SHOWN}, ensure_ascii=False))
            continue
        print(f">>> {output.prompt or output.prompt_token_ids}")
        for sample in output.outputs:
            print(sample.text if has_text else " ".join(map(str, sample.token_ids)), end="\n\n")
    sys.stdout.flush()


def _check_flags(args: argparse.Namespace) -> None:
    if (args.input is None) != (args.output is None) or (args.resume and args.input is None):
        raise MoEJaxError("A batch job needs both --input and --output, and only a batch job can --resume.")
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


def _parse_steps(text: str) -> range:
    match = re.fullmatch(r"(\d{1,18})-(\d{1,18})", text)
    if not match or not (steps := range(int(match[1]), int(match[2]))):
        raise argparse.ArgumentTypeError(f"write START-STOP, such as 100-200, not {text!r}")
    return steps


def _report(llm: LLM) -> None:
    stats = llm.stats()
    if llm.config.disaggregation:
        cli.logger.info("%d prompt(s) came from prefill instances.", stats.handoffs)
    if llm.config.speculative:
        cli.logger.info("%d of %d drafts were right.", stats.accepted_tokens, stats.draft_tokens)
    if llm.config.expert_cache.is_on:
        rate, read = stats.expert_cache_hit_rate, stats.expert_bytes_read
        cli.logger.info("The expert cache had %.0f%% of the experts needed, and read %.1f GB.", 100 * rate, read / 1e9)
    cli.logger.info(
        "%d prompt tokens and %d new tokens in %.1f s: %.1f tokens/s (and %.1f s compiling)",
        *(stats.prompt_tokens, stats.generated_tokens, stats.seconds, stats.tokens_per_second, llm.compile_seconds),
    )


def main(argv: list[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    params, options = flags.sampling_params(args), config_file.engine_options(args)

    # Everything that the user typed is checked before any weights are read.
    _check_flags(args)
    setup = prepare(args.model, options)
    if args.print_config:
        config_file.print_config(setup.with_gpu_sizes(), args)
        return
    flags.provide_devices(setup.num_devices, args)
    # Only the first host writes these, but the others take part.
    outputs = {"having --output": bool(args.output), "having --record-statistics": bool(args.record_statistics)}
    hosts.require_same(outputs)
    records = args.record_statistics and hosts.on_first(lambda: _may_record(args))
    setup = setup.with_gpu_sizes()
    with hosts.refusing_together():
        reader = setup.reader(flags.template_kwargs(args))
        prompts = [] if args.input else _encode(args, reader, params)
    require_same_prompts(prompts)

    with contextlib.ExitStack() as stack:
        if jax.process_index():  # Only the first host prints.
            stack.enter_context(contextlib.redirect_stdout(stack.enter_context(open(os.devnull, "w"))))
        if args.input:
            rows = RowReader(reader, params, args.system, args.raw, args.model)
            job = BatchJob(setup, rows, args.input, args.output, stack, resume=args.resume)
            if not job.left:
                return
            llm = job.start_engine()
        else:
            llm = LLM.from_setup(setup.for_prompts(prompts), reader, prompts)
        cli.logger.info(flags.describe_devices(setup.runtime))
        stack.enter_context(flags.profiled(args.profile))
        if records:
            stack.enter_context(llm.record_statistics(args.record_statistics, args.record_steps))
        if not args.input:
            _generate(llm, prompts, args, reader.tokenizer.exists)
        elif failed := job.run(llm):
            cli.logger.warning("%d row(s) failed. Each has an 'error' in %s.", failed, args.output)
    _report(llm)
