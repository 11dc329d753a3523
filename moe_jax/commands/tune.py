"""Time a model's kernels ahead of their use, with no weights: `moe-jax tune --model kimi-k2.5`."""

import jax

from moe_jax import tune
from moe_jax.checkpoint.load import storage_format
from moe_jax.checkpoint.skeleton import place, skeleton
from moe_jax.commands.common import cli
from moe_jax.commands.common.config_file import add_engine_flags, engine_options
from moe_jax.commands.common.flags import add_profile_flag, profiled
from moe_jax.engine.runner.step import buckets, lower_step
from moe_jax.engine.setup import prepare
from moe_jax.errors import printable
from moe_jax.files import cache_folder
from moe_jax.kernels.grouped_matmul.workload import ROUTINGS
from moe_jax.kernels.ranking import without_a_limit
from moe_jax.progress import track
from moe_jax.sharding.layout import as_layout
from moe_jax.sizing.gpus import check_gpu_count
from moe_jax.tune.search import TimedExchange, tune_model


def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(prog="moe-jax tune", description="Time the ways of running a model, and keep the fastest.")
    parser.add_argument(
        "--tokens",
        type=int,
        nargs="+",
        metavar="N",
        help="on each rank; tune only the experts and the exchange",
    )
    parser.add_argument("--routing", default="random", help=", ".join(ROUTINGS))
    add_engine_flags(parser)
    add_profile_flag(parser)
    args = parser.parse_args(argv)
    options = engine_options(args)
    check_gpu_count(as_layout(options.get("layout")).num_devices)
    setup = prepare(args.model, options)
    format = storage_format(setup.source, setup.loading.quantize, from_shapes=True)
    model = skeleton(setup.source.config, setup.runtime, format, setup.loading.num_slots)
    steps = buckets(setup.config, on_gpu=jax.default_backend() == "gpu")
    tokens = args.tokens or sorted(bucket.tokens for bucket in steps)
    with profiled(args.profile), without_a_limit():
        if not args.tokens and setup.runtime.layout.num_devices <= jax.device_count():
            placed = place(model)
            for bucket in track(steps, "Timing", True):
                lower_step(placed, setup.config, bucket)  # Tracing a step times its operations.
        tuned, exchanges, lending = tune_model(model, tokens, args.routing, progress=True)
    if tune.choices():
        _print_choices()
    title = f"Choices are kept in {printable(cache_folder() / 'tuned')}"
    table = cli.table(title, "Backend", "rows received", "settings", "ms", "default's ms")
    for rows, choice, *times in tuned:
        settings = ", ".join(f"{name} {value}" for name, value in choice.settings.items())
        table.add_row(choice.backend, str(rows), settings, *(f"{t * 1e3:.3f}" if t else "kept" for t in times))
    cli.console().print(table)
    _print_exchanges("Exchanges, for one chunk", exchanges)
    _print_exchanges("Lending, for a whole layer under skewed routing", lending)


def _print_exchanges(title: str, results: list[TimedExchange]) -> None:
    if results:
        table = cli.table(title, "Choice", "tokens a rank", "ms")
        for count, exchange, seconds in results:
            times = ", ".join(f"{name} {time * 1e3:.3f}" for name, time in sorted(seconds.items()))
            table.add_row(exchange, str(count), times or "kept")
        cli.console().print(table)


def _print_choices() -> None:
    table = cli.table("Each operation's backend", "Workload", "backend", "microseconds")
    for choice in tune.choices():
        times = [f"{name} {seconds * 1e6:,.1f}" for name, seconds in choice.seconds.items()]
        times += [f"{name} is left out: {fault}" for name, fault in choice.faults.items()]
        table.add_row(choice.name, choice.backend, "\n".join(times))
    table.columns[0].overflow = "fold"
    cli.console().print(table)
    print(f"\nTo pin these:\n--kernels {tune.pinned()}")
