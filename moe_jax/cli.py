"""What the `python -m` entry points share: errors, logs, process settings, and options from flags and a file."""

import argparse
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import jax

from moe_jax.engine.llm import check_option_names
from moe_jax.errors import MoEJaxError
from moe_jax.kernels import backend
from moe_jax.kernels.trust import cache_folder
from moe_jax.moe.runtime import DTYPES, EXCHANGES
from moe_jax.options import read_yaml
from moe_jax.sharding.devices import MAX_SIMULATED_DEVICES, reserve_cpu_devices
from moe_jax.sharding.layout import Layout, as_layout

logger = logging.getLogger("moe_jax")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise MoEJaxError(f"{message}. See --help.")


def run(main: Callable[[], None]) -> NoReturn:
    """Run an entry point. A fault of the user's is one message on stderr, and exit status 2."""
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # JAX's default of 75% is too little for the largest models that fit. It has two names for the setting.
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would ask for torch.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
    try:
        main()
    except MoEJaxError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # The reader has seen enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    sys.exit(0)


def add_engine_flags(parser: Parser) -> None:
    group = parser.add_argument_group("model and engine (a flag overrides --config)")
    group.add_argument("--model", required=True, help="a checkpoint's folder, or its id on the Hugging Face hub")
    group.add_argument("--config", metavar="FILE", help="a YAML file of LLM's options")
    group.add_argument("--layout", help="such as dep4, tep8, dtp2ep2 or dp2-dep4 (default: one device)")
    group.add_argument("--exchange", help=", ".join(EXCHANGES))
    group.add_argument("--kernels", help=", ".join(backend.CHOICES))
    group.add_argument("--dtype", help=", ".join(["auto", *DTYPES]))
    group.add_argument("--kv-cache-tokens", type=int, metavar="N", help="kv_cache.max_tokens on each rank (8192)")
    group.add_argument("--max-batch-size", type=int, metavar="N", help="sequences at once on each rank (64)")
    group.add_argument("--max-num-tokens", type=int, metavar="N", help="tokens in one step on each rank (512)")


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    """`LLM`'s options, from the file and then the flags."""
    options: dict[str, Any] = {}
    if args.config is not None:
        options = read_yaml(Path(args.config))
        try:
            check_option_names(options)
        except MoEJaxError as error:
            raise MoEJaxError(f"{args.config}: {error}") from None
    flags = ("layout", "exchange", "kernels", "dtype", "max_batch_size", "max_num_tokens")
    options |= {name: getattr(args, name) for name in flags if getattr(args, name) is not None}
    if args.kv_cache_tokens is not None and isinstance(cache := options.get("kv_cache", {}), dict):
        options["kv_cache"] = cache | {"max_tokens": args.kv_cache_tokens}
    return options | {"layout": as_layout(options.get("layout"))}


def provide_devices(layout: Layout) -> None:
    """With no GPU, simulate as many CPU devices as the layout needs."""
    if 1 < layout.num_devices <= MAX_SIMULATED_DEVICES:
        reserve_cpu_devices(layout.num_devices)
    if jax.default_backend() == "cpu" and layout.num_devices > MAX_SIMULATED_DEVICES:
        raise MoEJaxError(
            f"Layout {layout} needs {layout.num_devices} devices. There is no GPU, and at most "
            f"{MAX_SIMULATED_DEVICES} can be simulated."
        )


def describe_devices(layout: Layout) -> str:
    count = layout.num_devices
    if jax.default_backend() != "cpu":
        return f"Running layout {layout} on {count} x {jax.devices()[0].device_kind}."
    return (
        f"No GPU found: simulating {count} CPU devices for layout {layout}."
        if count > 1
        else "No GPU found: using the CPU."
    )
