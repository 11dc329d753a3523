"""The public interface as data: names, signatures, options and flags.

`python -m tests.released.interface > tests/released/VERSION/interface.json` records it for a release.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re

import moe_jax
from tests.helpers import GRANITE

SUBMODULES = ["balance", "jobs", "surgery", "train", "tune", "plots", "models.families"]
MODULES = ["moe_jax", *(f"moe_jax.{name}" for name in SUBMODULES)]
COMMANDS = {
    "generate": "generate",
    "finetune": "finetune",
    "fit": "fit",
    "prefill": "prefill",
    "serve": "serve",
    "bench": "bench.__main__",
    "tune": "tune.__main__",
    "balance report": "balance.__main__",
    "balance plan": "balance.__main__",
}


def parameters(function):
    """Each one's kind, and its default if it has one. A default that is not plain data counts only as being there."""

    def default(value):
        plain = isinstance(value, bool | int | float | str | tuple | range | None)
        return [] if value is inspect.Parameter.empty else [repr(value) if plain else "..."]

    return {name: [p.kind.name, *default(p.default)] for name, p in inspect.signature(function).parameters.items()}


def members(name, cls):
    """Its own public methods, properties and fields, without those of Flax's and pydantic's classes."""
    found = {f"{name}.{field}": {} for field in getattr(cls, "_fields", None) or getattr(cls, "model_fields", ())}
    if dataclasses.is_dataclass(cls):
        found |= {f"{name}.{field.name}": {} for field in dataclasses.fields(cls) if field.name[0] != "_"}
    for base in (base for base in cls.__mro__ if base.__module__.startswith("moe_jax")):
        for member in vars(base):
            if member == "__call__" or not member.startswith(("_", "model_")):
                value = getattr(cls, member, None)
                found[f"{name}.{member}"] = parameters(value) if inspect.isroutine(value) else {}
    return found


def returned_objects():
    """What users get from public calls, by the expression that gives it. Where its class lives is not public."""
    llm = moe_jax.LLM(GRANITE, num_layers=1, max_num_tokens=2, max_batch_size=1)
    params = moe_jax.SamplingParams(max_tokens=1, logprobs=0)
    (output,) = llm.generate([5], params)
    layer = llm.model.layers[0].moe
    return {
        "load()": llm.model,
        "MoE().router": layer.router,
        "MoE()(return_aux=True)[1]": layer(llm.model.norm.weight[...], return_aux=True)[1],
        "LLM().config": llm.config,
        "LLM().config.kv_cache": llm.config.kv_cache,
        "LLM().stats()": llm.stats(),
        "LLM().generate()[0]": output,
        "LLM().generate()[0].outputs[0]": output.outputs[0],
        "next(LLM().stream())": next(llm.stream([5], params)),
    }


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        importlib.import_module(f"moe_jax.{COMMANDS[command]}").main([*command.split()[1:], "--help"])
    return sorted(set(re.findall(r"[\[ (](--?[a-z][a-z0-9-]*)", text.getvalue().partition("\n\n")[0])))


def describe():
    """Every public name, with its parameters if it can be called."""
    names = {}
    for module in map(importlib.import_module, MODULES):
        for short in module.__all__:
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            names[name] = parameters(value) if callable(value) and value is not moe_jax.MoEJaxError else {}
            if inspect.isclass(value):
                names |= members(name, value)
    for name, value in returned_objects().items():
        names |= members(name, type(value))
    return names | {f"python -m moe_jax.{command} {flag}": {} for command in COMMANDS for flag in flags(command)}


if __name__ == "__main__":
    print("{", ",\n".join(f"{json.dumps(name)}: {json.dumps(v)}" for name, v in describe().items()), "}", sep="\n")
