"""`LLM`'s options in a command: their flags, the `--config` file under those, and `--print-config`."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from moe_jax.balance.files import BalancerConfig, read_balancer
from moe_jax.catalog import recipes
from moe_jax.commands.common.flags import add_model_flags, add_options, given
from moe_jax.engine.config import (
    DisaggregationConfig,
    EngineConfig,
    ExpertCacheConfig,
    KVCacheConfig,
    SpeculativeConfig,
    as_expert_cache,
)
from moe_jax.engine.setup import OPTIONS, Setup, check_option_names
from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.files import as_path, read_yaml
from moe_jax.options import Options, flatten
from moe_jax.sharding.layout import as_option

# The options that are mappings of further options, with those of their keys that have no flag.
_SECTIONS: dict[str, tuple[type[Options], tuple[str, ...]]] = {
    "kv_cache": (KVCacheConfig, ()),
    "expert_cache": (ExpertCacheConfig, ()),
    "speculative": (SpeculativeConfig, ()),
    "load_balancer": (BalancerConfig, ("num_slots", "initial_global_assignments", "planned_for_ep", "planner")),
    "disaggregation": (DisaggregationConfig, ("prefill",)),
}
# Flags that apply only to the command's own instance. The others override the prefill instances' options too.
_OWN_INSTANCE = ("layout", "num_slots", "load_balancer", "disaggregation", "speculative")


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Add `--model`, `--config`, and a flag for each of `LLM`'s options."""
    add_model_flags(parser)
    names = ", ".join(recipes())
    parser.add_argument("--config", metavar="FILE", help=f"a YAML file of LLM's options, or a recipe: {names}")
    parser.add_argument("--load-balancer", metavar="FILE", help="a balancer file, as TensorRT-LLM's")
    add_options(parser, "engine (any flag overrides --config)", EngineConfig, without=_SECTIONS)
    for section, (options, without) in _SECTIONS.items():
        add_options(parser, section, options, without, prefix=f"{section}.")


def add_print_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--print-config", action="store_true", help="print each option's value and source, and stop")


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    """`LLM`'s options for a command: those of `--config`, with the flags over them."""
    return {"progress": True} | with_flags(config_options(args), args)


def config_options(args: argparse.Namespace) -> dict[str, Any]:
    if (name := args.config) is None:
        return {}
    path = as_path(name)
    if not os.path.exists(path) and not name.endswith((".yaml", ".yml")) and len(path.parts) < 2:
        check_choice("recipe", name, recipes())
        path = recipes()[name]
    fields = read_yaml(path)
    try:
        return _read_instance(fields, path.parent)
    except MoEJaxError as error:
        raise MoEJaxError(f"{name}: {error}") from None


def _read_instance(fields: dict[str, Any], folder: Path) -> dict[str, Any]:
    check_option_names(options := _nested(fields))
    paths = (options, "load_balancer"), (options, "adapter"), (options, "calibration")
    folders = (options.get("kv_cache"), "disk_cache_path"), (options.get("expert_cache"), "path")
    for section, name in (*paths, *folders):
        if isinstance(section, dict) and isinstance(value := section.get(name), str):
            beside = folder / os.path.expanduser(value)
            section[name] = str(beside.absolute()) if value and os.path.exists(beside) else value
    if instances := _prefill_instances(options):
        options["disaggregation"]["prefill"] = [_read_instance(own, folder) for own in instances]
    return options


def _nested(fields: dict[Any, Any]) -> dict[Any, Any]:
    """`kv_cache.manager: v2` means `kv_cache: {manager: v2}`."""
    nested = {name: value for name, value in fields.items() if "." not in str(name)}
    for dotted in (name for name in fields if name not in nested):
        *sections, last = str(dotted).split(".", 3)
        place = nested
        for section in sections:
            if not isinstance(inner := place.get(section, {}), dict):
                raise MoEJaxError(f"{dotted} is given, and so is {section} as a whole.")
            place[section] = place = dict(inner)
        if last in place:
            raise MoEJaxError(f"{dotted} is given twice.")
        place[last] = fields[dotted]
    return nested


