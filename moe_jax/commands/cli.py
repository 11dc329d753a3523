"""What the `python -m` entry points share: errors, logs, process settings, and options from flags and a file."""

import argparse
import contextlib
import gc
import logging
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import jax
from rich.table import Column, Table

from moe_jax.catalog import presets, recipes
from moe_jax.checkpoint.memory import fraction_variable
from moe_jax.commands import process
from moe_jax.engine.config import EngineConfig
from moe_jax.errors import MoEJaxError
from moe_jax.kernels.backend import CHOICES
from moe_jax.moe.runtime import ACTIVATIONS, DTYPES, EXCHANGES
from moe_jax.quant.quantize import QUANTIZERS
from moe_jax.sizing.gpus import MEMORY_FRACTION

logger = logging.getLogger("moe_jax")

MODEL_FLAGS = (
    "revision",
    "layout",
    "exchange",
    "moe_max_num_tokens",
    "kernels",
    "dtype",
    "quantize",
    "random_weights",
    "num_layers",
    "num_slots",
)
_SMALLER = "Use a smaller cache, batch or length, or more devices."


class Parser(argparse.ArgumentParser):
    """An `ArgumentParser` that raises `MoEJaxError`, and maps paths such as /dev/stdout to the real stdout."""

    def error(self, message: str) -> NoReturn:
        raise MoEJaxError(f"{message}. See --help.")

    def parse_args(self, *args: Any, **options: Any) -> Any:
        parsed = super().parse_args(*args, **options)
        for name, value in vars(parsed).items():
            if isinstance(value, Path):
                setattr(parsed, name, process.follow(value))
        return parsed


def run(main: Callable[[], None]) -> NoReturn:
    """Run an entry point. A user's error becomes one message on stderr, and exit status 2."""
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # Importing and tracing make many long-lived objects, which the garbage collector would keep walking.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    # JAX's default of 75% is too little for the largest models that fit.
    os.environ.setdefault(fraction_variable(), str(MEMORY_FRACTION))
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Do not ask for torch.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    _quiet_failed_saves()
    process.reserve_for_results()
    try:
        process.enable()
        main()
        print(end="", flush=True)
    except MoEJaxError as error:
        _refuse(error)
    except MemoryError:
        _refuse(MoEJaxError(f"There is not enough memory. {_SMALLER}"))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if re.search("RESOURCE_EXHAUSTED|out of memory", str(error), re.IGNORECASE):
            _refuse(MoEJaxError(f"There is not enough memory ({str(error).splitlines()[0]}). {_SMALLER}"))
        if not jax.distributed.is_initialized() or not re.search("gloo|nccl|coordination", str(error), re.IGNORECASE):
            raise
        print(
            f"error: A peer was lost, so this process stops. Results written so far are whole. ({error})",
            file=sys.stderr,
        )
        sys.stderr.flush()
        os._exit(1)  # A normal exit would wait for that peer.
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # The reader closed the pipe, as `head` does.
        _drop_output()
        sys.exit(141)
    except OSError as error:  # Such as a full disk under stdout.
        _refuse(MoEJaxError(f"Cannot use {error.filename or 'the output'}: {error.strerror or error}."))
    finally:
        gc.freeze()  # Python would otherwise walk every object once more on its way out.
    sys.exit(0)


def _quiet_failed_saves() -> None:
    """Silence a failed save's noise: orbax logs the error it raises, and pending writes lose their event loop."""
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    report = sys.unraisablehook
    sys.unraisablehook = lambda fault: None if str(fault.exc_value) == "Event loop is closed" else report(fault)


def _refuse(error: MoEJaxError) -> NoReturn:
    with contextlib.suppress(OSError):
        print(f"error: {error}", file=sys.stderr, flush=True)
    try:
        print(end="", flush=True)
    except OSError:
        _drop_output()
    sys.exit(2)


