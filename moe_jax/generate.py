"""Generate text: `python -m moe_jax.generate --model ibm-granite/granite-3.1-1b-a400m-instruct --prompt "Hello"`."""

import argparse
import dataclasses
import json
import logging
import sys
import time
from pathlib import Path

from moe_jax import cli
from moe_jax.checkpoint.source import open_source
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.llm import LLM
from moe_jax.engine.outputs import RequestOutput
from moe_jax.engine.params import SamplingParams
from moe_jax.engine.prompts import Prompt, PromptReader
from moe_jax.errors import MoEJaxError
from moe_jax.files import decode_text, read_text
from moe_jax.models.config import check_layout
from moe_jax.sharding.layout import as_layout


def _parser() -> cli.Parser:
    parser = cli.Parser(prog="python -m moe_jax.generate", description="Generate text with a mixture-of-experts model.")
    prompts = parser.add_argument_group("prompts (with none of the first three, stdin is read as a prompt file)")
    one_of = prompts.add_mutually_exclusive_group()
    one_of.add_argument("--prompt", action="append", metavar="TEXT", help="may be repeated")
    one_of.add_argument("--prompt-file", metavar="FILE", help="one prompt on each line; - for stdin")
    one_of.add_argument(
        "--prompt-ids", action="append", metavar="IDS", help="token ids, such as 1,5,9; may be repeated"
    )
    prompts.add_argument("--raw", action="store_true", help="continue the text as it is, not as a chat turn")
    prompts.add_argument("--system", metavar="TEXT", help="a system message before each chat turn")
    prompts.add_argument("--json", action="store_true", help="print one line of JSON for each prompt")
    cli.add_engine_flags(parser, EngineConfig())
    sampling = parser.add_argument_group("sampling")
    sampling.add_argument("--max-tokens", type=int, default=128, metavar="N", help="(128)")
    sampling.add_argument("--temperature", type=float, metavar="T", help="0 takes the likeliest token (1)")
    sampling.add_argument("--top-k", type=int, metavar="K")
    sampling.add_argument("--top-p", type=float, metavar="P")
    sampling.add_argument("--seed", type=int)
    sampling.add_argument("-n", "--n", type=int, help="samples for each prompt (1)")
    sampling.add_argument("--stop", action="append", metavar="TEXT", help="may be repeated")
    sampling.add_argument("--ignore-eos", action="store_true")
    return parser


def _read_texts(args: argparse.Namespace) -> list[str]:
    if args.prompt is not None:
        return args.prompt
    if args.prompt_file is None and (sys.stdin is None or sys.stdin.isatty()):
        raise MoEJaxError("There is no prompt. Give --prompt TEXT or --prompt-file FILE, or pipe prompts in.")
    if args.prompt_file in (None, "-"):
        origin, text = "stdin", decode_text(sys.stdin.buffer.read(), "stdin")
    else:
        origin, text = args.prompt_file, read_text(Path(args.prompt_file))
    if not (lines := [line for line in text.split("\n") if line.strip()]):
        raise MoEJaxError(f"There is no prompt in {origin}. Put one on each line, or give --prompt TEXT.")
    return lines


def _parse_ids(text: str) -> list[int]:
    try:
        return [int(word) for word in text.strip("[] ").replace(",", " ").split()]
    except ValueError:
        raise MoEJaxError(f"--prompt-ids must be whole numbers such as 1,5,9, not {text!r}.") from None


def _encode(args: argparse.Namespace, reader: PromptReader, params: SamplingParams) -> list[Prompt]:
    if args.system is not None and (args.raw or args.prompt_ids):
        raise MoEJaxError("--system is part of a chat, so it cannot go with --raw or --prompt-ids.")
    if args.prompt_ids:
        return reader.completions([_parse_ids(text) for text in args.prompt_ids], params)
    texts = _read_texts(args)
    if args.raw:
        return reader.completions(texts, params)
    for index, text in enumerate(texts):
        if not text.strip():
            raise MoEJaxError(f"Prompt {index} is empty. Give it some text.")
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    chats = reader.chats([[*system, {"role": "user", "content": text}] for text in texts], params, None)
    return [chat._replace(text=text) for chat, text in zip(chats, texts, strict=True)]


def _cache_tokens(prompts: list[Prompt], engine: EngineConfig) -> int:
    """No more cache than the job can use. Powers of two let later runs reuse this one's compilations."""
    longest = engine.kv_cache.max_tokens
    each = (len(ids) + (params.max_tokens or longest) + engine.kv_cache.tokens_per_block for _, ids, params in prompts)
    needed = max(sum(each) * prompts[0].params.n, engine.max_seq_len or 0, 1024)
    return min(longest, 1 << (needed - 1).bit_length())


def _print(output: RequestOutput, args: argparse.Namespace, has_text: bool) -> None:
    if args.json:
        first = {"text": output.text, "token_ids": output.token_ids, "finish_reason": output.finish_reason}
        print(json.dumps(first | dataclasses.asdict(output), ensure_ascii=False))
        return
    print(f">>> {output.prompt or output.prompt_token_ids}")
    for sample in output.outputs:
        print(sample.text if has_text else " ".join(map(str, sample.token_ids)), end="\n\n")


def _generate(llm: LLM, prompts: list[Prompt], args: argparse.Namespace, has_text: bool) -> int:
    """Print the answers, a lone one as it arrives. Returns how many tokens they hold."""
    ids, params = [prompt.ids for prompt in prompts], prompts[0].params
    if len(prompts) == params.n == 1 and not args.json:
        count = 0
        for delta in llm.stream(ids, params):
            cli.logger.setLevel(logging.WARNING)  # A note on stderr would land in the middle of the text.
            print(delta.text if has_text else f"{' ' * bool(count)}{delta.token_id}", end="", flush=True)
            count += 1
        print(flush=True)
        cli.logger.setLevel(logging.INFO)
        return count
    outputs = llm.generate(ids, params)
    for prompt, output in zip(prompts, outputs, strict=True):
        _print(dataclasses.replace(output, prompt=prompt.text), args, has_text)
    sys.stdout.flush()
    return sum(len(sample.token_ids) for output in outputs for sample in output.outputs)


def main(argv: list[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    given = {name: value for name in SamplingParams.model_fields if (value := getattr(args, name, None)) is not None}
    params, options = SamplingParams(**given), cli.engine_options(args)
    engine = EngineConfig(**{name: options[name] for name in EngineConfig.model_fields if name in options})

    # Everything that the user typed is checked before any weights are read.
    source = open_source(args.model, options.get("num_layers"))
    options["layout"] = as_layout(options.get("layout"))
    check_layout(source.config, options["layout"])
    reader = PromptReader.open(source.folder, source.config, engine)
    prompts = _encode(args, reader, params)
    cli.provide_devices(options["layout"])
    if "max_tokens" not in engine.kv_cache.model_fields_set:
        options["kv_cache"] = engine.kv_cache.model_copy(update={"max_tokens": _cache_tokens(prompts, engine)})

    llm = LLM(args.model, **{"progress": True, **options})
    cli.logger.info(cli.describe_devices(options["layout"]))
    start = time.perf_counter()
    count = _generate(llm, prompts, args, reader.tokenizer.exists)
    seconds = time.perf_counter() - start - llm.compile_seconds
    cli.logger.info(
        "%d prompt tokens and %d new tokens in %.1f s: %.1f tokens/s (and %.1f s compiling)",
        *(sum(len(prompt.ids) for prompt in prompts), count, seconds, count / seconds, llm.compile_seconds),
    )


if __name__ == "__main__":
    cli.run(main)
