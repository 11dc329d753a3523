"""`LLM`'s options from `--config` and the flags over it, and `--print-config`."""

import argparse
import contextlib
import json
import os
from pathlib import Path
from typing import Any

import pydantic

from moe_jax.balance.config import read_balancer
from moe_jax.catalog import recipes
from moe_jax.engine.setup import OPTIONS, Setup, check_option_names
from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.files import as_path, read_yaml
from moe_jax.options import Options, flatten
from moe_jax.sharding.layout import as_option

_NESTED_FLAGS = {
    "kv_cache_tokens": ("kv_cache", "max_tokens"),
    "kv_cache_manager": ("kv_cache", "manager"),
    "kv_cache_dtype": ("kv_cache", "dtype"),
    "host_cache_size": ("kv_cache", "host_cache_size"),
    "disk_cache_size": ("kv_cache", "disk_cache_size"),
    "disk_cache_path": ("kv_cache", "disk_cache_path"),
    "num_slots": ("load_balancer", "num_slots"),
    "layer_updates_per_iter": ("load_balancer", "layer_updates_per_iter"),
    "speculative_method": ("speculative", "method"),
    "num_speculative_tokens": ("speculative", "num_speculative_tokens"),
    "prefill_address": ("disaggregation", "addresses"),
}
# Flags that apply only to the command's own instance. The others override the prefill instances' options too.
_OWN_INSTANCE = ("layout", "num_slots", "load_balancer", "disaggregation", "speculative")


def config_options(args: argparse.Namespace) -> dict[str, Any]:
    if (name := args.config) is None:
        return {}
    path = as_path(name)
    if not os.path.exists(path) and not name.endswith((".yaml", ".yml")) and len(path.parts) < 2:
        check_choice("recipe", name, recipes())
        path = recipes()[name]
    fields = read_yaml(path)
    try:
        options = _read_instance(fields, path.parent)
    except MoEJaxError as error:
        raise MoEJaxError(f"{name}: {error}") from None
    return options


def _read_instance(fields: dict[str, Any], folder: Path) -> dict[str, Any]:
    check_option_names(options := _nested(fields))
    for section, name in (
        (options, "load_balancer"),
        (options, "adapter"),
        (options.get("kv_cache"), "disk_cache_path"),
    ):
        if isinstance(section, dict) and isinstance(value := section.get(name), str):
            beside = folder / os.path.expanduser(value)
            section[name] = str(beside.absolute()) if value and os.path.exists(beside) else value
    for name in options.keys() & {"random_weights", "progress"}:
        with contextlib.suppress(pydantic.ValidationError):  # So that `yes` and `no` work, as for the other switches.
            options[name] = pydantic.TypeAdapter(bool).validate_python(options[name])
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
    # A command's --seed is for its samples, and leaves any random weights as they are.
    flags = {name: value for name in OPTIONS if name != "seed" and (value := getattr(args, name, None)) is not None}
    options = options | flags
    for flag, (section, name) in _NESTED_FLAGS.items():
        if (value := getattr(args, flag, None)) is not None:
            options[section] = _with_value(options.get(section), section, name, value)
    if instances := _prefill_instances(options):
        shared = {
            flag: value for flag, value in vars(args).items() if _NESTED_FLAGS.get(flag, [flag])[0] not in _OWN_INSTANCE
        }
        overridden = [with_flags(own, argparse.Namespace(**shared)) for own in instances]
        # What an instance does not set itself, it inherits.
        prefill = [{name: new[name] for name in own} for own, new in zip(instances, overridden, strict=True)]
        options["disaggregation"] = options["disaggregation"] | {"prefill": prefill}
    return options


def _with_value(given: Any, section: str, name: str, value: Any) -> Any:
    given = read_balancer(given) if section == "load_balancer" else given
    given = given.model_dump(exclude_unset=True) if isinstance(given, Options) else given or {}
    return given | {name: value} if isinstance(given, dict) else given


def print_config(setup: Setup, args: argparse.Namespace) -> None:
    """Print the options as YAML that `--config` can read back, with dotted names and each value's origin."""
    flags, cache = flatten(with_flags({}, args)).keys(), setup.config.kv_cache
    loading = dict(vars(setup.loading))
    loading |= {name: getattr(setup.runtime, name) for name in ("dtype", "param_dtype")}
    loading["layout"] = as_option(setup.runtime.layout)
    loading["adapter"] = loading["adapter"] and as_path(loading["adapter"]).absolute()
    origins = {name: "user" if name in setup.load_options else "library" for name in loading} | setup.origins
    origins |= {name: "model" for name in ("dtype", "param_dtype") if setup.load_options.get(name, "auto") == "auto"}
    # Print these commented out: they are not in effect, and giving them explicitly would change the settings.
    unused = {
        "kv_cache.host_cache_size": cache.manager == "v1",
        "kv_cache.max_tokens": "max_tokens" not in cache.model_fields_set,
    }
    if origins["kv_cache.max_tokens"] == "library" and not cache.free_gpu_memory_fraction:
        origins["kv_cache.max_tokens"] += ", or more for a long sequence"
    elif origins["kv_cache.max_tokens"] == "GPU":
        origins["kv_cache.max_tokens"] += ", or less for a short job"
    for name, value in (loading | flatten(setup.config.model_dump())).items():
        by_flag = name in flags or name.partition(".")[0] in flags
        origin = ("flag" if by_flag else "--config") if origins[name] == "user" else origins[name]
        if name != "progress":
            shown = json.dumps(value, default=str, ensure_ascii=False)
            print(f"{'# ' if unused.get(name) else ''}{name}: {shown}  # {origin}")
