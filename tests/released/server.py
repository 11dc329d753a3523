"""What `python -m moe_jax.serve` answers on each documented route.

`python -m tests.released.server > tests/released/VERSION/server.json` records it for a release.
"""

import contextlib
import json
import subprocess
import sys
import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.helpers import GRANITE

FLAGS = "--dtype float32 --served-model-name tiny --host 127.0.0.1 --port 0 --max-batch-size 1 --max-num-tokens 32"
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0, "max_tokens": 4}
# A request with a body is a POST.
REQUESTS = [
    ("/v1/chat/completions", CHAT | {"logprobs": True, "top_logprobs": 1, "return_token_ids": True}),
    ("/v1/completions", {"prompt": "A river", "temperature": 0, "max_tokens": 2, "echo": True, "logprobs": 1}),
    ("/v1/completions", {"prompt": "A river", "temperature": -1}),
    ("/v1/models", None),
    ("/tokenize", {"prompt": "A river"}),
    ("/detokenize", {"tokens": [40, 41, 42]}),
    ("/health", None),
    ("/metrics", None),
]


@contextlib.contextmanager
def serving():
    """The address of a server of the tiny Granite."""
    command = [sys.executable, "-m", "moe_jax.serve", f"--model={GRANITE}", *FLAGS.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip().removesuffix("/v1")
        finally:
            server.terminate()


def ask(address, route, body):
    """The status and the reply. Of the metrics it keeps each one's name and type."""
    request = urllib.request.Request(address + route, body and json.dumps(body).encode())
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        text = response.read().decode()
    if route == "/metrics":
        reply = {family.name: family.type for family in text_string_to_metric_families(text)}
    else:
        reply = json.loads(text or "null")
    return {"route": route, "body": body, "status": response.status, "reply": reply}


if __name__ == "__main__":
    with serving() as address:
        print("[", ",\n".join(json.dumps(ask(address, *request)) for request in REQUESTS), "]", sep="\n")
