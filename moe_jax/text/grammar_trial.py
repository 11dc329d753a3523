"""Trying a grammar in a process of its own, with a cap on time, memory and stack.

A small grammar can make llguidance overflow its stack, fill the memory or never return, and a thread survives none of
these. This file is also that process's program, so it imports nothing of the package.
"""

import contextlib
import json
import random
import resource
import signal
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from types import SimpleNamespace

import llguidance

MAX_SECONDS = 2  # Of CPU time.
MAX_BYTES = 2**27
_STACK_BYTES = 2**20  # Half of what the smallest thread has that runs the grammar later.
_WALKS, _STEPS = 16, 1024  # The most texts that are tried, and their bytes in all.
_PUNCTUATION = b'"{}[](),:<>\n'
_CAUSES: dict[int, str] = {
    -signal.SIGPROF: f"it takes more than {MAX_SECONDS} s to compile and try, which is the limit",
    -signal.SIGSEGV: "its rules or references are chained too deeply",
}
# llguidance's forcing reads ahead through all the text that a grammar fixes, which may have no end.
_OPTIONS = '%llguidance {"no_forcing": true}\n'


class GrammarError(ValueError):
    """The grammar cannot be used. The message is llguidance's, or names the limit."""


def start_matcher(tokens: llguidance.LLTokenizer, lark: str, *, effort: int) -> llguidance.LLMatcher:
    """Compile a Lark grammar. `effort` multiplies the limit on one mask's work, which grows with the vocabulary."""
    limits = llguidance.LLParserLimits(
        max_items_in_row=4000, step_max_items=50_000 * effort, step_lexer_fuel=200_000 * effort, verbose_errors=False
    )
    matcher = llguidance.LLMatcher(tokens, f"{lark}\n{_OPTIONS}", log_level=0, limits=limits)
    matcher.compute_bitmask()  # Some faults show only now.
    if matcher.is_error():
        raise GrammarError("no text matches it" if "NoExtension" in matcher.get_error() else matcher.get_error())
    return matcher


def lark_of(grammar: str) -> str:
    """Convert a grammar in Lark or GBNF to Lark."""
    try:
        return llguidance.grammar_from("grammar", grammar)
    except ValueError as error:
        raise GrammarError(str(error)) from None


class Trials:
    """A thread-safe pool of subprocesses that test grammars. They end with this object, or with the program."""

    def __init__(self, vocab_size: int, eos_id: int, control_tokens: Mapping[str, int]) -> None:
        self._command = [sys.executable, "-P", __file__]
        self._vocabulary, self._idle = [vocab_size, eos_id, control_tokens], list[subprocess.Popen[str]]()
        weakref.finalize(self, _end, self._idle)

    def run(self, grammar: str) -> str:
        """Return the grammar in Lark. Raises `GrammarError` if it does not compile, or random texts get stuck."""
        process = self._take()
        try:
            answer = _ask(process, grammar)
        except BaseException:
            _end([process])
            raise
        if not answer:
            status = process.wait()
            _end([process])
            raise GrammarError(_CAUSES.get(status, f"it takes more than {MAX_BYTES >> 20} MiB, which is the limit"))
        self._idle.append(process)
        lark, fault = json.loads(answer)
        if fault:
            raise GrammarError(fault)
        return lark

    def _take(self) -> subprocess.Popen[str]:
        with contextlib.suppress(IndexError):
            while (process := self._idle.pop()).poll() is not None:
                _end([process])
            return process
        pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
        # A new session keeps the terminal's Ctrl-C from reaching the process.
        process = subprocess.Popen(
            self._command, stdin=pipe, stdout=pipe, stderr=nowhere, text=True, start_new_session=True
        )
        if not _ask(process, self._vocabulary):
            _end([process])
            raise RuntimeError(f"The process that tries grammars did not start: {' '.join(self._command)}")
        return process


def _ask(process: subprocess.Popen[str], message: object) -> str:
    """Send a message to the process, and return its answer, which is empty if the process died."""
    assert process.stdin
    assert process.stdout
    print(json.dumps(message), file=process.stdin, flush=True)
    return process.stdout.readline()


def _end(processes: Sequence[subprocess.Popen[str]]) -> None:
    for process in processes:
        with contextlib.suppress(BrokenPipeError), process:
            process.kill()


class _Walker:
    """Writes random texts of a grammar. Its tokens are the model's control tokens, at their ids, and then the bytes."""

    def __init__(self, vocab_size: int, eos_id: int, control_tokens: Mapping[str, int]) -> None:
        self._first_byte, self._eos_id = vocab_size, eos_id
        tokens = [b""] * vocab_size + [bytes([byte]) for byte in range(256)]
        for name, id in control_tokens.items():
            tokens[id] = b"\xff" + name.encode()

        class Bytes(SimpleNamespace):
            def __call__(self, text: bytes) -> list[int]:
                return [vocab_size + byte for byte in text]

        wrapper = llguidance.TokenizerWrapper(Bytes(tokens=tokens, eos_token_id=eos_id, bos_token_id=None))
        self._tokens = llguidance.LLTokenizer(wrapper, slices=[])

    def walk(self, lark: str) -> None:
        start, rng = start_matcher(self._tokens, lark, effort=1), random.Random(0)
        matcher, walks = start.deep_copy(), 1
        for _ in range(_STEPS):
            allowed = int.from_bytes(matcher.compute_bitmask(), "little") & ~(1 << self._eos_id)
            if matcher.is_error():
                error = matcher.get_error()
                raise GrammarError("some texts that it starts cannot be ended" if "NoExtension" in error else error)
            if allowed:
                matcher.consume_token(self._choose(allowed, rng))
            elif (walks := walks + 1) > _WALKS:
                return
            else:
                matcher = start.deep_copy()

    def _choose(self, allowed: int, rng: random.Random) -> int:
        """Punctuation and control tokens are favoured, since they lead out of free text."""
        text, others = allowed >> self._first_byte, allowed & ((1 << self._first_byte) - 1)
        if others and (not text or rng.random() < 0.2):
            return _some_bit(others, rng)
        marks = [byte for byte in _PUNCTUATION if text >> byte & 1]
        return self._first_byte + (rng.choice(marks) if marks and rng.random() < 0.3 else _some_bit(text, rng))


def _some_bit(bits: int, rng: random.Random) -> int:
    """Choose one of the set bits at random, not uniformly, and return its index."""
    lowest = (bits & -bits).bit_length()
    return (bits & ((1 << rng.randint(lowest, bits.bit_length() + 1)) - 1)).bit_length() - 1


def _serve() -> None:
    walker = _Walker(*json.loads(input()))
    for kind, size in {"CORE": 0, "DATA": MAX_BYTES, "STACK": _STACK_BYTES}.items():
        limit = getattr(resource, f"RLIMIT_{kind}")
        resource.setrlimit(limit, (size, resource.getrlimit(limit)[1]))
    print("ready", flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)  # SIGPROF ends the process.
        try:
            walker.walk(lark := lark_of(json.loads(line)))
            answer = [lark, None]
        except GrammarError as error:
            answer = [None, str(error)[:2000]]
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve()
