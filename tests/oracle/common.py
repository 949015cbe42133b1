"""What the oracle's parts share: seeded weights, and questions put to `transformers`."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

Json = dict[str, Any]

SAMPLE = Path(__file__).with_name("sample.txt").read_text()
SPECIAL = ["endoftext", "im_start", "im_end", "fim_prefix", "fim_middle", "fim_suffix"]
CHAT = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# More threads only wait for each other when the machine is busy.
torch.set_num_threads(1)
torch.set_grad_enabled(False)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=1) + "\n")


def tiny_tokenizer() -> Any:
    """500 byte-level tokens, of which the first is the end token."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=500,
        special_tokens=[f"<|{name}|>" for name in SPECIAL],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([SAMPLE], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token="<|endoftext|>", chat_template=CHAT
    )


def load(name: str | Path, dtype: Any = torch.float32) -> Any:
    """The model with none of its generation defaults, so it never stops by itself."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
    model.generation_config = GenerationConfig()
    return model


def random_model(model_type: str, seed: int, **fields: Any) -> Any:
    """Every weight counts, attention is far from flat, and values are exact in bf16 and f16."""
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **fields)).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.state_dict().items():
        values = torch.randn(weight.shape, generator=generator)
        if weight.dim() == 1:
            values = 0.2 * values + (1 if name.endswith("weight") else 0)
        elif len(weight) == model.config.vocab_size:
            values *= 2.5 * weight.shape[-1] ** -0.5
        else:
            values *= 1.2 * weight.shape[-1] ** -0.5
        weight.copy_(values.bfloat16().half())
    return model


def random_tokens(count: int, vocab_size: int, seed: int) -> list[int]:
    generator = torch.Generator().manual_seed(seed)
    return list(torch.randint(vocab_size, (count,), generator=generator).tolist())


def logprobs(model: Any, tokens: list[int]) -> list[float]:
    """Of each token but the first."""
    ids = torch.tensor(tokens)
    logits = model(ids[None], use_cache=False).logits[0, :-1].float()
    return list(logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0].tolist())


def scored(name: str | Path, prompts: dict[str, list[int]]) -> Json:
    """Each prompt's log-probabilities, from a run in f32 and from a run in bf16."""
    results: Json = {key: {"tokens": tokens} for key, tokens in prompts.items()}
    for label, dtype in [("f32", torch.float32), ("bf16", torch.bfloat16)]:
        model = load(name, dtype)
        for result in results.values():
            result[label] = logprobs(model, result["tokens"])
    return results


def generate(model: Any, prompt: list[int], count: int, **settings: Any) -> Any:
    ids = torch.tensor([prompt])
    return model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        return_dict_in_generate=True,
        output_scores=True,
        **settings,
    )


def greedy(model: Any, prompt: list[int], count: int, repetition_penalty: float = 1.0) -> Json:
    """`margin` is the least by which a chosen token's logit led the next best."""
    output = generate(model, prompt, count, repetition_penalty=repetition_penalty)
    tokens = output.sequences[0, len(prompt) :].tolist()
    best = torch.cat(output.scores).topk(2).values
    assert len(tokens) == count
    return {
        "prompt": prompt,
        "repetition_penalty": repetition_penalty,
        "tokens": tokens,
        "logprobs": logprobs(model, prompt + tokens)[-count:],
        "margin": (best[:, 0] - best[:, 1]).min().item(),
    }
