"""Run a prefill instance for `generate --prefill-address`: `moe-jax prefill --model NAME --port 8500`."""

import contextlib

from moe_jax.commands.common import cli, config_file, flags
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.disaggregation.prefill import PrefillInstance
from moe_jax.engine.disaggregation.remote import serve
from moe_jax.engine.setup import prefill_options, prepare
from moe_jax.engine.stats import Clock
from moe_jax.errors import MoEJaxError
from moe_jax.sharding import hosts


def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(prog="moe-jax prefill", description="Compute prompts for a decode instance, until interrupted.")
    parser.add_argument("--port", type=int, default=8500, help="0 takes any free one (8500)")
    parser.add_argument("--instance", type=int, default=0, metavar="N", help="among --config's prefill instances (0)")
    config_file.add_engine_flags(parser)
    flags.add_profile_flag(parser)
    flags.add_host_flags(parser)
    args = parser.parse_args(argv)
    options = config_file.config_options(args)
    instances = prefill_options(options, EngineConfig(disaggregation=options.get("disaggregation"))) or [options]
    if not 0 <= args.instance < len(instances):
        raise MoEJaxError(f"--instance must be from 0 to {len(instances) - 1}, not {args.instance}.")
    options = {"progress": True} | config_file.with_flags(instances[args.instance], args) | {"disaggregation": None}
    setup = prepare(args.model, options)
    flags.provide_devices(setup.num_devices, args)
    setup = setup.with_gpu_sizes()
    with hosts.refusing_together():
        reader, description = setup.reader(), setup.description()

    with contextlib.ExitStack() as stack:

        def start() -> PrefillInstance:
            instance = PrefillInstance(setup, Clock(), reader, serves=True)
            cli.logger.info(flags.describe_devices(setup.runtime))
            stack.enter_context(flags.profiled(args.profile))
            return instance

        serve(start, description, args.bind, args.port, lambda port: print(f"{args.bind}:{port}", flush=True))
