"""An OpenAI-style server on loopback, which judges as a test wants."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def data_of(body):
    """The object that a request shows the judge."""
    return json.JSONDecoder().raw_decode(body["messages"][-1]["content"])[0]


def last_replies(body):
    return [attempt["messages"][-1]["content"] for attempt in data_of(body)["attempts"]]


def by_digits(body):
    return [min(10, 2 * sum(map(str.isdigit, text))) for text in last_replies(body)]


def by_place(body):
    return [max(0, 9 - 3 * place) for place in range(len(last_replies(body)))]


def is_trial(body):
    return "Say hello." in str(data_of(body)["task"])


class FakeJudge:
    """`answer(body)` gives a list of scores, the reply's text, or (status, text, headers)."""

    def __init__(self):
        self.answer, self.requests, self.headers, self.url = by_digits, [], [], ""

    @property
    def settings(self):
        return {"judge_url": self.url, "judge_model": "wise"}

    @property
    def asked(self):
        return [body for body in self.requests if not is_trial(body)]

    def respond(self, body):
        found = self.answer(body)
        if isinstance(found, list):
            ids = [attempt["id"] for attempt in data_of(body)["attempts"]]
            found = json.dumps(dict(zip(ids, found, strict=True)))
        if isinstance(found, str):
            choice = {"message": {"role": "assistant", "content": found}, "finish_reason": "stop"}
            found = 200, json.dumps({"choices": [choice]}), {}
        return found


@contextmanager
def serving():
    judge = FakeJudge()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            judge.requests.append(body)
            judge.headers.append(dict(self.headers))
            is_known = self.path == "/v1/chat/completions"
            status, text, headers = judge.respond(body) if is_known else (404, "Not Found", {})
            with suppress(OSError):  # the client may have given up
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(text.encode())}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(text.encode())

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        judge.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield judge
        finally:
            server.shutdown()
