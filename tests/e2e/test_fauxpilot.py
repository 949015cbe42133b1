"""FauxPilot's model folders and upstream's configs, unchanged, in real Triton."""

import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from servers import ROOT, oracle, triton
from tensors import (
    STREAMING,
    UNARY,
    as_fauxpilot,
    bare_triton,
    client,
    expected,
    generate,
    infer,
    inputs,
    link_perf_analyzers_libraries,
    new_tokens,
    request,
    stream,
    word_list,
)
from tokenizers import Tokenizer
from tritonclient.utils import InferenceServerException
from wire import complete

GPT2 = "openai-community/gpt2"
END = 50256


def answers(name):
    return expected("fauxpilot", f"{name}/expected.json")


def edited(tmp_path, *changes):
    """A copy of a FauxPilot repository, with each (old, new) applied to its config."""
    repository = tmp_path / 'a "copy" 100%'
    shutil.copytree(oracle("fauxpilot") / "gptj-80-fp32-2gpu", repository)
    config = repository / "fastertransformer/config.pbtxt"
    for old, new in changes:
        assert old in config.read_text()
        config.write_text(config.read_text().replace(old, new, 1))
    return repository


@pytest.mark.parametrize("layout", ["fp32-1gpu", "fp16-2gpu"])
@pytest.mark.parametrize("name", ["codegen-64", "gptj-80", "gptj-256"])
def test_a_folder_gives_the_greedy_tokens_and_the_beams_of_transformers(name, layout):
    repository = oracle("fauxpilot") / f"{name}-{layout}"
    with bare_triton(repository=repository, dtype="f32") as server:
        runs = answers(name)["greedy"]
        penalties = [run["repetition_penalty"] for run in runs]
        tensors = request([run["prompt"] for run in runs], 24, repetition_penalty=penalties)
        assert generate(server, tensors) == [run["tokens"] for run in runs]

        for search in answers(name)["beams"]:
            prompt, width = search["prompt"], search["width"]
            answer = infer(
                server, request([prompt], 12, beam_width=width, is_return_log_probs=True)
            )
            assert answer["output_ids"][0].tolist() == [prompt + new for new in search["tokens"]]
            assert answer["sequence_length"].tolist() == [[len(prompt) + 12] * width]
            np.testing.assert_allclose(
                answer["cum_log_probs"][0], search["cum_log_probs"], atol=2e-3
            )
        assert server.log().count("M parameters") == 1


@pytest.fixture(scope="module")
def codegen():
    repository = oracle("fauxpilot") / "codegen-64-fp32-2gpu"
    flags = ["--device", "cpu", "--dtype", "f32", "--kv-cache-size", "64MiB"]
    with triton("--repository", repository, *flags) as server:
        yield server


def test_our_proxy_serves_a_fauxpilot_repository(codegen):
    run = answers("codegen-64")["greedy"][0]
    [choice] = complete(codegen, run["prompt"], max_tokens=24, ignore_eos=True, logprobs=0)[
        "choices"
    ]
    np.testing.assert_allclose(choice["logprobs"]["token_logprobs"], run["logprobs"], atol=1e-3)


def test_the_tensors_of_fauxpilots_proxy_for_n_stop_and_logprobs(codegen):
    prompt = Tokenizer.from_pretrained(GPT2).encode("def fibonacci(n):").ids
    settings = {
        "runtime_top_k": 0,
        "temperature": 0.6,
        "random_seed": [2**31 - 2, 5],
        # What it makes of `frequency_penalty: 0`.
        "repetition_penalty": 0.0,
        "is_return_log_probs": True,
    }
    free = generate(codegen, as_fauxpilot([prompt] * 2, 16, END, **settings))
    assert free[0] != free[1]

    stops = word_list([[[628], [198, 198], free[0][4:6]]] * 2)
    tensors = as_fauxpilot([prompt] * 2, 16, END, stop_words_list=stops, **settings)
    answer = infer(codegen, tensors)
    assert new_tokens(tensors, answer) == [free[0][:6], free[1]]
    logprobs = answer["output_log_probs"].squeeze(1)
    assert (logprobs < 0).sum(axis=1).tolist() == [6, 16]


def test_beams_follow_the_length_penalty_and_the_diversity_rate(codegen):
    search = answers("codegen-64")["beams"][1]
    prompt, best = search["prompt"], search["tokens"][0]

    def beams(**settings):
        return infer(codegen, request([prompt], 12, beam_width=4, **settings))

    assert beams(beam_search_diversity_rate=-50.0)["output_ids"].tolist() != [
        [prompt + new for new in search["tokens"]]
    ]
    shortest, longest = (beams(end_id=best[1], len_penalty=power) for power in (0.0, 10.0))
    assert shortest["sequence_length"][0, 0] <= len(prompt) + 2
    assert longest["sequence_length"][0, 0] == len(prompt) + 12


