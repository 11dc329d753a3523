"""`moe-jax` and `python -m moe_jax`: list the commands, or run one."""

import runpy
import sys

from moe_jax import __version__
from moe_jax.errors import suggest

# Each command's module, and what it does. Only the one that is run is imported.
COMMANDS = {
    "generate": ("generate", "Answer prompts, or run a batch job"),
    "chat": ("commands.chat", "Talk to a model in the terminal"),
    "serve": ("serve", "Serve a model by OpenAI's and Anthropic's APIs"),
    "prefill": ("prefill", "Compute prompts for a decode instance in another process"),
    "finetune": ("finetune", "Train a model on your data, with LoRA or in full"),
    "quantize": ("commands.quantize", "Write a model with its weights in 4 or 8 bits"),
    "perplexity": ("commands.perplexity", "Score a model on a text, or against another model"),
    "fit": ("fit", "Work out whether a model fits, with no GPU and no weights"),
    "balance": ("balance", "Report the experts' loads, or plan their placement"),
    "tune": ("tune", "Choose the fastest kernels for a model"),
    "bench": ("bench", "Time one MoE layer"),
    "check-gpu": ("check_gpu", "Check and time the kernels on this machine's GPU"),
}


def main() -> None:
    name = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if name in COMMANDS:
        runpy.run_module(f"moe_jax.{COMMANDS[name][0]}", run_name="__main__")
    elif name == "--version":
        print(f"moe-jax {__version__}")
    elif name in ("-h", "--help"):
        print("usage: moe-jax COMMAND [flags]\n")
        for command, (_, summary) in COMMANDS.items():
            print(f"  {command:12}{summary}")
        print("\nmoe-jax COMMAND --help lists a command's flags.")
    else:
        print(f"error: Unknown command {name!r}. {suggest(name, COMMANDS)}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
