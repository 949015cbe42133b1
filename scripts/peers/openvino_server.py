"""Serves OpenVINO GenAI's continuous batching over HTTP, since its package has no server.

It answers only what `wingbeat bench serving` asks in its greedy workloads: streamed completions.
Arguments: a GGUF, a port and a number of threads.
"""

import itertools
import json
import queue
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import openvino_genai as genai

Json = dict[str, Any]
# A request, and the queue that takes its events and then None.
Call = tuple[Json, queue.SimpleQueue[Json | None]]
arrivals: queue.SimpleQueue[Call] = queue.SimpleQueue()


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self.start("application/json")
        self.wfile.write(b'{"data": [{"id": "model"}]}')

    def do_POST(self) -> None:
        events: queue.SimpleQueue[Json | None] = queue.SimpleQueue()
        arrivals.put((json.loads(self.rfile.read(int(self.headers["Content-Length"]))), events))
        self.start("text/event-stream")
        while event := events.get():
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    def start(self, content_type: str) -> None:
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.end_headers()


class Sequence:
    def __init__(self, pipeline: Any, tokenizer: Any, number: int, call: Call) -> None:
        request, self.events = call
        settings = genai.GenerationConfig(max_new_tokens=request["max_tokens"], ignore_eos=True)
        prompt = tokenizer.encode(request["prompt"], add_special_tokens=False).input_ids
        self.usage = {"prompt_tokens": prompt.size, "completion_tokens": 0}
        self.handle = pipeline.add_request(number, prompt, settings)

    def goes_on(self) -> bool:
        """Passes on the new tokens as their ids, which spares the peer the time to decode them."""
        while self.handle.can_read():
            for output in self.handle.read().values():
                self.usage["completion_tokens"] += len(output.generated_ids)
                self.events.put({"choices": [{"text": str(output.generated_ids)}]})
        if self.handle.get_status() == genai.GenerationStatus.RUNNING:
            return True
        self.events.put({"choices": [{"finish_reason": "length"}], "usage": self.usage})
        self.events.put(None)
        return False


def main(file: str, port: str, threads: str) -> None:
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    scheduler.cache_size = 1
    scheduler.max_num_batched_tokens = 512
    properties = {"INFERENCE_NUM_THREADS": int(threads)}
    pipeline = genai.ContinuousBatchingPipeline(file, scheduler, "CPU", properties)
    tokenizer, numbers = pipeline.get_tokenizer(), itertools.count()
    server = ThreadingHTTPServer(("127.0.0.1", int(port)), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    running: list[Sequence] = []
    while True:
        while not running or not arrivals.empty():
            running.append(Sequence(pipeline, tokenizer, next(numbers), arrivals.get()))
        pipeline.step()
        running = [sequence for sequence in running if sequence.goes_on()]


if __name__ == "__main__":
    main(*sys.argv[1:])
