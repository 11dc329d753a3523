"""Tune a model's kernels ahead of time, with one device and no weights: `moe-jax tune --model kimi-k2.5`."""

from moe_jax.checkpoint.load import storage_format
from moe_jax.checkpoint.skeleton import skeleton
from moe_jax.commands import cli
from moe_jax.commands.config_file import add_engine_flags, engine_options
from moe_jax.commands.flags import add_profile_flag, profiled
from moe_jax.engine.runner.step import buckets
from moe_jax.engine.setup import prepare
from moe_jax.errors import printable
from moe_jax.files import cache_folder
from moe_jax.sharding.layout import as_layout
from moe_jax.sizing.gpus import check_gpu_count
from moe_jax.tune.search import KINDS, tune_model


def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(prog="moe-jax tune", description="Time the ways of running a model's experts.")
    parser.add_argument("--tokens", type=int, nargs="+", metavar="N", help="on each rank (the engine's step sizes)")
    parser.add_argument("--routing", default="random", help=", ".join(KINDS))
    add_engine_flags(parser)
    add_profile_flag(parser)
    args = parser.parse_args(argv)
    options = engine_options(args)
    check_gpu_count(as_layout(options.get("layout")).num_devices)
    setup = prepare(args.model, options)
    format = storage_format(setup.source, setup.loading.quantize, from_shapes=True)
    model = skeleton(setup.source.config, setup.runtime, format, setup.loading.num_slots)
    tokens = args.tokens or sorted(bucket.tokens for bucket in buckets(setup.config))
    with profiled(args.profile):
        tuned, exchanges = tune_model(model, tokens, args.routing, progress=True)
    title = f"Choices are kept in {printable(cache_folder() / 'tuned')}"
    table = cli.table(title, "Backend", "rows received", "settings", "ms", "default's ms")
    for rows, choice, *times in tuned:
        settings = ", ".join(f"{name} {value}" for name, value in choice.settings.items())
        table.add_row(choice.backend, str(rows), settings, *(f"{t * 1e3:.3f}" if t else "kept" for t in times))
    cli.console().print(table)
    if exchanges:
        names = ("allgather", "all_to_all")
        table = cli.table("Exchanges", "Choice", "tokens a rank", *(f"{name}, ms" for name in names))
        for count, exchange, seconds in exchanges:
            cells = (f"{seconds[name] * 1e3:.3f}" if seconds else "kept" for name in names)
            table.add_row(exchange, str(count), *cells)
        cli.console().print(table)
