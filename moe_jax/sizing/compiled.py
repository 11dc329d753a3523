"""The compiler's own figures for a step on absent GPUs: its memory, its launches and its collectives.

`parse` reads HLO text, and `read_costs` walks the result.
"""

import math
import re
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from moe_jax.checkpoint.offloading import offloaded, place_on_host, plan_offload
from moe_jax.checkpoint.skeleton import place, skeleton
from moe_jax.engine.memory import Deployment
from moe_jax.engine.runner.step import Bucket, buckets, lower_step
from moe_jax.models.decoder import Model
from moe_jax.models.lora import attach_lora
from moe_jax.sharding import Layout
from moe_jax.sizing.gpus import Gpu, on_absent_gpus

_HEADING = re.compile(r"(ENTRY )?%([\w.\-]+) \(.*\{$")
_NAME = re.compile(r"%([\w.\-]+)")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*?)\)(,.*|$)")
_COLLECTIVE = re.compile(
    r"(ragged-all-to-all|all-to-all|all-gather|all-reduce|reduce-scatter|collective-permute)(-start)?"
)
_VIEWS = {"bitcast", "get-tuple-element", "tuple"}
_FREE = {*_VIEWS, "parameter", "constant", "after-all", "partition-id", "add-dependency"}


class Instruction(NamedTuple):
    """One line of HLO text."""

    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    def attribute(self, pattern: str) -> str | None:
        """What the pattern's one group matches in the attributes, or None."""
        return match[1] if (match := re.search(pattern, self.attributes)) else None

    @property
    def scope(self) -> str:
        """The path of `jax.named_scope`s that it came from."""
        return self.attribute(r'op_name="([^"]*)"') or ""

    @property
    def callees(self) -> list[str]:
        """The computations that it runs. A reduction's combining function does not count."""
        keys = "body|calls|true_computation|false_computation" + ("|to_apply" if self.opcode == "call" else "")
        listed = self.attribute(r"branch_computations=\{(.*?)\}") or ""
        return re.findall(rf"\b(?:{keys})=%([\w.\-]+)", self.attributes) + _NAME.findall(listed)


type Computation = dict[str, Instruction]


class Module(NamedTuple):
    """An HLO module: its computations by name, and the name of the entry."""

    computations: dict[str, Computation]
    entry: str


def parse(text: str) -> Module:
    computations: dict[str, Computation] = {}
    current, entry = "", ""
    for line in text.splitlines():
        if heading := _HEADING.match(line):
            current, entry = heading[2], heading[2] if heading[1] else entry
            computations[current] = {}
        elif match := _INSTRUCTION.match(line):
            name, shape, opcode, operands, attributes = match.groups()
            computations[current][name] = Instruction(name, shape, opcode, _NAME.findall(operands), attributes)
    return Module(computations, entry)


def shape_bytes(shape: str) -> float:
    """The bytes of an HLO shape such as `bf16[8,128]{1,0}`, or of a tuple of them."""
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", shape)
    return sum(int(bits or 8) / 8 * math.prod(_numbers(sides)) for bits, sides in arrays)


