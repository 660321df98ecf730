"""An OpenAI-compatible server on loopback that counts its calls and never repeats a text."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class ModelServer(ThreadingHTTPServer):
    """``name_call(instructions, prompt)`` gives each call the name by which a test counts it or holds it."""

    request_queue_size = 128

    def __init__(self, name_call):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.calls = []
        self.prompts = {}
        """The prompt behind each text that it has answered with."""
        self.misbehave = lambda prompt: None
        """May return a text to answer with, or an HTTP status. A refused request is not counted as a call."""
        self._name_call = name_call
        self._held = set()
        self._changed = threading.Condition()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def hold(self, *names):
        """Keep back the answers to these calls until ``release``."""
        with self._changed:
            self._held.update(names)

    def release(self):
        with self._changed:
            self._held.clear()
            self._changed.notify_all()

    def close(self):
        self.release()
        self.shutdown()
        self.server_close()

    def answer(self, instructions, prompt):
        name = self._name_call(instructions, prompt)
        with self._changed:
            text = self.misbehave(prompt)
            if isinstance(text, int):
                return text
            self.calls.append(name)
            if text is None:
                text = f"<text {len(self.calls)}>"
            self.prompts[text] = prompt
            self._changed.wait_for(lambda: name not in self._held)
        return text


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # Connections stay open, which is what breaks a client that changes event loops.
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):  # Tests kill the callers.
            super().handle()

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        messages = request["messages"]
        instructions = "".join(message["content"] for message in messages if message["role"] == "system")
        prompt = "\n".join(message["content"] for message in messages if message["role"] == "user")
        text = self.server.answer(instructions, prompt)
        if isinstance(text, int):
            return self._send(text, {"error": {"message": "refused"}})
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
        self._send(200, {"id": "1", "object": "chat.completion", "created": 1, "model": "counter", "choices": [choice]})

    def _send(self, status, document):
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Retry-After-Ms", "1")  # Keeps the client's own retries short.
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
