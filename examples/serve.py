"""An ONNX model behind HTTP, with only the standard library.

    python examples/serve.py model.onnx --port 8000
    curl localhost:8000/run -d '{"x": [[1, 2, 3]]}'
    curl localhost:8000/statistics

The model is compiled once, before the port opens. Requests of any size then run side by side, each with a deadline.
"""

import argparse
import json
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import ferrule
from ferrule.errors import FerruleError

MOST_BODY_BYTES = 64 << 20


def handler_for(program: ferrule.Program, seconds: float) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        timeout = 60

        def do_GET(self) -> None:
            if self.path != "/statistics":
                return self.reply(HTTPStatus.NOT_FOUND, {"error": "GET /statistics, or POST /run"})
            self.reply(HTTPStatus.OK, program.statistics)

        def do_POST(self) -> None:
            if self.path != "/run":
                return self.reply(HTTPStatus.NOT_FOUND, {"error": "GET /statistics, or POST /run"})
            length = self.headers.get("Content-Length", "")
            if not length.isdecimal() or int(length) > MOST_BODY_BYTES:
                return self.reply(HTTPStatus.BAD_REQUEST, {"error": f"send a Content-Length up to {MOST_BODY_BYTES}"})
            body, deadline = self.rfile.read(int(length)), time.monotonic() + seconds
            try:
                results = program.run(json.loads(body), should_stop=lambda: time.monotonic() > deadline)
            except (FerruleError, ValueError, RecursionError) as error:
                is_late = time.monotonic() > deadline
                return self.reply(
                    HTTPStatus.GATEWAY_TIMEOUT if is_late else HTTPStatus.BAD_REQUEST, {"error": str(error)}
                )
            self.reply(HTTPStatus.OK, results)

        def reply(self, status: HTTPStatus, content: Any) -> None:
            body = json.dumps(content, default=lambda array: array.tolist()).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    return Handler


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free one")
    parser.add_argument("--deadline", type=float, default=10, help="seconds that one run may take")
    options = parser.parse_args()
    program = ferrule.compile(ferrule.load(options.model))
    with ThreadingHTTPServer((options.host, options.port), handler_for(program, options.deadline)) as server:
        print(f"http://{options.host}:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
