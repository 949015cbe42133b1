"""Tiny checkpoints in AWQ, GPTQ and compressed-tensors, which the packers of `auto-round` and of
`compressed-tensors` write.

Each folder has an expected.json as in families.py. Its values are those of `transformers` on the
weights that the same package unpacks.
"""

import shutil
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

import torch
from common import Json, random_model, random_tokens, scored, tiny_tokenizer, write_json
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from families import EXPERTS, LLAMA, VOCAB, edit_config, edit_weights, greedy_runs

# Takes a matrix, and gives the tensors that a file holds and the matrix that they stand for.
Pack = Callable[[Any], tuple[Json, Any]]

WIDE = {"hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
DENSE = LLAMA | WIDE | {"intermediate_size": 384}
MIXTURE = EXPERTS | WIDE | {"moe_intermediate_size": 64, "experts_implementation": "eager"}


def load_packers_alone() -> None:
    """The top of `auto_round` imports its training tools, which the packers do not need."""
    for name in ["", ".utils", ".export", ".export.export_to_awq"]:
        spec = find_spec(f"auto_round{name}")
        assert spec
        sys.modules[spec.name] = module_from_spec(spec)
    vars(sys.modules["auto_round.utils"])["get_packing_device"] = lambda _: "cpu"


def ranges(weight: Any, bits: int, group: int) -> tuple[Any, Any, Any]:
    """The matrix as a module, and a scale and a zero point for each group."""
    low, high = weight.unflatten(1, (-1, group)).aminmax(dim=2)
    scales = ((high - low) / (2**bits - 1)).half().float()
    linear = torch.nn.Linear(*reversed(weight.shape), bias=False)
    linear.weight.copy_(weight)
    return linear, scales, (-low / scales).round().int()


def awq(group: int, weight: Any) -> tuple[Json, Any]:
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm

    linear, scales, zeros = ranges(weight, 4, group)
    packed = WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.T, zeros=zeros.T)
    widened = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group)
    return packed.state_dict(), widened.T


def gptq(bits: int, group: int, act_order: bool, weight: Any) -> tuple[Json, Any]:
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    outputs, inputs = weight.shape
    group = inputs if group == -1 else group
    packed = QuantLinear(bits, group, inputs, outputs, bias=True, g_idx=True)
    packed.pack(*ranges(weight, bits, group))
    if act_order:
        # Matrices that read the same inputs have the same order.
        order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
        packed.g_idx = packed.g_idx[order]
    tensors = dict(packed.state_dict())
    # Its product takes the scales of as many outputs as there are inputs.
    blocks = []
    for first in range(0, outputs, 32):
        part = QuantLinear(bits, group, inputs, 32, bias=False, g_idx=True)
        part.qweight, part.g_idx = packed.qweight[:, first : first + 32], packed.g_idx
        part.qzeros = packed.qzeros[:, first // 32 * bits :][:, :bits]
        part.scales = packed.scales[:, first : first + 32].float()
        blocks.append(part(torch.eye(inputs)).T)
    return tensors, torch.cat(blocks)


def compress(form: str, scheme: Any, dtype: Any, weight: Any) -> tuple[Json, Any]:
    arguments = scheme.weights
    rows, columns = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "group": (1, arguments.group_size),
        "block": arguments.block_structure,
    }[arguments.strategy]
    blocks = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    if arguments.strategy == "tensor":
        low, high = low[0], high[0]
    scale, zero = calculate_qparams(low, high, arguments)
    state = {"weight": weight, "weight_scale": scale.to(dtype).float(), "weight_zero_point": zero}
    compressor = BaseCompressor.get_value_from_registry(form)
    packed = compressor.compress(state, scheme)
    widened = compressor.decompress(packed, scheme)["weight"]
    return packed | {"weight_scale": scale.to(dtype), "input_scale": torch.ones(1)}, widened


def compressed(form: str, dtype: Any, **weights: Any) -> tuple[Json, Pack]:
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=form, ignore=["lm_head"])
    return config.model_dump(mode="json"), partial(compress, form, scheme, dtype)


def by_gptq(bits: int, group: int, act_order: bool) -> tuple[Json, Pack]:
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": act_order}
    return config, partial(gptq, bits, group, act_order)


def by_awq(group: int) -> tuple[Json, Pack]:
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}
    return config, partial(awq, group)


PACKED, FLOAT = "pack-quantized", "float-quantized"
# A name begins with its model type.
CASES: dict[str, tuple[Json, Pack]] = {
    "qwen2-awq": by_awq(128),
    "qwen3_moe-awq": by_awq(32),
    "llama-gptq-act-order": by_gptq(4, 32, True),
    "qwen2-gptq-8": by_gptq(8, -1, False),
    "llama-gptq-3": by_gptq(3, 64, False),
    "llama-packed-4": compressed(PACKED, torch.bfloat16, num_bits=4, group_size=128),
    "llama-packed-4-asymmetric": compressed(
        PACKED, torch.float16, num_bits=4, group_size=32, symmetric=False
    ),
    "llama-packed-8": compressed(PACKED, torch.bfloat16, num_bits=8, strategy="channel"),
    "llama-int-8": compressed(
        "int-quantized", torch.float16, num_bits=8, strategy="channel", symmetric=False
    ),
    "llama-fp8-tensor": compressed(FLOAT, torch.float32, type="float", strategy="tensor"),
    "llama-fp8-channel": compressed(FLOAT, torch.bfloat16, type="float", strategy="channel"),
    "llama-fp8-block": compressed(
        FLOAT, torch.float32, type="float", strategy="block", block_structure=[32, 64]
    ),
}


def write_case(folder: Path, seed: int, method: Json, pack: Pack) -> None:
    model_type, source = folder.name.partition("-")[0], folder / "source"
    model = random_model(model_type, seed, **(MIXTURE if "moe" in model_type else DENSE))
    model.save_pretrained(source)
    model.half().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    packed: dict[str, Json] = {}

    def widen(weights: Json) -> Json:
        for name in (name for name in weights if name.endswith("proj.weight")):
            packed[name], widened = pack(weights[name])
            weights[name] = widened.float().contiguous()
        return weights

    def replace(weights: Json) -> Json:
        for name, tensors in packed.items():
            del weights[name]
            for part, tensor in tensors.items():
                weights.setdefault(name.removesuffix("weight") + part, tensor.contiguous().clone())
        return weights

    edit_weights(source, widen)
    edit_weights(folder, replace)
    edit_config(folder, lambda config: config | {"quantization_config": method})
    edit_config(source, lambda config: config | {"experts_implementation": "eager"})
    scores = scored(source, {"long": random_tokens(100, VOCAB, seed)})
    write_json(folder / "expected.json", {"scored": scores, "greedy": greedy_runs(source)})
    shutil.rmtree(source)


def write(folder: Path) -> None:
    load_packers_alone()
    for seed, (name, case) in enumerate(CASES.items()):
        write_case(folder / name, seed, *case)
