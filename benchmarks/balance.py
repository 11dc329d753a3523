"""Replay a real model's routing through the balancer, beside a plain greedy planner.

    python benchmarks/balance.py traces.npz [--record TEXT_FILE ...]

With --record, it first runs the Granite model on the first 8,192 tokens of each file and writes their expert ids, as
an array of [tokens, layers, k] for each. A plan comes from the first half of a text, and the second half is replayed
in steps of 512 tokens. The figure is the busiest rank's load over the mean, averaged over steps and layers. "Moved"
is the share of slots whose expert is new to its rank, after replanning for another text.

The second table is for decode steps, of a few tokens drawn from the second half. There a rank's time follows the
experts that it reads, so the figure is the busiest rank's count of them, over its count with no balancer.

The third is for `exchange="balanced"`: its plans for the same steps of 512 tokens, and the experts that they move.

The fourth asks whether small steps should give a shared expert's work to the least loaded ranks. Granite has no shared
expert, so one of a routed expert's size is supposed. The figure is the estimated time that this saves a layer on H100s,
at best: there are no replicas, planning is free, and after an all-gather the moved work adds no traffic. The layer now
runs its shared expert beside the dispatch, so the saving is given with that overlap and without it.
"""

import argparse
import itertools
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from rich.console import Console
from rich.table import Table

import moe_jax
from moe_jax import Layout, balance
from moe_jax.moe import exchange_choice
from moe_jax.moe.lending_choice import FLOPS_PER_SECOND
from moe_jax.moe.lending_plan import plan_loans
from moe_jax.sharding import Partition

MODEL, EXPERTS, STEP = "ibm-granite/granite-3.1-1b-a400m-instruct", 32, 512
SMALL_STEPS, DRAWS = (2, 4, 16), 48
# An expert's hidden size, its width, and the bytes of a weight.
EXPERT_SIZES = {"Granite's, bfloat16": (1024, 512, 2), "DeepSeek-V3's, FP8": (7168, 2048, 1)}


def record(files: list[Path], tokens: int) -> dict[str, np.ndarray]:
    from transformers import AutoTokenizer

    llm, tokenizer, traces = moe_jax.LLM(MODEL, progress=True), AutoTokenizer.from_pretrained(MODEL), {}
    for file in files:
        if len(ids := tokenizer.encode(file.read_text("utf-8-sig"))[:tokens]) < tokens:
            raise SystemExit(f"{file} has only {len(ids)} of the {tokens} tokens that are needed.")
        outputs = llm.generate(np.reshape(ids, (-1, STEP)), moe_jax.SamplingParams(max_tokens=1, routed_experts=True))
        traces[file.stem] = np.concatenate([output.outputs[0].routed_experts for output in outputs]).astype(np.uint8)
    return traces


