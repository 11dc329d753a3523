"""Reading and writing users' files, and the messages about them."""

import os
import stat
from pathlib import Path

import pytest

from moe_jax import MoEJaxError, SamplingParams, files


@pytest.fixture
def saved(tmp_path):
    def saved(text):
        (tmp_path / "file").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "file"

    return saved


def test_no_break_spaces_in_yaml_are_spaces_except_inside_a_value(saved):
    text = "a:~1~~# one\nb~:\n~~c:~[2,~3]~\n~~d:~x~y\n~\ne:\n-~'z:~'".replace("~", "\xa0")
    assert files.read_yaml(saved(text)) == {"a": 1, "b": {"c": [2, 3], "d": "x\xa0y"}, "e": ["z:\xa0"]}


def test_a_point_that_may_part_thousands_is_refused_only_in_a_whole_number(saved):
    assert SamplingParams(**files.read_yaml(saved("temperature: 1.000\nmax_tokens: 8.0"))).max_tokens == 8
    with pytest.raises(MoEJaxError, match="Invalid max_tokens '8.000': the point may part thousands"):
        SamplingParams(**files.read_yaml(saved("max_tokens: 8.000")))


def test_yaml_means_what_version_1_2_says(saved):
    text = "a: 0512\nb: 1e9\nc: no\nd: 2025-13-01\ne: 1:30\nf: &f {g: true}\nh: {<<: *f, i: ~}"
    merged = {"f": {"g": True}, "h": {"g": True, "i": None}}
    assert files.read_yaml(saved(text)) == {"a": 512, "b": 10**9, "c": "no", "d": "2025-13-01", "e": "1:30"} | merged


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        pytest.param(files.read_yaml, "a: " + "[" * 2000 + "]" * 2000, "more than 64 levels", id="deep YAML"),
        pytest.param(files.read_json, '{"a":' + "[" * 10**5 + "]" * 10**5 + "}", "more than 64 levels", id="deep JSON"),
        pytest.param(files.read_json, '{"a":' + "1" * 5000 + "}", "not valid JSON", id="long number"),
        pytest.param(files.read_text, b"a\n" * 10**5 + b"\xe9", r"not UTF-8 text \(line 100001\)", id="late byte"),
        (files.read_yaml, "a: &a [*a]", "more than 64 levels"),
        (files.read_yaml, "a: &a {b: 1}\nc: {<<: *a, d: 1, d: 2}", "line 2.*'d' is given twice"),
        (files.read_yaml, "a: !!int x", "not valid YAML"),
        (files.read_yaml, "a: !!python/name:os.getcwd", "not valid YAML"),
        (files.read_text, "a".encode("utf-16-le"), "not UTF-8 text"),
    ],
)
def test_files_beyond_the_limits_are_refused(saved, read, text, message):
    with pytest.raises(MoEJaxError, match=message):
        read(saved(text))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_lines_do_not_depend_on_where_the_pieces_of_a_file_end(saved, encoding):
    lines = ["界🙂" * 30_000, *(["é"] * 70_000)]
    assert list(files.read_lines(saved("\r\n".join(lines).encode(encoding)))) == list(enumerate(lines, 1))


def test_a_links_target_is_written_and_keeps_its_mode(tmp_path, saved):
    saved("old").chmod(0o640)
    (tmp_path / "link").symlink_to("file")
    files.write_atomically(tmp_path / "link", b"new")
    assert ((tmp_path / "file").read_text(), stat.S_IMODE((tmp_path / "file").stat().st_mode)) == ("new", 0o640)
    assert sorted(os.listdir(tmp_path)) == ["file", "link"]


def test_a_pipe_and_an_open_descriptor_are_written_to_and_not_replaced(tmp_path, saved):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        files.write_atomically(tmp_path / "pipe", b"new")
        assert reader.read() == b"new"
    with open(saved("old "), "ab") as log:
        files.write_atomically(Path(f"/dev/fd/{log.fileno()}"), b"new")
    assert (tmp_path / "file").read_text() == "old new"


def test_a_full_disk_leaves_what_was_there(tmp_path, saved, full_disk):
    path = saved("old")
    with full_disk(10), pytest.raises(MoEJaxError, match="Cannot write .*file: File too large"):
        files.write_atomically(path, b"x" * 11)
    assert (os.listdir(tmp_path), path.read_text()) == (["file"], "old")


@pytest.mark.parametrize("name", ["gs://bucket/run", Path("s3://bucket"), "", "a\0", 5])
def test_what_is_not_a_local_path_is_refused(name):
    with pytest.raises(MoEJaxError):
        files.as_path(name)


def test_a_message_is_one_short_line_whatever_it_quotes():
    message = str(MoEJaxError("Bad\n\x1b[2J" + "x" * 10**6 + ". Do this."))
    assert (message[:12], message[-10:], len(message) < 1500) == ("Bad\\n\\x1b[2J", ". Do this.", True)


def test_a_copy_of_options_is_checked_like_the_original():
    assert SamplingParams(n=2).model_copy(update={"stop": "a"}) == SamplingParams(n=2, stop=["a"])
    for update in ({"temperature": -1}, {"max_token": 3}):
        with pytest.raises(MoEJaxError, match=next(iter(update))):
            SamplingParams().model_copy(update=update)
