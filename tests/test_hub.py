"""Models from the hub, through its real client and a mock of it on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants, hf_api

import moe_jax
from moe_jax import MoEJaxError
from moe_jax.checkpoint.reading.gguf import parts
from moe_jax.checkpoint.reading.source import open_source
from moe_jax.checkpoint.reading.tensors import fingerprint, open_tensors
from tests.gguf_files import changed, converted
from tests.helpers import GRANITE, arrays

MODEL, OLD, NEW = "someone/tiny", "a" * 40, "b" * 40
FILES = {name: (GRANITE / name).read_bytes() for name in ("config.json", "model.safetensors")}


def edited(**changes):
    return FILES | {"config.json": json.dumps(json.loads(FILES["config.json"]) | changes).encode()}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, status, body, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if hub.fault == "drop" or (hub.fault == "drop weights" and path.endswith(".safetensors")):
            return None
        if hub.fault == "proxy":
            return self.reply(200, b"<html>Sign in</html>")
        if not (match := re.fullmatch(f"(?:/api/models)?/{MODEL}/(revision|tree|resolve)/([^/]+)/?(.*)", path)):
            return self.reply(404, b"", X_Error_Code="RepoNotFound")
        action, revision, name = match.groups()
        if (files := hub.commits.get(commit := hub.branches.get(revision, revision))) is None:
            return self.reply(404, b"", X_Error_Code="RevisionNotFound")
        ids = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if action == "resolve" and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return self.reply(206, files[name][int(wanted[1]) : int(wanted[2]) + 1])
        if action == "resolve":
            return self.reply(200, files[name], X_Repo_Commit=commit, ETag=ids[name])
        tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": ids[name]} for name in files]
        info = {"id": MODEL, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.reply(200, json.dumps(tree if action == "tree" else info).encode())

    def do_HEAD(self):
        self.do_GET()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.commits, server.branches, server.fault = {OLD: FILES}, {"main": OLD}, None
    server.storage = tmp_path / "models--someone--tiny"
    server.go_offline = lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    endpoint = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    huggingface_hub.close_session()  # The next one reads the proxy's settings afresh.
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
    huggingface_hub.close_session()


def held(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_weights_are_downloaded_only_once_the_options_are_good(hub):
    with pytest.raises(MoEJaxError, match="cannot split"):
        moe_jax.load(MODEL, layout="dtp3")
    assert held(hub.storage / "snapshots" / OLD) == {"config.json"}
    np.testing.assert_equal(arrays(moe_jax.load(MODEL)), arrays(moe_jax.load(GRANITE)))


def test_the_small_files_are_those_that_a_tokenizer_and_an_export_need(hub):
    wanted = {
        "tokenizer_config.json": json.dumps({"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}).encode(),
        "own.py": b"from .helper import f\nraise SystemExit",
        "helper.py": b"from .own import g",
        "additional_chat_templates/tools.jinja": b"t",
        "hf_quant_config.json": json.dumps({"quantization": {"quant_algo": "NVFP4"}}).encode(),
        "LICENSE": b"l",
        "NOTICE.txt": b"n",
    }
    hub.commits[OLD] = FILES | wanted | {"modeling.py": b"m", "original/config.json": b"{}", "figure.png": b"p"}
    assert held(open_source(MODEL).folder) == {"config.json", *wanted}


@pytest.mark.parametrize("fault", ["drop", "proxy"])
def test_a_broken_connection_is_one_line_or_uses_the_cache_with_a_warning(hub, fault, caplog):
    hub.fault = fault
    with pytest.raises(MoEJaxError, match=r"\ACannot get model 'someone/tiny'.*Error.*\Z"):
        open_source(MODEL)
    hub.fault = None
    open_source(MODEL)
    hub.fault = fault
    assert open_source(MODEL).commit == OLD
    assert "Using the cached someone/tiny" in caplog.text


def test_a_connection_that_drops_during_the_weights_is_one_line(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # Between the client's retries.
    hub.fault = "drop weights"
    with pytest.raises(MoEJaxError, match=r"\ACannot get model 'someone/tiny'.*\Z"):
        moe_jax.load(MODEL)


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("someone/absent", None, "Cannot get model 'someone/absent'.*RepositoryNotFound"),
        ("some one/tiny", None, "Cannot get model 'some one/tiny'"),
        (MODEL, "v9", "has no such revision"),
        (MODEL, "", "revision must be a string that names a branch"),
        (MODEL, 3, "revision must be a string that names a branch"),
        (GRANITE, "main", "only for a hub id"),
        ("granite-1b", "main", "only for a hub id"),
    ],
)
def test_a_wrong_name_or_revision_is_refused(hub, name, revision, message):
    with pytest.raises(MoEJaxError, match=message):
        moe_jax.load(name, revision=revision)


def test_what_another_program_cached_loads_offline_without_the_spare_files(hub):
    hub.commits[OLD] = FILES | {"spare.json": b"{}", "LICENSE": b"l"}
    huggingface_hub.snapshot_download(MODEL, allow_patterns=list(FILES))
    hub.go_offline()
    assert open_tensors(open_source(MODEL)).keys() == open_tensors(open_source(GRANITE)).keys()


def test_a_revision_is_followed_online_and_offline(hub):
    hub.commits[NEW], hub.branches["next"] = edited(rms_norm_eps=0.25), NEW
    assert moe_jax.load(MODEL, revision="next").config.norm_eps == 0.25
    assert (open_source(MODEL).commit, open_source(GRANITE).commit) == (OLD, None)
    hub.go_offline()
    assert [open_source(MODEL, revision=one).commit for one in (None, "next", NEW)] == [OLD, NEW, NEW]


def test_weights_are_found_offline_after_reading_a_new_commits_config(hub, caplog):
    open_tensors(open_source(MODEL))
    hub.commits[NEW], hub.branches["main"] = edited(rms_norm_eps=0.25), NEW
    hub.commits["c" * 40], hub.branches["other"] = edited(rms_norm_eps=0.5), "c" * 40
    open_tensors(open_source(MODEL, revision="other"))
    assert open_source(MODEL).commit == NEW
    hub.go_offline()
    assert moe_jax.load(MODEL).config.norm_eps == 1e-5
    assert f"commit {OLD} is used" in caplog.text


def test_a_model_that_is_cut_short_fetches_only_its_shards_even_for_its_fingerprint(hub, tmp_path):
    tensors = safetensors.numpy.load_file(GRANITE / "model.safetensors")
    index = {name: "late.safetensors" if ".layers.1." in name else "early[0].safetensors" for name in tensors}
    hub.commits[OLD] = {
        "config.json": FILES["config.json"],
        "model.safetensors.index.json": json.dumps({"weight_map": index}).encode(),
        **{f: safetensors.numpy.save({n: tensors[n] for n in index if index[n] == f}) for f in set(index.values())},
    }
    model = moe_jax.load(MODEL, num_layers=1)
    np.testing.assert_equal(arrays(model), arrays(moe_jax.load(GRANITE, num_layers=1)))
    assert fingerprint(open_source(MODEL, 1)) == fingerprint(open_source(GRANITE, 1))
    assert "late.safetensors" not in held(model.folder)
    moe_jax.train.add_lora(model, 1, targets="attention")
    moe_jax.train.export_adapter(model, tmp_path / "adapter")
    settings = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["revision"]) == (MODEL, OLD)


def test_a_new_process_that_has_not_imported_the_client_gets_a_model(hub):
    settings = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": "0"}
    settings |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "NO_PROXY": "127.0.0.1"}
    command = [sys.executable, "-m", "moe_jax.fit", "--model", MODEL, "--layout", "single", "--json"]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert (hub.storage / "snapshots" / OLD / "config.json").exists()


@pytest.fixture
def gguf_repository(hub, tmp_path):
    """A repository with a config.json, a vision tower, Mixtral in one file, and Llama in parts in a subfolder."""
    folder = tmp_path / "repository"
    changed("llama", folder / "UD-Q4_K_XL" / "tiny-UD-Q4_K_XL.gguf", split_max_tensors=10)
    files = {f"UD-Q4_K_XL/{path.name}": path.read_bytes() for path in folder.glob("*/*.gguf")}
    files |= {"tiny-Q8_0.gguf": converted("mixtral", folder).read_bytes(), "mmproj-F16.gguf": b"GGUF"}
    hub.commits[OLD] = files | {".gitattributes": b"*.gguf filter=lfs", "config.json": FILES["config.json"]}
    return folder


def downloaded(hub):
    return sorted(path.name for path in hub.storage.glob("snapshots/**/*.gguf"))


def test_only_the_named_gguf_is_downloaded_and_only_for_its_weights(hub, gguf_repository, monkeypatch):
    monkeypatch.setattr(parts, "_FIRST_FETCH", 100)  # So that a header takes several requests.
    source = open_source(f"{MODEL}:ud-q4_k_xl")
    assert source.config == open_source(gguf_repository / "UD-Q4_K_XL").config
    assert (source.commit, downloaded(hub)) == (OLD, [])
    wanted = arrays(moe_jax.load(converted("llama", gguf_repository)))
    np.testing.assert_equal(arrays(moe_jax.load(f"{MODEL}:Q4_K_XL")), wanted)
    assert downloaded(hub) == [f"tiny-UD-Q4_K_XL-0000{number}-of-00003.gguf" for number in (1, 2, 3)]

    hub.commits[NEW], hub.branches["main"] = hub.commits[OLD], NEW
    assert open_source(f"{MODEL}:Q8_0").commit == NEW
    hub.go_offline()
    np.testing.assert_equal(arrays(moe_jax.load(f"{MODEL}:UD-Q4_K_XL")), wanted)
    with pytest.raises(MoEJaxError, match="did not supply it"):
        moe_jax.load(f"{MODEL}:Q8_0")


def test_a_repository_of_ggufs_lists_its_choices_or_gives_its_only_one(hub, gguf_repository):
    for name in (MODEL, f"{MODEL}:Q4_K"):
        with pytest.raises(MoEJaxError, match=f"Name one as in '{MODEL}:UD-Q4_K_XL': UD-Q4_K_XL, Q8_0\\.$"):
            open_source(name)
    hub.commits[NEW] = {name: data for name, data in hub.commits[OLD].items() if "/" not in name}
    assert open_source(MODEL, revision=NEW).fields["model_type"] == "mixtral"


def test_a_gguf_that_is_cut_off_is_refused_before_it_is_downloaded(hub, gguf_repository):
    hub.commits[OLD]["tiny-Q8_0.gguf"] = hub.commits[OLD]["tiny-Q8_0.gguf"][:-1000]
    with pytest.raises(MoEJaxError, match=f"^{MODEL}/tiny-Q8_0.gguf: The file is cut off"):
        moe_jax.load(f"{MODEL}:Q8_0")
    assert downloaded(hub) == []
