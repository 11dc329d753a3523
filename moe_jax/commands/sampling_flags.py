"""`SamplingParams` from flags."""

import argparse
from typing import Any

from moe_jax.engine.params import SamplingParams
from moe_jax.errors import MoEJaxError
from moe_jax.files import as_path, read_text
from moe_jax.files.reading import json_object


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    sampling = parser.add_argument_group("sampling")
    sampling.add_argument("--max-tokens", type=int, metavar="N", help="(until the reply stops or fills the context)")
    sampling.add_argument(
        "--temperature", type=float, metavar="T", help="0 takes the likeliest token (the model's, or 1)"
    )
    sampling.add_argument("--top-k", type=int, metavar="K")
    sampling.add_argument("--top-p", type=float, metavar="P")
    sampling.add_argument("--seed", type=int)
    sampling.add_argument("-n", "--n", type=int, help="samples for each prompt (1)")
    sampling.add_argument("--stop", action="append", metavar="TEXT", help="may be repeated")
    sampling.add_argument(
        "--logprobs", type=int, metavar="N", help="with --json or --output: report the N likeliest too"
    )
    sampling.add_argument("--ignore-eos", action="store_true")
    sampling.add_argument(
        "--keep-special-tokens", dest="skip_special_tokens", action="store_false", help="leave them in the text"
    )
    sampling.add_argument("--min-p", type=float, metavar="P")
    sampling.add_argument("--min-tokens", type=int, metavar="N")
    sampling.add_argument("--repetition-penalty", type=float, metavar="X", help="(1)")
    sampling.add_argument("--presence-penalty", type=float, metavar="X", help="(0)")
    sampling.add_argument("--frequency-penalty", type=float, metavar="X", help="(0)")
    sampling.add_argument("--logit-bias", metavar="JSON", help="""such as '{"5": -100}'""")
    sampling.add_argument("--allowed-token-ids", metavar="IDS", help="such as 1,5,9")
    sampling.add_argument("--prompt-logprobs", type=int, metavar="N", help="as --logprobs, for the prompt's tokens")

    structure = parser.add_argument_group("structured output").add_mutually_exclusive_group()
    structure.add_argument("--json-schema", type=as_path, metavar="FILE")
    structure.add_argument("--regex", metavar="PATTERN")
    structure.add_argument("--choice", action="append", metavar="TEXT", help="may be repeated")
    structure.add_argument("--grammar", type=as_path, metavar="FILE", help="in Lark's syntax or GBNF")
    structure.add_argument("--structured-outputs", metavar="JSON", help="""such as '{"json_object": true}'""")


def sampling_params(args: argparse.Namespace) -> SamplingParams:
    given = {name: value for name in SamplingParams.model_fields if (value := getattr(args, name, None)) is not None}
    if args.logit_bias is not None:
        given["logit_bias"] = json_object(args.logit_bias, "--logit-bias")
    if args.allowed_token_ids is not None:
        given["allowed_token_ids"] = parse_ids(args.allowed_token_ids, "--allowed-token-ids")
    given["structured_outputs"] = _structure(args)
    return SamplingParams(**given)


def parse_ids(text: str, flag: str) -> list[int]:
    try:
        return [int(word) for word in text.strip("[] ").replace(",", " ").split()]
    except ValueError:
        raise MoEJaxError(f"{flag} must be whole numbers such as 1,5,9, not {text!r}.") from None


def _structure(args: argparse.Namespace) -> dict[str, Any] | None:
    if args.json_schema is not None:
        return {"json": json_object(read_text(args.json_schema), str(args.json_schema))}
    if args.grammar is not None:
        return {"grammar": read_text(args.grammar)}
    if args.structured_outputs is not None:
        return json_object(args.structured_outputs, "--structured-outputs")
    return None if args.regex is None and args.choice is None else {"regex": args.regex, "choice": args.choice}
