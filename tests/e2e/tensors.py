"""Talks to Triton as a tensor client does, with NVIDIA's `tritonclient`."""

import contextlib
import functools
import json
import queue
import tempfile
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tritonclient.grpc as grpc
from prometheus_client.parser import text_string_to_metric_families
from servers import TOOLS, Server, free_ports, install, oracle, running, wait_for_triton
from tritonclient.utils import np_to_triton_dtype

UNARY, STREAMING = "fastertransformer", "fastertransformer_stream"
TRITON_BIN = TOOLS / "triton/pytriton/tritonserver/bin"
PATIENCE = 120

Tensors = dict[str, Any]
Words = Sequence[Sequence[int]]

SCALARS = {
    np.float32: "temperature runtime_top_p repetition_penalty len_penalty presence_penalty "
    "beam_search_diversity_rate top_p_decay top_p_min",
    np.uint32: "input_lengths request_output_len start_id end_id runtime_top_k beam_width "
    "top_p_reset_ids",
    np.int32: "random_seed min_length",
    np.bool_: "is_return_log_probs",
}
TYPES = {name: dtype for dtype, names in SCALARS.items() for name in names.split()}


def expected(part: str, file: str = "expected.json") -> Any:
    return json.loads((oracle(part) / file).read_text())


@functools.cache
def release() -> tempfile.TemporaryDirectory[str]:
    """The build, laid out as a release, with Triton installed."""
    folder = tempfile.TemporaryDirectory()
    install(f'install_triton && build_release "{folder.name}"')
    return folder


@contextlib.contextmanager
def bare_triton(
    *options: object,
    ports: Sequence[int] = (),
    home: Path | None = None,
    under: Sequence[object] = (),
    **settings: object,
) -> Iterator[Server]:
    """Triton with no proxy. Each of the `settings` becomes its WINGBEAT_* variable."""
    ports = ports or free_ports(3)
    launch = (home or Path(release().name)) / "bin/wingbeat-launch"
    command: list[object] = [*under, launch, "triton", *options]
    for name, port in zip(["grpc", "http", "metrics"], ports, strict=True):
        command += [f"--{name}-address=127.0.0.1", f"--{name}-port={port}"]
    settings = {"device": "cpu", "kv_cache_size": "64MiB"} | settings
    env = {f"WINGBEAT_{name.upper()}": str(value) for name, value in settings.items()}
    with tempfile.TemporaryDirectory() as scratch:
        env |= {"PATH": f"{TRITON_BIN}:/usr/bin:/bin", "TMPDIR": scratch}
        with running(command, ports[1], env, "/v2/health/ready") as server:
            wait_for_triton(server, ports)
            yield server


def link_perf_analyzers_libraries(folder: Path) -> None:
    """It needs two libraries, which Triton's wheel holds under other names."""
    for name, pattern in [("libb64.so.0d", "libb64-*"), ("libcudart.so.12", "libcudart-*")]:
        (folder / name).symlink_to(next((TOOLS / "triton/nvidia_pytriton.libs").glob(pattern)))


def word_list(rows: Sequence[Words]) -> Any:
    width = max(1, *(sum(map(len, words)) for words in rows))
    lists = np.zeros((len(rows), 2, width), np.int32)
    lists[:, 1] = -1
    for lines, words in zip(lists, rows, strict=True):
        ids = [token for word in words for token in word]
        lines[0, : len(ids)] = ids
        lines[1, : len(words)] = np.cumsum([len(word) for word in words])
    return lists


def request(prompts: Sequence[Sequence[int]], count: Any, **settings: Any) -> Tensors:
    """A setting is a value for all rows, a list of each row's, or a finished array."""
    ids = np.zeros((len(prompts), max(map(len, prompts))), np.uint32)
    for row, prompt in zip(ids, prompts, strict=True):
        row[: len(prompt)] = prompt
    settings = {"input_lengths": list(map(len, prompts)), "request_output_len": count} | settings
    tensors = {"input_ids": ids}
    for name, value in settings.items():
        is_array = isinstance(value, np.ndarray)
        tensors[name] = value if is_array else np.full(len(ids), value, TYPES[name])[:, None]
    return tensors


def as_fauxpilot(
    prompts: Sequence[Sequence[int]], count: int, end: int, **settings: Any
) -> Tensors:
    """The 16 inputs of FauxPilot's proxy, as it fills them in for temperature 0."""
    no_words = word_list([[]] * len(prompts))
    neutral = {
        "runtime_top_k": 1,
        "runtime_top_p": 1.0,
        "beam_search_diversity_rate": 0.0,
        "random_seed": 1234,
        "temperature": 1.0,
        "len_penalty": 1.0,
        "repetition_penalty": 1.0,
        "is_return_log_probs": False,
        "beam_width": 1,
        "start_id": end,
        "end_id": end,
        "bad_words_list": no_words,
        "stop_words_list": no_words,
    }
    return request(prompts, count, **neutral | settings)


def inputs(tensors: Tensors) -> list[Any]:
    return [
        grpc.InferInput(name, value.shape, np_to_triton_dtype(value.dtype)).set_data_from_numpy(
            value
        )
        for name, value in tensors.items()
    ]


def outputs(result: Any) -> Tensors:
    return {each.name: result.as_numpy(each.name) for each in result.get_response().outputs}


def client(server: Server) -> Any:
    return grpc.InferenceServerClient(server.grpc)


def infer(server: Server, tensors: Tensors) -> Tensors:
    with client(server) as triton:
        return outputs(triton.infer(UNARY, inputs(tensors), client_timeout=PATIENCE))


def generate(server: Server, tensors: Tensors) -> list[list[int]]:
    """The new tokens of each row's best beam."""
    return new_tokens(tensors, infer(server, tensors))


def new_tokens(tensors: Tensors, answer: Tensors) -> list[list[int]]:
    rows = zip(
        answer["output_ids"], tensors["input_lengths"], answer["sequence_length"], strict=True
    )
    return [ids[0, start[0] : end[0]].tolist() for ids, start, end in rows]


@contextlib.contextmanager
def stream(server: Server, tensors: Tensors, model: str = STREAMING) -> Iterator[Iterator[Tensors]]:
    """A request's responses as they come. Leaving before the last one cancels it."""
    arrivals: queue.Queue[tuple[Any, Any]] = queue.Queue()
    finished = False

    def responses() -> Iterator[Tensors]:
        nonlocal finished
        while not finished:
            result, error = arrivals.get(timeout=PATIENCE)
            if error:
                raise error
            finished = result.get_response().parameters["triton_final_response"].bool_param
            yield outputs(result)

    with client(server) as triton:
        triton.start_stream(lambda result, error: arrivals.put((result, error)))
        triton.async_stream_infer(model, inputs(tensors))
        try:
            yield responses()
        finally:
            triton.stop_stream(cancel_requests=not finished)


def metric(server: Server, name: str, **labels: str) -> float:
    """The sum of the series on Triton's metrics port that have these labels."""
    with urllib.request.urlopen(f"http://{server.metrics}/metrics", timeout=PATIENCE) as page:
        families = text_string_to_metric_families(page.read().decode())
        samples = [sample for family in families for sample in family.samples]
    found = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
    assert found, f"there is no series {name} {labels}"
    return float(sum(found))


def events(response: Any) -> Iterator[Any]:
    """The chunks of one of the proxy's streams, as they come."""
    for line in response:
        if line.startswith(b"data: {"):
            yield json.loads(line[6:])
