"""Talk to a model in the terminal: `moe-jax chat --model ibm-granite/granite-3.1-1b-a400m-instruct`."""

import contextlib
import logging
import sys
from collections.abc import Iterator

from moe_jax.commands.common import cli, config_file, flags
from moe_jax.engine.frontend.llm import LLM
from moe_jax.engine.frontend.params import SamplingParams
from moe_jax.engine.frontend.prompts import with_system
from moe_jax.engine.setup import prepare
from moe_jax.errors import MoEJaxError
from moe_jax.files import read_lines

_HELP = "/clear starts a new conversation. Ctrl-C stops a reply. /exit or Ctrl-D leaves."


def _parser() -> cli.Parser:
    parser = cli.Parser(prog="moe-jax chat", description=f"Talk to a model. Each line is a turn. {_HELP}")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    flags.add_chat_flags(parser)
    config_file.add_engine_flags(parser)
    flags.add_sampling_flags(parser, without=("n", "logprobs", "prompt_logprobs", "routed_experts"))
    return parser


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  # With it, `input` has line editing and a history.
    print(_HELP, file=sys.stderr)
    while True:
        try:
            with contextlib.redirect_stdout(sys.__stdout__):  # `input` edits lines only on the original stdout.
                line = input(">>> ")
        except KeyboardInterrupt:
            print(file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return
        else:
            yield line


def _reply(llm: LLM, messages: list[dict[str, str]], params: SamplingParams) -> dict[str, str]:
    """Print the reply as it comes, with its reasoning on stderr, and return it as a message."""
    reasoning = content = ""
    for delta in llm.stream_chat(messages, params):
        print(delta.reasoning, end="", file=sys.stderr, flush=True)
        if reasoning and delta.content and not content:
            print("\n", file=sys.stderr)
        print(delta.content, end="", flush=True)
        reasoning, content = reasoning + delta.reasoning, content + delta.content
    print("\n", flush=True)
    if delta.finish_reason == "length":
        cli.logger.warning("The reply was cut short, by --max-tokens or by the end of the context.")
    return {"role": "assistant", "content": content} | ({"reasoning": reasoning} if reasoning else {})


def main(argv: list[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    params, setup = flags.sampling_params(args), prepare(args.model, config_file.engine_options(args))
    flags.provide_devices(setup.num_devices)
    setup = setup.with_gpu_sizes()
    reader = setup.reader(flags.template_kwargs(args))
    reader.turns(["Hello"], params, args.system)  # A model that cannot chat is refused before its weights are read.
    is_typed = sys.stdin.isatty()
    with LLM.from_setup(setup, reader) as llm:
        cli.logger.info(flags.describe_devices(setup.runtime))
        logging.getLogger("moe_jax.engine").setLevel(logging.WARNING)  # A note would land in the middle of a reply.
        history: list[dict[str, str]] = []
        for line in _typed_lines() if is_typed else (line for _, line in read_lines(None)):
            match line.strip():
                case "/exit":
                    break
                case "/clear":
                    history = []
                case "/help":
                    print(_HELP, file=sys.stderr)
                case text if text:
                    asked = [*history, {"role": "user", "content": line}]
                    try:
                        history = [*asked, _reply(llm, with_system(asked, args.system), params)]
                    except (KeyboardInterrupt, MoEJaxError) as error:
                        if not is_typed:
                            raise
                        print(f"\n{str(error) or 'Stopped.'} This turn is left out.", file=sys.stderr)


if __name__ == "__main__":
    cli.run(main)
