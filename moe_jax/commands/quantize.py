"""Write a model with packed weights: `moe-jax quantize --model NAME --quantize int4-all --output FOLDER`."""

import time

from moe_jax.checkpoint.load import LoadOptions
from moe_jax.checkpoint.quantizing import OPTIONS, quantize
from moe_jax.commands.common import cli, flags
from moe_jax.errors import printable
from moe_jax.files import as_path

_FLAGS = {"quantize", "calibration", *OPTIONS}


def main(argv: list[str] | None = None) -> None:
    description = "Quantise a checkpoint a layer at a time, by default to int4-all, in compressed-tensors' layout."
    parser = cli.Parser(prog="moe-jax quantize", description=description)
    parser.add_argument("--output", required=True, type=as_path, metavar="FOLDER", help="a new folder")
    flags.add_model_flags(parser, without=LoadOptions.model_fields.keys() - _FLAGS)
    args, start = parser.parse_args(argv), time.monotonic()
    quantize(args.model, args.output, **flags.given(args, _FLAGS))
    size = sum(path.stat().st_size for path in args.output.glob("*.safetensors"))
    seconds = time.monotonic() - start
    cli.logger.info("Wrote %s MB of weights to %s in %.0f s.", f"{size / 1e6:,.1f}", printable(args.output), seconds)


if __name__ == "__main__":
    cli.run(main)
