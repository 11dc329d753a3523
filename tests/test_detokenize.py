import itertools

import numpy as np
import pytest

from moe_jax.text.detokenize import Detokenizer


def stream(pieces, stops=(), prompt=(), strip=False):
    """What is sent for each piece, a token of bytes, and then at the end."""
    table = [*prompt, *pieces]

    def decode(ids):
        text = b"".join(table[i] for i in ids).decode(errors="replace")
        return text.removeprefix(" ") if strip else text

    text, sent = Detokenizer(decode, range(len(prompt)), stops), []
    for token in range(len(prompt), len(table)):
        sent.append(text.push(token))
        if text.stopped:
            break
    return [*sent, text.flush()]


def every_split(text):
    data = text.encode()
    for cuts in itertools.product([False, True], repeat=len(data) - 1):
        edges = [0, *(i + 1 for i, cut in enumerate(cuts) if cut), len(data)]
        yield [data[start:end] for start, end in itertools.pairwise(edges)]


def test_characters_split_in_every_way_are_sent_once_and_whole():
    for pieces in every_split("x 界y🙂z"):
        sent = stream(pieces)
        assert "".join(sent) == "x 界y🙂z"
        assert sent[-1] == ""


def test_no_part_of_a_stop_string_is_ever_sent():
    assert stream([b"ab", b"cd", b"ef"], ["bcde"]) == ["a", "", "", ""]


@pytest.mark.parametrize(
    ("stops", "wanted"), [(["y🙂"], "x界"), (["界y🙂", "y"], "x界"), (["yz", "🙂z!"], "x界y🙂z"), (["x"], "")]
)
def test_the_text_does_not_depend_on_where_tokens_end(stops, wanted):
    assert {"".join(stream(pieces, stops)) for pieces in every_split("x界y🙂z")} == {wanted}


def test_held_text_is_released_once_it_cannot_be_a_stop():
    assert stream([b"ab", b"c", b"x", b"b"], ["bcd"]) == ["a", "", "bcx", "", "b"]


def test_a_character_that_is_cut_short_shows_only_at_the_end():
    assert stream([b"a", "界".encode()[:2]]) == ["a", "", "\ufffd"]


def test_spaces_survive_a_tokenizer_that_strips_the_first():
    assert "".join(stream([b" b", b"", b"", b" c", b" ", b" d"], prompt=[b" a"], strip=True)) == " b c  d"


def test_any_bytes_give_the_text_of_the_whole_and_each_token_decodes_only_a_few():
    rng, alphabet = np.random.default_rng(0), [b"", b"a", b"\xff", b"\x80", b"\xe7", b"\x95\x8c\xe7", "\ufffd".encode()]
    for weights in [*np.eye(len(alphabet)), *rng.dirichlet([0.3] * len(alphabet), 60)]:
        tokens, longest = rng.choice(len(alphabet), 200, p=weights).tolist(), 0

        def decode(ids):
            nonlocal longest
            longest = max(longest, len(ids))
            return b"".join(alphabet[i] for i in ids).decode(errors="replace")

        text = Detokenizer(decode, [1], ())
        sent = "".join(map(text.push, tokens)) + text.flush()
        assert longest < 20
        assert sent == decode(tokens)


@pytest.mark.parametrize(
    ("stop", "wanted"),
    [("<end>", "ab"), ("b<end>", "a"), ("<end>a", "ab"), ("a<end>", "aba"), ("end", "aba"), ("ba", "a")],
)
def test_a_stop_string_sees_a_skipped_token_only_if_it_names_it(stop, wanted):
    text, sent = Detokenizer(lambda ids: "".join(["a", "b", ""][i] for i in ids), [], [stop], {2: "<end>"}), ""
    for token in (0, 1, 2, 0):
        sent += "" if text.stopped else text.push(token)
    assert sent + text.flush() == wanted