def greedy(loads: np.ndarray, num_slots: int, ep: int, previous: object = None) -> balance.Placement:
    """Replicate the expert with the most load on each copy; then give the heaviest copies to the lightest ranks."""
    rows = []
    for load in loads:
        copies, ranks, totals = np.ones(len(load), int), [[] for _ in range(ep)], np.zeros(ep)
        for _ in range(num_slots - len(load)):
            copies[(load / copies).argmax()] += 1
        for expert in sorted(np.repeat(np.arange(len(load)), copies), key=lambda e: -load[e] / copies[e]):
            rank = min((r for r in range(ep) if len(ranks[r]) < num_slots // ep), key=totals.__getitem__)
            ranks[rank].append(expert)
            totals[rank] += load[expert] / copies[expert]
        rows.append(np.concatenate(ranks))
    return balance.Placement(rows, ep)


def moved(old: balance.Placement, new: balance.Placement) -> float:
    before, after = (one.slot_to_expert.reshape(one.num_layers, one.ep, -1) for one in (old, new))
    return 1 - (after[..., None] == before[..., None, :]).any(-1).mean()


def replay(
    steps: dict[str, np.ndarray], planner: Callable[..., balance.Placement], slots: int, ep: int, even: bool
) -> list[str]:
    def score(placement: balance.Placement, text: str) -> float:
        return np.mean([balance.imbalance(counts, placement, even=even) for counts in np.split(steps[text], 2)[1]])

    loads = {text: np.split(counts, 2)[0].sum(0) for text, counts in steps.items()}
    plans = {text: planner(loads[text], slots, ep) for text in steps}
    cells = [f"{score(plans[text], text):.3f}" for text in steps]
    if pairs := [(plans[a], planner(loads[b], slots, ep, plans[a]), b) for a, b in itertools.permutations(steps, 2)]:
        scores = [score(new, text) for _, new, text in pairs]
        cells += [
            f"{np.mean(scores):.3f}",
            f"{max(scores):.3f}",
            f"{np.mean([moved(*pair[:2]) for pair in pairs]):.0%}",
        ]
    return cells


def count(ids: np.ndarray) -> np.ndarray:
    """From `[..., tokens, layers, k]` to `[..., layers, experts]`."""
    return (ids[..., None] == np.arange(EXPERTS)).sum((-4, -2))


def small_steps(ids: np.ndarray, size: int, draws: int) -> np.ndarray:
    rng, later = np.random.default_rng(size), np.split(ids, 2)[1]
    return np.stack([count(rng.choice(later, size, replace=False)) for _ in range(draws)])


def reads_table(traces: dict[str, np.ndarray]) -> Table:
    def most_read(slots: np.ndarray, ep: int) -> float:
        return (slots > 0).reshape(*slots.shape[:2], ep, -1).sum(3).max(2).mean()

    table = Table("ranks", "text", "split", *(f"{size} tokens" for size in SMALL_STEPS))
    for (ep, slots), (text, ids) in itertools.product(((8, 40), (16, 48)), traces.items()):
        placement = balance.plan(count(np.split(ids, 2)[0]), slots, ep)
        for rule in ("even", "whole"):
            cells = []
            for size in SMALL_STEPS:
                steps = small_steps(ids, size, DRAWS)
                dealt = np.array([balance.split(counts, placement, **{rule: True}) for counts in steps])
                cells.append(f"{most_read(dealt, ep) / most_read(steps, ep):.3f}")
            table.add_row(f"{ep}, {slots} slots", text, rule, *cells)
    return table


def lending_table(steps: dict[str, np.ndarray]) -> Table:
    def figures(totals: jax.Array) -> tuple[jax.Array, ...]:
        plan = plan_loans(totals)
        rows = plan.sizes.sum(1)
        return rows.max() / rows.mean(), plan.loans.sum((0, 2)).max(), plan.loans.sum((1, 2)).max()

    table = Table("ranks", "text", "busiest over mean", "most that a rank borrows", "most that a rank lends")
    for ep, (text, counts) in itertools.product((8, 16), steps.items()):
        imbalance, borrowed, lent = jax.jit(jax.vmap(figures))(counts.reshape(-1, ep, EXPERTS // ep))
        table.add_row(str(ep), text, f"{imbalance.max():.3f}", f"{borrowed.mean():.1f}", f"{lent.mean():.1f}")
    return table


def shared_expert_saving(counts: np.ndarray, tokens: int, ep: int, sizes: tuple[int, int, int]) -> tuple[float, float]:
    """The share of a layer's time that moving the shared expert saves, with the present overlap and without it."""
    (hidden, width, weight_bytes), partition = sizes, Partition(Layout(ep=ep, ranks_per_machine=8))
    read = 3 * hidden * width * weight_bytes / exchange_choice.MEMORY_BYTES_PER_SECOND
    row = 6 * hidden * width / FLOPS_PER_SECOND
    routed = np.where(counts > 0, np.maximum(read, counts * row), 0).reshape(-1, ep, EXPERTS // ep).sum(2)
    load = exchange_choice.Load(-(-tokens // ep), 2 * hidden, 8, EXPERTS, 2 * hidden)
    exchange, shared = exchange_choice.seconds("allgather", partition, load), max(read, load.tokens * row)

    # The least loaded ranks are filled to one level, and each of them reads the weights. Every number of them is tried.
    lightest, takers = np.sort(routed, 1), np.arange(1, ep + 1)
    levels = np.maximum((lightest.cumsum(1) + tokens * row) / takers, lightest + read)
    moved = exchange + np.maximum(routed.max(1), levels.min(1)).mean()
    in_turn = exchange + shared + routed.max(1).mean()
    return 1 - moved / (in_turn - min(shared, exchange / 2)), 1 - moved / in_turn


def shared_expert_table(traces: dict[str, np.ndarray], sizes: tuple[int, ...] = (8, 64, 512, 2048)) -> Table:
    table = Table("ranks", "experts", *(f"{size} tokens" for size in sizes))
    steps = {size: np.concatenate([small_steps(ids, size, 16) for ids in traces.values()]) for size in sizes}
    for ep, (name, expert) in itertools.product((8, 16), EXPERT_SIZES.items()):
        savings = (shared_expert_saving(counts, size, ep, expert) for size, counts in steps.items())
        table.add_row(str(ep), name, *("{:+.1%}, {:+.1%}".format(*pair) for pair in savings))
    return table


def time_planning() -> str:
    first, second = np.random.default_rng(0).lognormal(size=(2, 58, 256))
    previous, times = balance.plan(first, 288, 32), []
    for planner, args in (
        (balance.plan, (first, 288, 32)),
        (balance.plan, (second, 288, 32, previous)),
        (greedy, (first, 288, 32)),
    ):
        start = time.perf_counter()
        planner(*args)
        times.append(time.perf_counter() - start)
    return "58 layers x 256 experts, 288 slots, 32 ranks: plan {:.2f} s, replan {:.2f} s, greedy {:.2f} s".format(
        *times
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces", type=Path)
    parser.add_argument("--record", type=Path, nargs="+", metavar="TEXT_FILE")
    parser.add_argument("--tokens", type=int, default=8192, help="to record from each file; a multiple of 1,024")
    args = parser.parse_args()
    if args.record:
        np.savez_compressed(args.traces, **record(args.record, args.tokens))
    traces = dict(np.load(args.traces))
    steps = {text: count(ids.reshape(-1, STEP, *ids.shape[1:])) for text, ids in traces.items()}
    table = Table("ranks", "planner", *steps, "replanned: mean", "worst", "moved")
    for ep, slots in ((8, 40), (16, 48)):
        rows = {
            "none": (lambda loads, _, ep, *rest: balance.Placement([range(EXPERTS)] * len(loads), ep), True),
            "greedy, even split": (greedy, True),
            "greedy, level split": (greedy, False),
            "moe_jax, even split": (balance.plan, True),
            "moe_jax, level split": (balance.plan, False),
        }
        for name, (planner, even) in rows.items():
            table.add_row(f"{ep}, {slots} slots", name, *replay(steps, planner, slots, ep, even))
    Console(width=120).print(
        table, reads_table(traces), lending_table(steps), shared_expert_table(traces), time_planning()
    )


if __name__ == "__main__":
    main()