def _drop_output() -> None:
    """Send stdout to /dev/null, or Python would try to flush it again at exit, and report the failure."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def add_model_flags(parser: Parser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "--model", required=True, help=f"a folder, a hub id, a config.json or a preset: {', '.join(presets())}"
    )
    group.add_argument("--revision", help="a hub model's branch, tag or commit (main)")
    group.add_argument("--layout", help="such as dep4, tep8, dtp2ep2, fsdp2-dep4 or single")
    group.add_argument("--exchange", help=", ".join(EXCHANGES))
    group.add_argument(
        "--moe-max-num-tokens", type=int, metavar="N", help="rows that a rank's experts take at once (16384)"
    )
    group.add_argument("--kernels", help=f"{', '.join(CHOICES)}; with any exceptions, as in auto,router=xla")
    group.add_argument("--dtype", help=", ".join(["auto", *DTYPES]))
    group.add_argument("--quantize", help=f"pack the weights as they are read: {', '.join(QUANTIZERS)}")
    group.add_argument("--random-weights", action="store_true", default=None, help="make weights up; a preset has none")
    group.add_argument("--num-layers", type=int, metavar="N", help="keep only the first N layers")
    group.add_argument(
        "--num-slots", type=int, metavar="N", help="expert slots over all ranks; spare ones hold replicas"
    )


def add_engine_flags(parser: Parser, defaults: EngineConfig, *, grows_on_gpu: bool = False) -> None:
    add_model_flags(parser)
    group = parser.add_argument_group("engine (any flag overrides --config)")
    group.add_argument(
        "--config", metavar="FILE", help=f"a YAML file of LLM's options, or a recipe: {', '.join(recipes())}"
    )
    group.add_argument("--activations", help=f"round the experts' inputs: {', '.join(ACTIVATIONS)} (not rounded)")
    group.add_argument("--adapter", metavar="FOLDER", help="finetune's --output, or a step in it, such as run/20")
    group.add_argument("--load-balancer", metavar="FILE", help="a balancer file, as TensorRT-LLM's")
    group.add_argument("--kv-cache-manager", metavar="NAME", help="auto, v1, v2")
    group.add_argument("--kv-cache-dtype", metavar="NAME", help="auto, which is the compute type, or fp8")
    group.add_argument("--host-cache-size", metavar="SIZE", help="host memory for evicted pages, such as 64GiB")
    group.add_argument("--disk-cache-size", metavar="SIZE", help="disk for the pages that host memory evicts")
    group.add_argument("--disk-cache-path", metavar="FOLDER", help="on that disk")
    group.add_argument(
        "--speculative-method", metavar="NAME", help="draft tokens, by ngram or by the model's mtp layer"
    )
    more = "; more on a GPU" if grows_on_gpu else ""
    for flag, text in {
        "--layer-updates-per-iter": "layers to rebalance after each step (0)",
        "--num-speculative-tokens": "the most drafts that a step checks for one request (4)",
        "--kv-cache-tokens": f"kv_cache.max_tokens on each rank ({defaults.kv_cache.max_tokens}{more})",
        "--max-batch-size": f"sequences at once on each rank ({defaults.max_batch_size})",
        "--max-seq-len": "the longest prompt and completion together (what fits)",
        "--max-num-tokens": f"tokens in one step on each rank ({defaults.max_num_tokens}{more})",
    }.items():
        group.add_argument(flag, type=int, metavar="N", help=text)


def add_decode_flags(parser: Parser) -> None:
    """Add the flags of the commands that generate: `generate` and `serve`."""
    parser.add_argument(
        "--autotune", action="store_true", default=None, help="tune the kernels first, if they are not yet"
    )
    parser.add_argument("--print-config", action="store_true", help="print each option's value and source, and stop")
    parser.add_argument(
        "--prefill-address", action="append", metavar="HOST:PORT", help="of a prefill instance; may be repeated"
    )


def table(title: str, first: str, *numeric: str) -> Table:
    columns = (Column(name, justify="right") for name in numeric)
    return Table(first, *columns, title=f"\n{title}", title_justify="left", box=None, min_width=60)
