"""The sizes of the models that are served, and the work that a step of them must do."""

import gc
from dataclasses import dataclass
from typing import Any

import torch

from .report import Report, StageFailed


@dataclass(frozen=True)
class Shape:
    name: str
    vocabulary: int
    hidden: int
    inner: int
    layers: int
    heads: int
    kv_heads: int
    tied: bool = False
    # CodeGen has f16 weights, and an MLP with no gate.
    is_codegen: bool = False

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    def matrices(self) -> list[tuple[int, int]]:
        """The outputs and inputs of a layer's QKV, output, up and down projections."""
        qkv = self.hidden + 2 * self.kv_heads * self.head_size
        up = self.inner * (1 if self.is_codegen else 2)
        hidden = self.hidden
        return [(qkv, hidden), (hidden, hidden), (up, hidden), (hidden, self.inner)]

    def layer_parameters(self) -> int:
        """Of all layers together."""
        return self.layers * sum(outputs * inputs for outputs, inputs in self.matrices())

    def parameters(self) -> int:
        return self.layer_parameters() + self.vocabulary * self.hidden * (1 if self.tied else 2)

    def tiny(self) -> "Shape":
        kv_heads = 4 if self.is_codegen else 2
        return Shape(f"tiny-{self.name}", 640, 64, 128, 2, 4, kv_heads, self.tied, self.is_codegen)

    def config(self) -> dict[str, Any]:
        """As `transformers` names the fields. Token 0 ends a text."""
        common = {"vocab_size": self.vocabulary, "bos_token_id": 0, "eos_token_id": 0}
        if self.is_codegen:
            return common | {
                "model_type": "codegen",
                "architectures": ["CodeGenForCausalLM"],
                "dtype": "float16",
                "n_embd": self.hidden,
                "n_inner": self.inner,
                "n_layer": self.layers,
                "n_head": self.heads,
                "n_positions": 2048,
                "n_ctx": 2048,
                "rotary_dim": self.head_size // 4,
                "activation_function": "gelu_new",
                "layer_norm_epsilon": 1e-5,
                "tie_word_embeddings": False,
            }
        return common | {
            "model_type": "qwen2",
            "architectures": ["Qwen2ForCausalLM"],
            "dtype": "bfloat16",
            "hidden_size": self.hidden,
            "intermediate_size": self.inner,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "max_position_embeddings": 32768,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "rope_theta": 1e6,
            "tie_word_embeddings": self.tied,
        }


SMALL = Shape("Qwen2.5-Coder-1.5B", 151_936, 1536, 8960, 28, 12, 2, tied=True)
LARGE = Shape("Qwen2.5-Coder-7B", 152_064, 3584, 18_944, 28, 28, 4)
CODEGEN = Shape("CodeGen-6B", 51_200, 4096, 16_384, 33, 16, 16, is_codegen=True)


@dataclass(frozen=True)
class Step:
    """Each sequence has `rows` new tokens after `context` cached ones."""

    sequences: int
    rows: int
    context: int

    def least_seconds(self, shape: Shape, bandwidth: float, flops: float) -> float:
        """The time to read the weights and the cache once, or to multiply, if that is longer."""
        head = shape.vocabulary * shape.hidden
        cached = 2 * shape.layers * shape.kv_heads * shape.head_size * self.context
        values = shape.layer_parameters() + head + self.sequences * cached
        attention = 2 * shape.layers * shape.hidden * (self.context + self.rows / 2)
        products = self.sequences * (self.rows * (shape.layer_parameters() + attention) + head)
        return max(2 * values / bandwidth, 2 * products / flops)


def torch_device(report: Report) -> str:
    return "cpu" if report.rehearsal else "cuda"


def release_memory() -> None:
    """Has PyTorch give back the GPU memory of tensors that are no longer used."""
    gc.collect()
    torch.cuda.empty_cache()


def that_fit(report: Report, shapes: list[Shape], bytes_per_parameter: int) -> list[Shape]:
    """Those that the GPU has room for; the summary names the others. A rehearsal shrinks them."""
    if report.rehearsal:
        return [shape.tiny() for shape in shapes]
    release_memory()
    # The rest is for the cache and the activations.
    room = torch.cuda.mem_get_info()[0] - 6e9
    fitting = [shape for shape in shapes if bytes_per_parameter * shape.parameters() < room]
    for shape in shapes:
        if shape not in fitting:
            report.summarise(f"{shape.name} was left out, as the GPU has too little free memory")
    if not fitting:
        raise StageFailed("the GPU has too little free memory for any of the models")
    return fitting
