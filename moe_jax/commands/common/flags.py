"""The flags that several commands share. Most are made from the fields and the docstring of an `Options` class."""

import argparse
import contextlib
import functools
import logging
import os
import typing
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import jax

from moe_jax.catalog import presets
from moe_jax.checkpoint.load import LoadOptions
from moe_jax.engine.frontend.params import SamplingParams
from moe_jax.errors import MoEJaxError
from moe_jax.files import as_path, json_object, make_folder, read_text
from moe_jax.moe.runtime import Runtime
from moe_jax.options import Options
from moe_jax.sharding.hosts import compile_alike, join
from moe_jax.sharding.layout import MAX_SIMULATED_DEVICES, reserve_cpu_devices

logger = logging.getLogger(__name__)

# The flags that are not simply their option's dotted name, with dashes.
_FLAG_NAMES = {
    "n": ["-n", "--n"],
    "skip_special_tokens": ["--keep-special-tokens"],
    "kv_cache.max_tokens": ["--kv-cache-tokens"],
    "kv_cache.host_cache_size": ["--host-cache-size"],
    "kv_cache.disk_cache_size": ["--disk-cache-size"],
    "kv_cache.disk_cache_path": ["--disk-cache-path"],
    "expert_cache.enabled": ["--expert-cache"],
    "load_balancer.layer_updates_per_iter": ["--layer-updates-per-iter"],
    "speculative.num_speculative_tokens": ["--num-speculative-tokens"],
    "disaggregation.addresses": ["--prefill-address"],
}


def add_options(
    parser: argparse.ArgumentParser, title: str, options: type[Options], without: Collection[str] = (), prefix: str = ""
) -> None:
    """Add a flag for each option. Its value is stored under the option's dotted name, and is None unless given."""
    group, meanings = parser.add_argument_group(title), options.meanings()
    for name, field in options.model_fields.items():
        if name in without:
            continue
        dotted = prefix + name
        flags = _FLAG_NAMES.get(dotted, ["--" + dotted.replace("_", "-").replace(".", "-")])
        text = meanings[name].replace("`", "").replace("%", "%%")
        if field.default is True:
            flags = _FLAG_NAMES.get(dotted, [flags[0].replace("--", "--no-", 1)])
            group.add_argument(*flags, dest=dotted, action="store_false", default=None, help=f"Turns this off: {text}")
        elif field.default is False:
            group.add_argument(*flags, dest=dotted, action="store_true", default=None, help=text)
        elif field.annotation == bool | None:
            group.add_argument(*flags, dest=dotted, action=argparse.BooleanOptionalAction, help=text)
        else:
            shown = f" ({field.default})" if isinstance(field.default, int | float | str) else ""
            reading, is_required = _reading(field.annotation, flags[-1]), field.is_required() and not prefix
            group.add_argument(*flags, dest=dotted, help=text + shown, required=is_required, **reading)


def _reading(annotation: object, flag: str) -> dict[str, Any]:
    """How argparse should read a value of this type. The option's own class then checks it."""
    types = _types_in(annotation)
    several = {"nargs": "+", "action": "extend"} if tuple in types or list in types else {}
    if dict in types:
        return {"type": functools.partial(json_object, place=flag), "metavar": "JSON"}
    if several and int in types:
        return {"type": functools.partial(parse_ids, flag=flag), "metavar": "IDS"}
    if flag.endswith("cache-size"):  # It may have a unit.
        return {"metavar": "SIZE"}
    for kind, read, shown in ((float, float, "X"), (int, int, "N"), (Path, as_path, "PATH")):
        if kind in types:
            return {"type": read, "metavar": shown} | several
    return {"metavar": "TEXT"} | several


def _types_in(annotation: object) -> list[object]:
    """The classes that a type is made of, down to its containers' items."""
    inner = [found for argument in typing.get_args(annotation) for found in _types_in(argument)]
    return [typing.get_origin(annotation) or annotation, *inner]


def given(args: argparse.Namespace, names: Collection[str]) -> dict[str, Any]:
    """The values of those flags, among `names`, that the user gave."""
    return {name: value for name, value in vars(args).items() if name in names and value is not None}


def add_model_flags(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    kinds = f"a folder, a GGUF file, a hub id, a config.json or a preset: {', '.join(presets())}"
    parser.add_argument("--model", required=True, help=kinds)
    add_options(parser, "model", LoadOptions, without=("seed", "progress", *without))


def add_chat_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("chat")
    group.add_argument("--chat-template", type=as_path, metavar="FILE", help="in Jinja, in place of the model's")
    group.add_argument(
        "--chat-template-kwargs", metavar="JSON", help="""its arguments, such as '{"enable_thinking": false}'"""
    )


def template_kwargs(args: argparse.Namespace) -> dict[str, Any]:
    arguments = json_object(args.chat_template_kwargs or "{}", "--chat-template-kwargs")
    if args.chat_template:
        arguments["chat_template"] = read_text(args.chat_template)
    return arguments


def add_sampling_flags(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    title = "sampling (a model's generation_config.json may change the defaults)"
    add_options(parser, title, SamplingParams, without=("structured_outputs", *without))
    structure = parser.add_argument_group("structured output").add_mutually_exclusive_group()
    structure.add_argument("--json-schema", type=as_path, metavar="FILE")
    structure.add_argument("--regex", metavar="PATTERN")
    structure.add_argument("--choice", action="append", metavar="TEXT", help="may be repeated")
    structure.add_argument("--grammar", type=as_path, metavar="FILE", help="in Lark's syntax or GBNF")
    structure.add_argument("--structured-outputs", metavar="JSON", help="""such as '{"json_object": true}'""")


def sampling_params(args: argparse.Namespace) -> SamplingParams:
    values = given(args, SamplingParams.model_fields)
    values["structured_outputs"] = _structure(args)
    return SamplingParams(**values)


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
    parser.add_argument(
        "--profile", type=_profile_folder, metavar="FOLDER", help="write a trace here, for XProf or Perfetto"
    )


def _profile_folder(name: str) -> Path:
    """Prepare for a profile as the flags are read: before any work is done, and before XLA reads its own flags."""
    make_folder(folder := as_path(name))
    # Without this flag, XLA runs no CUDA graph under the profiler, which would then show another, slower run.
    flag, given = "--xla_enable_command_buffers_during_profiling", os.environ.get("XLA_FLAGS", "")
    if flag not in given and (not given or given.lstrip().startswith("--")):  # Or else it names a file of flags.
        os.environ["XLA_FLAGS"] = f"{given} {flag}=true".lstrip()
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
