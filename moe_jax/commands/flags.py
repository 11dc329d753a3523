"""`SamplingParams` from flags."""

import argparse
import contextlib
import datetime
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from moe_jax.engine.frontend.params import SamplingParams
from moe_jax.errors import MoEJaxError
from moe_jax.files import as_path, make_folder, read_text
from moe_jax.files.reading import json_object
from moe_jax.moe.runtime import Runtime
from moe_jax.sharding.hosts import compile_alike
from moe_jax.sharding.joining import join
from moe_jax.sharding.layout import MAX_SIMULATED_DEVICES, reserve_cpu_devices
from moe_jax.text.chat import ChatReader
from moe_jax.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def add_chat_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("chat")
    group.add_argument(
        "--chat-template", type=as_path, metavar="FILE", help="a Jinja template, in place of the model's"
    )
    group.add_argument(
        "--chat-template-kwargs", metavar="JSON", help="""its arguments, such as '{"enable_thinking": false}'"""
    )


def chat_reader(tokenizer: Tokenizer, args: argparse.Namespace, date: datetime.date | None) -> ChatReader:
    arguments = json_object(args.chat_template_kwargs or "{}", "--chat-template-kwargs")
    if args.chat_template:
        arguments["chat_template"] = read_text(args.chat_template)
    return ChatReader(tokenizer, arguments, date)


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    sampling = parser.add_argument_group("sampling")
    sampling.add_argument("--max-tokens", type=int, metavar="N", help="(until the reply stops or fills the context)")
    sampling.add_argument(
        "--temperature", type=float, metavar="T", help="0 takes the likeliest token (the model's, or 1)"
    )
    sampling.add_argument("--top-k", type=int, metavar="K")
    sampling.add_argument("--top-p", type=float, metavar="P")
    sampling.add_argument("--seed", type=int)
    sampling.add_argument("-n", "--n", type=int, help="samples for each prompt (1)")
    sampling.add_argument("--stop", action="append", metavar="TEXT", help="may be repeated")
    sampling.add_argument(
        "--logprobs", type=int, metavar="N", help="with --json or --output: report the N likeliest too"
    )
    sampling.add_argument("--ignore-eos", action="store_true")
    sampling.add_argument(
        "--keep-special-tokens", dest="skip_special_tokens", action="store_false", help="leave them in the text"
    )
    sampling.add_argument("--min-p", type=float, metavar="P")
    sampling.add_argument("--min-tokens", type=int, metavar="N")
    sampling.add_argument("--repetition-penalty", type=float, metavar="X", help="(1)")
    sampling.add_argument("--presence-penalty", type=float, metavar="X", help="(0)")
    sampling.add_argument("--frequency-penalty", type=float, metavar="X", help="(0)")
    sampling.add_argument("--logit-bias", metavar="JSON", help="""such as '{"5": -100}'""")
    sampling.add_argument("--allowed-token-ids", metavar="IDS", help="such as 1,5,9")
    sampling.add_argument("--prompt-logprobs", type=int, metavar="N", help="as --logprobs, for the prompt's tokens")

    structure = parser.add_argument_group("structured output").add_mutually_exclusive_group()
    structure.add_argument("--json-schema", type=as_path, metavar="FILE")
    structure.add_argument("--regex", metavar="PATTERN")
    structure.add_argument("--choice", action="append", metavar="TEXT", help="may be repeated")
    structure.add_argument("--grammar", type=as_path, metavar="FILE", help="in Lark's syntax or GBNF")
    structure.add_argument("--structured-outputs", metavar="JSON", help="""such as '{"json_object": true}'""")


def sampling_params(args: argparse.Namespace) -> SamplingParams:
    given = {name: value for name in SamplingParams.model_fields if (value := getattr(args, name, None)) is not None}
    if args.logit_bias is not None:
        given["logit_bias"] = json_object(args.logit_bias, "--logit-bias")
    if args.allowed_token_ids is not None:
        given["allowed_token_ids"] = parse_ids(args.allowed_token_ids, "--allowed-token-ids")
    given["structured_outputs"] = _structure(args)
    return SamplingParams(**given)


def parse_ids(text: str, flag: str) -> list[int]:
    try:
        return [int(word) for word in text.strip("[] ").replace(",", " ").split()]
    except ValueError:
        raise MoEJaxError(f"{flag} must be whole numbers such as 1,5,9, not {text!r}.") from None


def _structure(args: argparse.Namespace) -> dict[str, Any] | None:
    if args.json_schema is not None:
        return {"json": json_object(read_text(args.json_schema), str(args.json_schema))}
    if args.grammar is not None:
        return {"grammar": read_text(args.grammar)}
    if args.structured_outputs is not None:
        return json_object(args.structured_outputs, "--structured-outputs")
    return None if args.regex is None and args.choice is None else {"regex": args.regex, "choice": args.choice}


def add_host_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts (run the same command on each)")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    group.add_argument("--num-processes", type=int, metavar="N")
    group.add_argument("--process-id", type=int, metavar="I")
    group.add_argument("--slurm", action="store_true", help="take those three from Slurm's srun")
    group.add_argument(
        "--bind", default="127.0.0.1", metavar="HOST", help="listen here; nothing is authenticated (127.0.0.1)"
    )


def provide_devices(count: int, args: argparse.Namespace | None = None) -> None:
    """Join the other hosts, if the flags name any. With no GPU, simulate this host's share of `count` devices."""
    processes = 1
    if args and (args.slurm or (args.coordinator, args.num_processes, args.process_id) != (None, None, None)):
        processes = join(args.coordinator, args.num_processes, args.process_id, args.bind, slurm=args.slurm)
    if 1 < (own := -(-count // processes)) <= MAX_SIMULATED_DEVICES:
        reserve_cpu_devices(own)
    compile_alike()
    if jax.default_backend() == "cpu" and own > MAX_SIMULATED_DEVICES:
        raise MoEJaxError(
            f"This needs {count} devices. There is no GPU, and at most {MAX_SIMULATED_DEVICES} can be simulated."
        )


def describe_devices(runtime: Runtime) -> str:
    layout, kernels = runtime.layout, f"Kernels: {runtime.kernels}."
    count, hosts = layout.num_devices, f" in {jax.process_count()} processes" * (jax.process_count() > 1)
    if jax.default_backend() != "cpu":
        return f"Running layout {layout} on {count} x {jax.devices()[0].device_kind}{hosts}. {kernels}"
    using = f"simulating {count} CPU devices{hosts} for layout {layout}" if count > 1 else "using the CPU"
    return f"No GPU found: {using}. {kernels}"


def add_profile_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--profile", type=_folder, metavar="FOLDER", help="write a trace here, for XProf or Perfetto")


def _folder(name: str) -> Path:
    """Make the folder at once, so that a bad name is reported before the work is done."""
    make_folder(folder := as_path(name))
    return folder


@contextlib.contextmanager
def profiled(folder: Path | None) -> Iterator[None]:
    """Trace the block, if there is a folder. This starts JAX's backend, so the devices must be provided first."""
    if folder is None:
        yield
        return
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Python's calls would bury the rest, and slow the host's side of a step.
    own = folder / f"process-{jax.process_index()}" if jax.process_count() > 1 else folder
    jax.profiler.start_trace(own, profiler_options=options)
    try:
        yield
    finally:
        try:
            jax.profiler.stop_trace()
        except jax.errors.JaxRuntimeError as error:
            raise MoEJaxError(f"Cannot write the profile: {error}.") from None
    logger.info("The profile is in %s.", own)
