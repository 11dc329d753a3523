"""What the `python -m` entry points share: errors, logs, process settings, and options from flags and a file."""

import argparse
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

from moe_jax.balance.config import read_balancer
from moe_jax.catalog import presets, recipes
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.setup import OPTIONS, check_option_names
from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.files import cache_folder, read_yaml
from moe_jax.kernels.table import CHOICES
from moe_jax.moe.runtime import DTYPES, EXCHANGES
from moe_jax.options import Options
from moe_jax.quant.quantize import QUANTIZERS
from moe_jax.sizing.gpus import MEMORY_FRACTION

logger = logging.getLogger("moe_jax")

MODEL_FLAGS = ("layout", "exchange", "kernels", "dtype", "quantize", "random_weights", "num_layers", "num_slots")
NESTED_FLAGS = {
    "kv_cache_tokens": ("kv_cache", "max_tokens"),
    "kv_cache_manager": ("kv_cache", "manager"),
    "num_slots": ("load_balancer", "num_slots"),
    "layer_updates_per_iter": ("load_balancer", "layer_updates_per_iter"),
    "prefill_address": ("disaggregation", "addresses"),
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise MoEJaxError(f"{message}. See --help.")


def run(main: Callable[[], None]) -> NoReturn:
    """Run an entry point. A fault of the user's is one message on stderr, and exit status 2."""
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # Importing and tracing make many objects that live on, and by default the collector would keep walking them.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    # JAX's default of 75% is too little for the largest models that fit. It has two names for the setting.
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(MEMORY_FRACTION))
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
    except (jax.errors.JaxRuntimeError, ValueError) as error:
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
    except BrokenPipeError:  # The reader has seen enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    finally:
        gc.freeze()  # Python would otherwise walk every object once more on its way out.
    sys.exit(0)


def add_model_flags(parser: Parser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "--model", required=True, help=f"a folder, a hub id, a config.json or a preset: {', '.join(presets())}"
    )
    group.add_argument("--layout", help="such as dep4, tep8, dtp2ep2, fsdp2-dep4 or single")
    group.add_argument("--exchange", help=", ".join(EXCHANGES))
    group.add_argument("--kernels", help=", ".join(CHOICES))
    group.add_argument("--dtype", help=", ".join(["auto", *DTYPES]))
    group.add_argument("--quantize", help=f"pack the weights as they are read: {', '.join(QUANTIZERS)}")
    group.add_argument("--random-weights", action="store_true", default=None, help="make weights up; a preset has none")
    group.add_argument("--num-layers", type=int, metavar="N", help="keep only the first N layers")
    group.add_argument(
        "--num-slots", type=int, metavar="N", help="expert slots over all ranks; spare ones hold replicas"
    )


def add_engine_flags(parser: Parser, defaults: EngineConfig) -> None:
    add_model_flags(parser)
    group = parser.add_argument_group("engine (any flag overrides --config)")
    group.add_argument(
        "--config", metavar="FILE", help=f"a YAML file of LLM's options, or a recipe: {', '.join(recipes())}"
    )
    group.add_argument("--adapter", metavar="FOLDER", help="the --output of python -m moe_jax.finetune")
    group.add_argument("--load-balancer", metavar="FILE", help="a balancer file, as TensorRT-LLM's")
    group.add_argument("--kv-cache-manager", metavar="NAME", help="auto, v1, v2")
    for flag, text in {
        "--layer-updates-per-iter": "layers to rebalance after each step (0)",
        "--kv-cache-tokens": f"kv_cache.max_tokens on each rank ({defaults.kv_cache.max_tokens})",
        "--max-batch-size": f"sequences at once on each rank ({defaults.max_batch_size})",
        "--max-num-tokens": f"tokens in one step on each rank ({defaults.max_num_tokens})",
    }.items():
        group.add_argument(flag, type=int, metavar="N", help=text)


def config_options(args: argparse.Namespace) -> dict[str, Any]:
    """`LLM`'s options, from `--config`."""
    if (name := args.config) is None:
        return {}
    path = Path(os.path.expanduser(name))
    if not os.path.exists(path) and not name.endswith((".yaml", ".yml")) and len(path.parts) < 2:
        check_choice("recipe", name, recipes())
        path = recipes()[name]
    options = read_yaml(path)
    try:
        check_option_names(options)
    except MoEJaxError as error:
        raise MoEJaxError(f"{name}: {error}") from None
    return options


def with_flags(options: dict[str, Any], args: argparse.Namespace) -> dict[str, Any]:
    options = options | {name: value for name in OPTIONS if (value := getattr(args, name, None)) is not None}
    for flag, (section, name) in NESTED_FLAGS.items():
        if (value := getattr(args, flag, None)) is not None:
            given = options.get(section)
            given = read_balancer(given) if section == "load_balancer" else given
            given = given.model_dump(exclude_unset=True) if isinstance(given, Options) else given or {}
            options[section] = given | {name: value} if isinstance(given, dict) else given
    return options


def table(title: str, first: str, *numeric: str) -> Table:
    columns = (Column(name, justify="right") for name in numeric)
    return Table(first, *columns, title=f"\n{title}", title_justify="left", box=None, min_width=60)
