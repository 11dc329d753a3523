"""Seeded replies in every format, and a stand-in for `AsyncLLM` that writes them, cut into tokens in any way."""

import asyncio
import itertools
import json

from moe_jax.engine.frontend.outputs import Completion, Delta, RequestOutput
from moe_jax.engine.stats import Stats
from moe_jax.text.reply_formats import formats

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
EDIT = {"type": "object", "properties": {"old": TEXT, "line": WHOLE}}
FIELDS = {"text": TEXT, "count": WHOLE, "note": {"type": ["string", "null"]}, "mode": {"enum": ["a", "7"]}}
FIELDS |= {"edits": {"type": "array", "items": EDIT}, "scale": {"type": "number"}, "force": {"type": "boolean"}}
WRITE = {"type": "object", "properties": FIELDS}
SCHEMAS = {"write": WRITE, "now": {"type": "object", "properties": {}}}
_WORDS = [
    "a",
    "b c",
    " ",
    "\n",
    "\t",
    '"',
    "\\",
    "\\n",
    "é",
    "🙂",
    "<b>",
    "</",
    "{",
    "}",
    "[1]",
    ",",
    "7",
    "nul",
    "\x01",
]


def seeded_text(rng):
    return "".join(rng.choices(_WORDS, k=rng.randint(0, 8)))


def seeded_calls(rng, most=2):
    def arguments():
        edits = [{"line": rng.randint(-9, 99), "old": seeded_text(rng)} for _ in range(rng.randint(1, 2))]
        values = {"text": seeded_text(rng), "count": rng.randint(0, 2**62), "mode": rng.choice("a7"), "edits": edits}
        values |= {"note": rng.choice([None, seeded_text(rng)]), "scale": 1.5e-7, "force": rng.random() < 0.5}
        return dict(rng.sample(list(values.items()), rng.randint(1, 4)))

    return [("write", arguments()) if rng.random() < 0.85 else ("now", {}) for _ in range(rng.randint(1, most))]


def written(name, reasoning, content, calls, **style):
    """A reply in a format. Where its arguments are JSON, `style` has the options of `json.dumps`."""
    format, writing = formats()[name], formats()[name].writing
    spelt = [
        {"name": tool, "arguments": json.dumps(arguments, **style) if writing.has_json_arguments else arguments}
        for tool, arguments in calls
    ]
    text = writing.reasoning_begin + reasoning + writing.reasoning_end if reasoning else ""
    if format.has_channels:
        messages = [writing.preamble_begin + content] * bool(content) + [format.write_calls([one]) for one in spelt]
        return text + writing.reasoning_end.join(messages)
    return text + writing.content_begin + content + writing.content_end + (format.write_calls(spelt) if calls else "")


def cut_up(text, rng):
    cuts = sorted(rng.sample(range(len(text) + 1), min(len(text), rng.choice([0, 3, len(text) // 4, len(text)]))))
    return [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]


class ScriptedLLM:
    """Answers each prompt with `script`: texts, each of one token; seconds to be silent for; or an error to raise."""

    is_running = True

    def __init__(self, reader):
        self.reader, self.tokenizer, self.prompts = reader, reader.tokenizer, []
        self.play(["Hi"])

    def play(self, script, format="hermes", finish_reason="stop"):
        self.script, self.format, self.finish_reason = script, format, finish_reason

    def stats(self):
        return Stats()

    def watch_first_tokens(self, observe):
        pass

    def close(self):
        pass

    async def generate(self, prompts):
        return [[delta async for delta in self.stream(prompts)][-1].output]

    async def stream(self, prompts):
        (prompt,), script, is_cut = prompts, self.script, self.finish_reason == "length"
        self.prompts.append(prompt)
        form, name = prompt.reply._replace(format=self.format), str(len(prompt.ids))
        parser, texts = form.parser(name), [step for step in script if isinstance(step, str)]
        for count, step in enumerate(script, 1):
            if isinstance(step, Exception):
                raise step
            if not isinstance(step, str):
                await asyncio.sleep(step)
            elif count < len(script):
                yield Delta(0, 0, step, 5, None, None, **vars(parser.feed(step)))
            else:
                whole = vars(form.parser(name).feed("".join(texts), ends=True, is_cut=is_cut))
                sample = Completion("".join(texts), [5] * len(texts), self.finish_reason, None, **whole)
                output, parts = (
                    RequestOutput(None, prompt.ids, [sample], 4),
                    parser.feed(step, ends=True, is_cut=is_cut),
                )
                yield Delta(0, 0, step, 5, None, self.finish_reason, output, **vars(parts))
