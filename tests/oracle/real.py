"""What `transformers` makes of published weights: smollm2.json, gpt2.json and pythia.json.

model     the hub id
scored    "short" and "long": `tokens`, and the `f32` and `bf16` log-probabilities of all but the
          first
greedy    a list: `prompt` ids and their `prompt_text`, `repetition_penalty`, then 40 new `tokens`
          in f32, none an end token, with their `text` and unpenalised `logprobs`
"""

from pathlib import Path

from common import SAMPLE, Json, greedy, load, scored, write_json
from transformers import AutoTokenizer

SHORT_PROMPT = 'def merge_sorted(left, right):\n    """Merges two sorted lists into one."""\n'
LONG_PROMPT = SAMPLE[: SAMPLE.index("        for loan in self.open_loans():")]


def expected(name: str, long: int, prompts: list[str], penalties: list[float]) -> Json:
    tokenizer, model = AutoTokenizer.from_pretrained(name), load(name)
    runs = []
    for text in prompts:
        for penalty in penalties:
            run = greedy(model, tokenizer.encode(text), 40, penalty)
            assert run["margin"] > 1e-3, f"{name}: rounding could change a greedy token"
            assert tokenizer.eos_token_id not in run["tokens"], f"{name} ends too soon: {run}"
            runs.append(run | {"prompt_text": text, "text": tokenizer.decode(run["tokens"])})
    sample = tokenizer.encode(SAMPLE)
    assert len(sample) >= long
    scores = scored(name, {"short": sample[:32], "long": sample[:long]})
    return {"model": name, "scored": scores, "greedy": runs}


def write(folder: Path) -> None:
    smollm2 = expected(
        "HuggingFaceTB/SmolLM2-135M-Instruct", 700, [SHORT_PROMPT, LONG_PROMPT], [1.0, 1.3]
    )
    write_json(folder / "smollm2.json", smollm2)
    for file, name in [("gpt2", "openai-community/gpt2"), ("pythia", "EleutherAI/pythia-70m")]:
        write_json(folder / f"{file}.json", expected(name, 150, [SHORT_PROMPT], [1.3]))
