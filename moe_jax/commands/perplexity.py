"""Score a model on a text: `moe-jax perplexity --model NAME --quantize int4-all --data book.txt --against NAME`."""

import dataclasses
import json

from moe_jax.checkpoint.load import LoadOptions
from moe_jax.commands.common import cli, flags
from moe_jax.evaluation import WINDOW, perplexity
from moe_jax.files import as_path
from moe_jax.sharding.layout import as_layout

_LINES = {
    "tokens": "tokens scored           {:,}",
    "perplexity": "perplexity              {:.4f}",
    "reference_perplexity": "reference's perplexity  {:.4f}",
    "kl_divergence": "KL divergence           {:.5f}",
    "top_1_agreement": "same top token          {:.2%}",
}


def main(argv: list[str] | None = None) -> None:
    description = "Give a model's perplexity on a text, and how far its predictions are from another model's."
    parser = cli.Parser(prog="moe-jax perplexity", description=description)
    parser.add_argument("--data", required=True, type=as_path, metavar="FILE", help="text, or rows as for finetune")
    parser.add_argument("--against", metavar="MODEL", help="the reference, which --quantize and --adapter leave alone")
    parser.add_argument("--seq-len", type=int, metavar="N", help=f"the tokens in a window ({WINDOW})")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="read only this many")
    parser.add_argument("--second-half", action="store_true", help="score only that of each window, as llama.cpp does")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    flags.add_model_flags(parser)
    args = parser.parse_args(argv)
    flags.provide_devices(as_layout(args.layout).num_devices)
    options = flags.given(args, {"against", "seq_len", "max_tokens", "second_half", *LoadOptions.model_fields})
    scores = dataclasses.asdict(perplexity(args.model, args.data, progress=True, **options))
    if args.json:
        print(json.dumps(scores, indent=1))
    else:
        print("\n".join(line.format(scores[name]) for name, line in _LINES.items() if scores[name] is not None))


if __name__ == "__main__":
    cli.run(main)
