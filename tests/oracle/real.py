"""What `transformers` makes of published weights: smollm2.json, gpt2.json and pythia.json.

model     the hub id
scored    "short" and "long": `tokens`, and the `f32` and `bf16` log-probabilities of all but the
          first
greedy    a list: `prompt` ids and their `prompt_text`, `repetition_penalty`, then 40 new `tokens`
          in f32, none an end token, with their `text` and unpenalised `logprobs`
"""

from pathlib import Path
from typing import Any

from common import SAMPLE, Json, greedy, load, scored, write_json
from transformers import AutoTokenizer

# Places in the sample at which a prompt may stop.
SHORT = [" who has", "DAILY_FINE", "    code: str", "from dataclasses", " and what", "@dataclass"]
LONG = ["    def take_back", "        if len(self.open", "        if code not in", "    def lend"]


def continuations(model: Any, tokenizer: Any, stops: list[str], penalties: list[float]) -> Any:
    """Of the first prompt after which the model does not end, and no token is a near tie."""
    for text in (SAMPLE.partition(stop)[0] for stop in stops):
        runs = [greedy(model, tokenizer.encode(text), 40, penalty) for penalty in penalties]
        if all(r["margin"] > 2e-3 and tokenizer.eos_token_id not in r["tokens"] for r in runs):
            return [r | {"prompt_text": text, "text": tokenizer.decode(r["tokens"])} for r in runs]
    raise ValueError(f"no prompt suits {model.name_or_path}")


def expected(name: str, long: int, prompts: list[list[str]], penalties: list[float]) -> Json:
    tokenizer, model = AutoTokenizer.from_pretrained(name), load(name)
    runs = [run for stops in prompts for run in continuations(model, tokenizer, stops, penalties)]
    sample = tokenizer.encode(SAMPLE)
    assert len(sample) >= long
    scores = scored(name, {"short": sample[:32], "long": sample[:long]})
    return {"model": name, "scored": scores, "greedy": runs}


def write(folder: Path) -> None:
    smollm2 = expected("HuggingFaceTB/SmolLM2-135M-Instruct", 700, [SHORT, LONG], [1.0, 1.3])
    write_json(folder / "smollm2.json", smollm2)
    for file, name in [("gpt2", "openai-community/gpt2"), ("pythia", "EleutherAI/pythia-70m")]:
        write_json(folder / f"{file}.json", expected(name, 150, [SHORT], [1.3]))
