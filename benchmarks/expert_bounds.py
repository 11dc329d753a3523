"""One GPU's share of an expert layer: what our kernels must move and compute, beside the best peer's measured time.

    python benchmarks/expert_bounds.py

It needs no GPU, and measures nothing. A bound is each kernel's bytes at an H100's published bandwidth, or its
arithmetic at the published rate if that takes longer, summed over the kernels.
"""

from moe_jax.gpu_check.pieces import TOKENS, published_rows


def main() -> None:
    print("| Model | Tokens | Gate and up: MB, GFLOP | Down: MB, GFLOP | Moving rows: MB | Bound, µs | Best peer, µs |")
    print("|---" * 7 + "|")
    for row in published_rows():
        name = f"{row.model}, {row.format}, `ep` {row.ep}" if row.tokens == TOKENS[0] else ""
        *matmuls, moves = row.costs().values()
        cells = [f"{cost.bytes / 1e6:,.0f}, {cost.flops / 1e9:,.1f}" for cost in matmuls]
        times = f"{row.bound_microseconds():,.0f} | {row.peer_microseconds:,.0f}"
        print(f"| {name} | {row.tokens:,} | {' | '.join(cells)} | {moves.bytes / 1e6:,.1f} | {times} |")


if __name__ == "__main__":
    main()