def groups(collective: Instruction, num_devices: int) -> np.ndarray:
    """`[groups, members]`: the devices that a collective joins. A permute's groups are (source, target) pairs."""
    text = collective.attributes
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}", text):
        return np.array([_numbers(group) for group in re.findall(r"\{(.*?)\}", listed[1])])
    if iota := re.search(r"replica_groups=\[([\d,]+)\]<=(\[[\d,]+\](?:T\([\d,]+\))?)", text):
        return _iota(iota[2]).reshape(_numbers(iota[1]))
    if mesh := re.search(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", text):
        sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", mesh[1])}
        joined = re.findall(r"'(\w+)'", mesh[3])
        devices = (_iota(mesh[2]) if mesh[2] else np.arange(num_devices)).reshape(list(sizes.values()))
        devices = np.moveaxis(devices, [list(sizes).index(name) for name in joined], range(-len(joined), 0))
        return devices.reshape(-1, math.prod(sizes[name] for name in joined))
    if "replica_groups={}" in text:
        return np.arange(num_devices)[None]
    raise ValueError(f"Cannot read the groups of {collective.name}: {text[:200]}")


def _iota(text: str) -> np.ndarray:
    """`[2,8]T(1,0)` is the numbers from 0, in that shape, transposed."""
    shape, _, order = text.partition("T")
    sides = _numbers(shape)
    return np.arange(math.prod(sides)).reshape(sides).transpose(_numbers(order) or range(len(sides)))


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


class Collective(NamedTuple):
    """One collective, with the bytes that a GPU sends if each has its own network link. For a permute, the busiest.

    Attributes:
        nvlink_bytes: For a ragged all-to-all, as if its buffer were full.
        machines: How many machines its widest group spans.
    """

    kind: str
    network_bytes: float
    nvlink_bytes: float
    machines: int


class Launch(NamedTuple):
    """One kernel launch, with the computation and the module that it is in."""

    instruction: Instruction
    computation: Computation
    module: Module
    collective: Collective | None


class Costs(NamedTuple):
    """The kernel launches of one run of a program."""

    launches: list[Launch]

    @property
    def collectives(self) -> list[Collective]:
        return [launch.collective for launch in self.launches if launch.collective]

    def totals(self) -> dict[str, int]:
        return {
            "launches": len(self.launches),
            "collectives": len(self.collectives),
            "network_bytes": round(sum(one.network_bytes for one in self.collectives)),
            "nvlink_bytes": round(sum(one.nvlink_bytes for one in self.collectives)),
        }


def read_costs(text: str, num_devices: int, ranks_per_machine: int, *, dynamic_trips: int = 1) -> Costs:
    """The costs in HLO text. A conditional counts as its costliest branch, a dynamic loop as `dynamic_trips` trips."""
    module, machine_of = parse(text), np.arange(num_devices) // ranks_per_machine

    def walk(name: str) -> Iterator[Launch]:
        computation = module.computations[name]
        for instruction in computation.values():
            if instruction.opcode == "while":
                trips = int(instruction.attribute(r'"known_trip_count":\{"n":"(\d+)') or dynamic_trips)
                yield from list(walk(instruction.callees[0])) * trips
            elif instruction.opcode in ("conditional", "call"):
                yield from max((list(walk(callee)) for callee in instruction.callees), key=_costliness)
            elif is_launch(instruction):
                collective = _collective(module, computation, instruction, machine_of)
                yield Launch(instruction, computation, module, collective)

    return Costs(list(walk(module.entry)))


def _costliness(launches: list[Launch]) -> tuple[int, ...]:
    totals = Costs(launches).totals()
    return totals["network_bytes"], totals["nvlink_bytes"], totals["launches"]


def is_launch(instruction: Instruction) -> bool:
    allocates = 'custom_call_target="AllocateBuffer"' in instruction.attributes
    return not (instruction.opcode in _FREE or instruction.opcode.endswith("-done") or allocates)


def _collective(
    module: Module, computation: Computation, start: Instruction, machine_of: np.ndarray
) -> Collective | None:
    inner = list(module.computations[start.callees[0]].values())[-1] if start.opcode == "async-start" else start
    if not (match := _COLLECTIVE.fullmatch(inner.opcode)):
        return None
    kind, machines = match[1], machine_of[groups(inner, len(machine_of))]
    operands = start.operands[:1] if kind == "ragged-all-to-all" else start.operands
    size = sum(shape_bytes(computation[name].shape) for name in operands)
    network, nvlink = _shares(kind, machines)
    widest = max(len(set(group)) for group in machines.tolist())
    return Collective(kind, size * network, size * nvlink, widest)


def _shares(kind: str, machines: np.ndarray) -> tuple[float, float]:
    """What a GPU sends over the network and over NVLink, as multiples of its operand, from each group's machines."""
    if kind == "collective-permute":
        crosses = bool((machines[:, 0] != machines[:, 1]).any())
        return float(crosses), float(not crosses)
    ranks, spanned = machines.shape[1], float(np.mean([len(set(group)) for group in machines.tolist()]))
    if kind.endswith("all-to-all"):
        return 1 - 1 / spanned, 1 / spanned - 1 / ranks
    # Each shard enters every other machine once, and reaches the rest of the ranks inside their machines.
    shards = {"all-gather": 1, "reduce-scatter": 1 / ranks, "all-reduce": 2 / ranks}[kind]
    return shards * (spanned - 1), shards * (ranks - spanned)


def largest_steps(deployment: Deployment) -> dict[str, Bucket]:
    return {"decode" if bucket.decode_only else "prefill": bucket for bucket in buckets(deployment.engine)}


def skeleton_of(deployment: Deployment) -> Model:
    model = skeleton(deployment.config, deployment.runtime, deployment.format, deployment.num_slots)
    if deployment.lora:
        attach_lora(model, **deployment.lora)
    return model


def lower_for(deployment: Deployment, gpu: Gpu, bucket: Bucket) -> jax.stages.Lowered:
    layout = on_absent_gpus(deployment.runtime.layout, gpu)
    model = skeleton_of(deployment.with_layout(layout))
    assert layout.mesh is not None
    with jax.sharding.use_abstract_mesh(layout.mesh.abstract_mesh):
        place(model)
        # Reading from disk takes the same memory on a GPU, but calls Python, and so cannot be compiled without one.
        if (options := deployment.engine.expert_cache).is_on and options.size is not None:
            place_on_host(model)
            model = offloaded(model, plan_offload(model, options.size))
        return lower_step(model, deployment.engine, bucket)


def costs_on(text: str, layout: Layout, gpu: Gpu, *, dynamic_trips: int = 1) -> Costs:
    per_machine = layout.ranks_per_machine or gpu.per_machine
    return read_costs(text, layout.num_devices, per_machine, dynamic_trips=dynamic_trips)


def read_compiled(lower: Callable[[], jax.stages.Lowered], layout: Layout, gpu: Gpu) -> dict[str, float]:
    """One GPU's memory and traffic in a compiled step. Its arguments are the weights, the cache and the batch."""
    start = time.perf_counter()
    compiled = lower().compile()
    seconds, memory = round(time.perf_counter() - start, 1), compiled.memory_analysis()
    assert memory is not None
    arguments, temporaries = memory.argument_size_in_bytes, memory.temp_size_in_bytes
    total = arguments + temporaries + memory.output_size_in_bytes - memory.alias_size_in_bytes
    figures = {"argument_bytes": arguments, "temporary_bytes": temporaries, "total_bytes": total}
    return {**figures, "compile_seconds": seconds, **costs_on(compiled.as_text() or "", layout, gpu).totals()}
