"""llama.cpp's converter, called in this process, since each start of its script takes seconds.

The folder that `llama_cpp_source` in .ci/common prints, and its gguf-py, must be on PYTHONPATH.
"""

import logging
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from conversion import ModelBase, ModelType, TextModel, get_model_architecture, get_model_class

logging.getLogger("hf-to-gguf").setLevel(logging.ERROR)
logging.getLogger("gguf").setLevel(logging.ERROR)


def converter_of(folder: str) -> Any:
    return get_model_class(get_model_architecture(ModelBase.load_hparams(Path(folder), False), ModelType.TEXT))


def convert_published(folder: str, file: str) -> None:
    converter_of(folder)(Path(folder), gguf.LlamaFileType.MOSTLY_BF16, Path(file)).write()


def convert(folder: str, file: str, fuse_qkv: bool) -> None:
    # It knows a pre-tokenizer by the ids of a text, so only with a published vocabulary.
    TextModel.get_vocab_base_pre = lambda _self, _tokenizer: "gpt-2"
    kind = converter_of(folder)
    # The small models have no head for multi-token prediction.
    kind.no_mtp = True
    converter = kind(Path(folder), gguf.LlamaFileType.ALL_F32, Path(file), eager=True, fuse_qkv=fuse_qkv)
    if layers := converter.hparams.get("layer_types"):
        # It knows Qwen4's layers by their published name, which transformers changes.
        converter.hparams["layer_types"] = [layer.replace("indexed", "full") for layer in layers]
    converter.write()


def tensors(file: str) -> dict[str, Any]:
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(file).tensors}


def joined(weights: dict[str, Any]) -> dict[str, Any]:
    """With those side by side that the converter always writes as one. llama.cpp reads either form."""
    for whole, first, second in [
        ("attn_qkv_gate", "attn_qkv", "attn_gate"),
        ("ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
        ("hc_attn_down_inject", "hc_attn_down", "hc_attn_inject"),
        ("hc_ffn_down_inject", "hc_ffn_down", "hc_ffn_inject"),
    ]:
        for name in [name for name in weights if f".{first}." in name]:
            parts = [weights.pop(name), weights.pop(name.replace(first, second))]
            weights[name.replace(first, whole)] = np.concatenate(parts)
    return weights


def with_adapters(file: str, adapters: str) -> dict[str, Any]:
    """The tensors of a file, with a file of adapters added by llama.cpp's rule. Each adapter must find its tensor."""
    weights = tensors(file)
    factors = tensors(adapters)
    alpha = gguf.GGUFReader(adapters).fields["adapter.lora.alpha"].contents()
    for name in {name.rsplit(".", 1)[0] for name in factors}:
        a = factors[f"{name}.lora_a"]
        weights[name] += alpha / a.shape[-2] * factors[f"{name}.lora_b"] @ a
    return weights
