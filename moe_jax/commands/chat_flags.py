"""The flags that say how conversations are rendered."""

import argparse
import datetime

from moe_jax.files import as_path, read_text
from moe_jax.files.reading import json_object
from moe_jax.text.chat import ChatReader
from moe_jax.text.tokenizer import Tokenizer


def add_chat_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("chat")
    group.add_argument(
        "--chat-template", type=as_path, metavar="FILE", help="a Jinja template, in place of the model's"
    )
    group.add_argument(
        "--chat-template-kwargs", metavar="JSON", help="""its arguments, such as '{"enable_thinking": false}'"""
    )


def chat_reader(tokenizer: Tokenizer, args: argparse.Namespace, date: datetime.date | None) -> ChatReader:
    arguments = json_object(args.chat_template_kwargs or "{}", "--chat-template-kwargs")
    if args.chat_template:
        arguments["chat_template"] = read_text(args.chat_template)
    return ChatReader(tokenizer, arguments, date)