def _prefill_instances(options: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the prefill instances' options, or [] if they are malformed, which `EngineConfig` will report."""
    match options:
        case {"disaggregation": {"prefill": [*instances]}} if all(isinstance(own, dict) for own in instances):
            return instances
    return []


def with_flags(options: dict[str, Any], args: argparse.Namespace) -> dict[str, Any]:
    flags = _given_flags(args)
    options = _overridden(options, flags)
    if instances := _prefill_instances(options):
        shared = {name: value for name, value in flags.items() if name.partition(".")[0] not in _OWN_INSTANCE}
        # What an instance does not set itself, it inherits.
        prefill = [{name: _overridden(own, shared)[name] for name in own} for own in instances]
        options["disaggregation"] = options["disaggregation"] | {"prefill": prefill}
    return options


def _given_flags(args: argparse.Namespace) -> dict[str, Any]:
    """The options that flags gave, by dotted name. A command's --seed is for its samples, and not for its weights."""
    flags = given(args, [name for name in vars(args) if name.partition(".")[0] in OPTIONS and name != "seed"])
    if "num_slots" in flags:
        flags["load_balancer.num_slots"] = flags["num_slots"]
    return flags


def _overridden(options: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    options = options | {name: value for name, value in flags.items() if "." not in name}
    for section, values in _nested({name: value for name, value in flags.items() if "." in name}).items():
        below = read_balancer(options.get(section)) if section == "load_balancer" else options.get(section)
        below = as_expert_cache(below) if section == "expert_cache" else below
        below = below.model_dump(exclude_unset=True) if isinstance(below, Options) else below or {}
        options[section] = below | values if isinstance(below, dict) else below  # `EngineConfig` reports any other.
    return options


def print_config(setup: Setup, args: argparse.Namespace) -> None:
    """Print the options as YAML that `--config` can read back, with dotted names and each value's origin."""
    flags, cache = _given_flags(args), setup.config.kv_cache
    loading = dict(setup.loading) | {name: getattr(setup.runtime, name) for name in ("dtype", "param_dtype")}
    loading["layout"] = as_option(setup.runtime.layout)
    loading["adapter"] = loading["adapter"] and as_path(loading["adapter"]).absolute()
    if isinstance(loading["calibration"], str):
        loading["calibration"] = as_path(loading["calibration"]).absolute()
    origins = {name: "user" if name in setup.loading.model_fields_set else "library" for name in loading}
    origins |= {name: "model" for name in ("dtype", "param_dtype") if getattr(setup.loading, name) in ("auto", None)}
    origins |= setup.origins
    engine = flatten(setup.config.model_dump())
    for own, instance in zip(engine.get("disaggregation.prefill", ()), setup.prefill, strict=False):
        if sizes := _gpu_sizes(instance):  # Read back without these, it would inherit the decode instance's.
            own |= _overridden(own, sizes)
            origins["disaggregation.prefill"] = "--config and GPU"
    # Print these commented out: they are not in effect, and giving them explicitly would change the settings.
    unused = {
        "kv_cache.host_cache_size": cache.manager == "v1",
        "kv_cache.max_tokens": "max_tokens" not in cache.model_fields_set,
    }
    if origins["kv_cache.max_tokens"] == "library" and not cache.free_gpu_memory_fraction:
        origins["kv_cache.max_tokens"] += ", or more for a long sequence"
    elif origins["kv_cache.max_tokens"] == "GPU":
        origins["kv_cache.max_tokens"] += ", or less for a short job"
    for name, value in (loading | engine).items():
        by_flag = name in flags or name.partition(".")[0] in flags
        origin = ("flag" if by_flag else "--config") if origins[name] == "user" else origins[name]
        if name != "progress":
            shown = json.dumps(value, default=str, ensure_ascii=False)
            print(f"{'# ' if unused.get(name) else ''}{name}: {shown}  # {origin}")


def _gpu_sizes(setup: Setup) -> dict[str, Any]:
    values = flatten(setup.config.model_dump())
    return {name: values[name] for name, origin in setup.origins.items() if origin == "GPU"}
