"""A small OpenAI-compatible server on this machine."""

import json
import math
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.training.samples import KEYS


def completion(*steps, model="toy"):
    """Each step maps tokens to probabilities, and its first is the one written."""
    content = []
    for step in steps:
        listed = [{"token": token, "logprob": math.log(p)} for token, p in step.items()]
        content.append(listed[0] | {"top_logprobs": listed})
    message = {"role": "assistant", "content": "".join(entry["token"] for entry in content)}
    return {"model": model, "choices": [{"message": message, "logprobs": {"content": content}}]}


def failure(status, message="no", code=None, **headers):
    return status, {"error": {"message": message, "code": code}}, headers


def beliefs(message):
    """A noisy and overconfident reader of the keys in `tests.training.samples.rows`."""

    def weight(name):
        return math.exp(4 * (KEYS[name] in message) + zlib.crc32(f"{name}{message}".encode()) % 600 / 100)

    asked = [name for name in KEYS if f"apply: {name}" in message]
    weights = {"Yes": weight(asked[0]), "No": math.exp(5)} if asked else {name: weight(name) for name in KEYS}
    return {token: 0.9 * value / sum(weights.values()) for token, value in weights.items()}


def reader(request):
    return completion(beliefs(request["messages"][0]["content"]))


class Mock(ThreadingHTTPServer):
    """`respond` takes a request, and gives a body or (status, body, headers). `requests` holds all that came."""

    request_queue_size = 64

    def __init__(self, respond=reader):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.respond, self.requests = respond, []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def messages(self):
        return [request["messages"][0]["content"] for request in self.requests]

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request |= {"path": self.path, "authorization": self.headers["Authorization"]}
        self.server.requests.append(request)
        reply = self.server.respond(request)
        status, body, headers = reply if isinstance(reply, tuple) else (200, reply, {})
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (
            headers | {"Content_Type": "application/json", "Content_Length": len(content)}
        ).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass
