"""Serve OpenAI's and Anthropic's APIs: `moe-jax serve --model ibm-granite/granite-3.1-1b-a400m-instruct`."""

import argparse
import contextlib
import importlib.util
import ipaddress
import os
import re
import secrets
import socket
import sys
from typing import Any

import jax

from moe_jax.commands.common import cli, config_file, flags
from moe_jax.engine.config import in_bytes
from moe_jax.engine.frontend.async_llm import AsyncLLM
from moe_jax.engine.setup import prepare
from moe_jax.errors import MoEJaxError, check_count
from moe_jax.sharding import hosts

KEY_VARIABLE = "MOE_JAX_API_KEY"


def _parser() -> cli.Parser:
    parser = cli.Parser(
        prog="moe-jax serve", description="Serve a model by OpenAI's and Anthropic's APIs, until SIGTERM."
    )
    group = parser.add_argument_group("server")
    group.add_argument("--host", default="127.0.0.1", help="where clients connect (127.0.0.1)")
    group.add_argument("--port", type=int, default=8000, help="0 takes any free one (8000)")
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    keys = group.add_mutually_exclusive_group()
    keys.add_argument("--api-key", metavar="KEY", help=f"each has its own cached prefixes (${KEY_VARIABLE})", **several)
    keys.add_argument("--no-api-key", action="store_true", help="serve everyone; otherwise, off loopback a key is made")
    group.add_argument("--allowed-origins", metavar="URL", help="web pages that may call it, or *", **several)
    group.add_argument("--allowed-hosts", metavar="NAME", help="with no key: names that it answers to, or *", **several)
    group.add_argument("--served-model-name", metavar="NAME", help="what clients call the model (--model)")
    group.add_argument("--max-body-size", type=_size, default=2**24, metavar="SIZE", help="of a request (16MiB)")
    group.add_argument("--max-requests", type=int, metavar="N", help="samples running and waiting (1024, or 4 batches)")
    flags.add_chat_flags(parser)
    config_file.add_engine_flags(parser)
    config_file.add_print_flag(parser)
    flags.add_host_flags(parser)
    return parser


def _size(text: str) -> int:
    try:
        return in_bytes(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"write a size such as 16MiB, not {text!r}") from None


def _check_flags(args: argparse.Namespace) -> None:
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn", "prometheus_client"))):
        raise MoEJaxError('Serving needs the serve extra. In a clone: pip install ".[serve]"')
    check_count("--max-body-size", args.max_body_size)
    if args.max_requests is not None:
        check_count("--max-requests", args.max_requests)
    if any(not key or key != key.strip() for key in args.api_key or ()):
        raise MoEJaxError(f"A key of --api-key or {KEY_VARIABLE} is empty, or has spaces around it.")
    for origin in args.allowed_origins or ():
        if not re.fullmatch(r"\*|[-+.\w]+://[^/\s]+/?", origin):
            raise MoEJaxError(f"--allowed-origins takes addresses such as http://localhost:3000, not {origin!r}.")


def _access(args: argparse.Namespace, address: str) -> tuple[list[str], list[str], list[str]]:
    """Return the API keys, allowed origins and host names of a server that listens at this address."""
    keys = args.api_key or []
    if not (keys or args.no_api_key or ipaddress.ip_address(address).is_loopback):
        keys = [secrets.token_urlsafe(24)]
        note = f"Others can reach {address}, so requests need this key. --api-key sets one that lasts."
        print(f"{note}\n{KEY_VARIABLE}={keys[0]}", file=sys.stderr, flush=True)
    origins = [origin.lower().removesuffix("/") for origin in args.allowed_origins or ()]
    return keys, origins, [name.lower() for name in (args.host, socket.gethostname(), *(args.allowed_hosts or ()))]


def main(argv: list[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    if args.api_key is None and not args.no_api_key and KEY_VARIABLE in os.environ:
        args.api_key = os.environ[KEY_VARIABLE].split("\n")
    _check_flags(args)
    from moe_jax.server import app, guard

    setup = prepare(args.model, config_file.engine_options(args))
    if args.print_config:
        config_file.print_config(setup.with_gpu_sizes(), args)
        return
    flags.provide_devices(setup.num_devices, args)
    setup = setup.with_gpu_sizes()
    with contextlib.ExitStack() as stack:
        with hosts.refusing_together():
            reader = setup.reader(flags.template_kwargs(args))
            listener = None if jax.process_index() else stack.enter_context(app.reserve(args.host, args.port))
        llm = stack.enter_context(AsyncLLM.from_setup(setup, reader, serves=True))
        cli.logger.info(flags.describe_devices(setup.runtime))
        stack.enter_context(cli.deferred_sigterm())  # The first host finishes its requests, and then stops the others.
        if listener is None:
            llm.follow()
            return
        host, port = listener.getsockname()[:2]
        batches = 4 * llm.config.max_batch_size * setup.runtime.partition.size("tokens")
        limits = args.max_body_size, args.max_requests or max(1024, batches)
        settings = app.ServerSettings(args.served_model_name or args.model, guard.Access(*_access(args, host)), *limits)
        server = app.Server(app.make_app(llm, settings), llm)
        listener.listen()
        print(f"http://{f'[{host}]' if ':' in host else host}:{port}/v1", flush=True)
        server.run([listener])
        if not llm.is_running:
            print("error: The engine has failed, so the server stops.", file=sys.stderr, flush=True)
            os._exit(1)  # A normal exit could wait for a host that is lost.