def test_upstreams_config_streams_takes_a_wide_seed_and_is_refused_prefix_prompts(tmp_path):
    tasks = "prompt_learning_task_name_ids"
    repository = edited(
        tmp_path,
        ("max_batch_size", "model_transaction_policy { decoupled: true }\nmax_batch_size"),
        ('"random_seed" data_type: TYPE_INT32', '"random_seed" data_type: TYPE_UINT64'),
        (
            "input [",
            f'input [ {{ name: "{tasks}" data_type: TYPE_UINT32 dims: 1 optional: true }},',
        ),
        ("\n", "\r\n"),
    )

    def sample(seed, model=UNARY, **more):
        tensors = request([[1, 2]], 8, runtime_top_p=1.0, random_seed=seed, **more)
        with stream(server, tensors, model) as responses:
            return [new_tokens(tensors, answer)[0] for answer in responses]

    with bare_triton(repository=repository) as server:
        wide = sample(np.array([[5]], np.uint64))
        assert wide == [wide[-1][: n + 1] for n in range(8)]
        assert wide == sample(5, STREAMING)
        assert wide != sample(np.array([[5 + 2**40]], np.uint64))
        with pytest.raises(InferenceServerException, match=f"does not implement.*{tasks}"):
            sample(np.array([[5]], np.uint64), **{tasks: np.ones((1, 1), np.uint32)})


def test_an_ensemble_gets_response_input_lengths_as_upstreams_gpt_config_declares_it(tmp_path):
    name = "response_input_lengths"
    output = f'{{ name: "{name}" data_type: TYPE_INT32 dims: [ -1 ] }}'
    repository = edited(tmp_path, ("output [", f"output [ {output},"))
    tensors = request([[1, 2, 3], [4]], 2, beam_width=2)
    lines = ['platform: "ensemble"', "max_batch_size: 8", f"output {output}"]
    lines += [f'input {{ name: "{each}" data_type: TYPE_UINT32 dims: -1 }}' for each in tensors]
    maps = [f'input_map {{ key: "{each}" value: "{each}" }}' for each in tensors]
    maps += [f'output_map {{ key: "{name}" value: "{name}" }}']
    step = f'model_name: "{UNARY}" model_version: -1 {" ".join(maps)}'
    lines += [f"ensemble_scheduling {{ step {{ {step} }} }}"]
    (repository / "ensemble/1").mkdir(parents=True)
    (repository / "ensemble/config.pbtxt").write_text("\n".join(lines))
    with bare_triton(repository=repository) as server, client(server) as triton_client:
        lengths = triton_client.infer("ensemble", inputs(tensors)).as_numpy(name)
    assert lengths.dtype == np.int32 and lengths.tolist() == [[3, 3], [1, 1]]


def test_a_short_file_stops_the_load_and_is_named(tmp_path):
    repository = edited(tmp_path)
    short = repository / "fastertransformer/1/2-gpu/model.layers.1.attention.dense.weight.1.bin"
    size = short.stat().st_size
    os.truncate(short, 100)
    with pytest.raises(RuntimeError) as failure, bare_triton(repository=repository):
        pass
    assert short.name in str(failure.value) and str(size) in str(failure.value).replace(",", "")


@pytest.mark.parametrize("model", [UNARY, STREAMING])
def test_perf_analyzer_runs_with_the_documented_input(codegen, tmp_path, model):
    link_perf_analyzers_libraries(tmp_path)
    data = ROOT / "docs/perf_analyzer.json"
    command = [Path(sys.executable).with_name("perf_analyzer"), "-i", "grpc", "-u", codegen.grpc]
    command += ["-m", model, "--input-data", data, "-f", tmp_path / "report.csv"]
    command += ["--concurrency-range", "2", "--request-count", "6"]
    command += ["--async", "--streaming"] if model == STREAMING else []

    def successes():
        with client(codegen) as triton_client:
            [statistics] = triton_client.get_inference_statistics(model).model_stats
        return statistics.inference_stats.success.count

    before = successes()
    subprocess.run(command, env={"LD_LIBRARY_PATH": tmp_path}, check=True, timeout=120)
    assert successes() == before + 6
    [report] = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert float(report["Inferences/Second"]) > 0
