"""A web server on loopback that takes the notifications of Apprise's json:// addresses."""

import http.server
import json
import os
import threading

from nbexec.testing.gate import until


class Listener:
    """It answers a path that starts with /slow once it is closed, and one in `refusing` with an error."""

    def __init__(self):
        self.secret = os.urandom(8).hex()
        self.got, self.refusing, self._closed = [], set(), threading.Event()
        listener = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                sent = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                topic = self.path.split("/")[1]
                if not (is_refused := topic in listener.refusing):
                    listener.got.append((topic, sent["title"].removeprefix("nbexec: "), sent["message"]))
                if topic == "slow":
                    listener._closed.wait()
                    return
                self.send_response(503 if is_refused else 200)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def address(self, topic="main"):
        return f"json://127.0.0.1:{self._server.server_port}/{topic}/{self.secret}"

    def titles(self, topic="main"):
        return sorted(title for each, title, _ in self.got if each == topic)

    def body(self, name):
        return until(
            lambda: next((body for _, title, body in self.got if title.startswith(f"{name}: ")), None),
            f"the notification of {name}",
        )
