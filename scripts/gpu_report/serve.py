"""The `serve` stage: whole models through Triton and the proxy, against `transformers`."""

import random
from pathlib import Path
from typing import Any

import torch
import transformers

from .checkpoints import checkpoint
from .report import Report, StageFailed
from .server import Client, serving
from .shapes import LARGE, SMALL, Shape, that_fit, torch_device

CROWD = 64
# Longer than one step, and than one span of attention.
PROMPT_TOKENS = 2500
NEW_TOKENS = 128


def run(report: Report) -> None:
    transformers.logging.disable_progress_bar()
    report.write(f"PyTorch {torch.__version__}, transformers {transformers.__version__}")
    for shape in that_fit(report, [SMALL, LARGE], bytes_per_parameter=4):
        folder = checkpoint(report, shape)
        lengths = (150, 24) if report.rehearsal else (PROMPT_TOKENS, NEW_TOKENS)
        prompt = random.Random(1).choices(range(shape.vocabulary), k=lengths[0])
        with serving(report, folder) as client:
            [answer], _ = client.generate(
                [prompt], [lengths[1]], [1], return_logprob=True, logprob_start_len=0
            )
            differences = differences_in_a_crowd(report, client, shape)
        # Both are judged before either fails the stage, as each says something about the other.
        problems = [compare_with_transformers(report, folder, prompt, answer), differences]
        if any(problems):
            raise StageFailed(f"{shape.name}: {'; '.join(filter(None, problems))}")
        report.summarise(f"{shape.name}: a request alone equals itself among {CROWD}, to the bit")


def differences_in_a_crowd(report: Report, client: Client, shape: Shape) -> str | None:
    """Sends requests of many lengths together, and then some of them alone, with no cache hits."""
    numbers = random.Random(2)
    lengths = [numbers.randint(1, report.scaled(600)) for _ in range(CROWD)]
    prompts = [numbers.choices(range(shape.vocabulary), k=length) for length in lengths]
    count = 4 if report.rehearsal else NEW_TOKENS

    def generate(indices: range) -> list[Any]:
        chosen, counts = [prompts[index] for index in indices], [count] * len(indices)
        answers, _ = client.generate(chosen, counts, indices, return_logprob=True)
        # JSON gives each f32 with enough digits to tell it from any other.
        return [answer["meta_info"]["output_token_logprobs"] for answer in answers]

    together = generate(range(CROWD))
    for index in range(0, CROWD, 9):
        [alone] = generate(range(index, index + 1))
        for position, (own, other) in enumerate(zip(alone, together[index], strict=True)):
            if own != other:
                return (
                    f"new token {position} of request {index} is {own[:2]} alone "
                    f"and {other[:2]} among {CROWD}"
                )
    return None


def compare_with_transformers(
    report: Report, folder: Path, prompt: list[int], answer: Any
) -> str | None:
    """Our error against f32 must be no larger than that of `transformers` itself in bf16."""
    scored = answer["meta_info"]["input_token_logprobs"][1:]
    scored += answer["meta_info"]["output_token_logprobs"]
    ours = torch.tensor([logprob for logprob, *_ in scored])
    in_bf16, exact = reference_logprobs(report, folder, prompt + answer["output_ids"])
    errors, allowed = (ours - exact).abs(), (in_bf16 - exact).abs()

    def describe(errors: torch.Tensor) -> str:
        return f"{errors.mean():.4f} on average and {errors.max():.4f} at most"

    # New tokens take other kernels than a prompt does, and are too few to move its mean.
    parts = {"prompt": errors[: len(prompt) - 1], "new tokens": errors[len(prompt) - 1 :]}
    measured = "; ".join(f"{name} {describe(part)}" for name, part in parts.items())
    report.summarise(
        f"{folder.name}, error of log-probabilities against f32: {measured}; "
        f"transformers in bf16 {describe(allowed)}"
    )
    for name, part in parts.items():
        if not (part.mean() <= allowed.mean() and part.max() <= allowed.max()):
            return f"the log-probabilities of the {name} err by more than transformers' bf16"
    return None


def reference_logprobs(report: Report, folder: Path, tokens: list[int]) -> list[torch.Tensor]:
    """Of each token but the first, in bf16 and then in f32."""
    device = torch_device(report)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model = model.to(device).eval()
    ids = torch.tensor(tokens, device=device)

    def score() -> torch.Tensor:
        with torch.no_grad():
            logits = model(ids[None], use_cache=False).logits[0, :-1].float()
            return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0].cpu()

    in_bf16 = score()
    # TF32 would round the operands to 10 bits.
    torch.set_float32_matmul_precision("highest")
    model.float()
    return [in_bf16, score()]
