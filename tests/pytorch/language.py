"""Language models against transformers and peft.

Usage: language.py record CASES [NAME]   small random models of each family, or one of the hub's, for the Rust test
       language.py verify CASES          loads the adapters and merged models that the Rust test then saved
       language.py generate PROGRAM NAME runs `tilegrad generate`, with and without --chat
"""

import copy
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

TEXT = (
    "A graphics card can train a small model in a few minutes, if its kernels keep the tensor cores busy. "
    "Radeons read their fragments along the terms, so eleven quiet engineers turned every factor before breakfast."
)
SIZES = {
    "vocab_size": 97,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA = dict(SIZES, intermediate_size=48, num_key_value_heads=2)
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 100.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [1.1, 3.0, 7.0]}
PHI = dict(LLAMA, pad_token_id=0, sliding_window=9)
GEMMA3 = dict(LLAMA, head_dim=16, query_pre_attn_scalar=9, sliding_window=5, sliding_window_pattern=2)
GEMMA4 = dict(LLAMA, head_dim=8, global_head_dim=16, sliding_window=5, final_logit_softcapping=3.0, num_hidden_layers=4)
GEMMA4 |= {"layer_types": 2 * ["sliding_attention", "full_attention"], "vocab_size_per_layer_input": 97}
# The small Gemma 4s share keys and give each layer an input, and the large ones let keys stand for values.
SMALL_GEMMA4 = dict(GEMMA4, hidden_size_per_layer_input=8, num_kv_shared_layers=2, use_double_wide_mlp=True)
LARGE_GEMMA4 = dict(GEMMA4, hidden_size_per_layer_input=0, attention_k_eq_v=True, num_global_key_value_heads=1)
QWEN35 = dict(LLAMA, head_dim=16, layer_types=["linear_attention", "full_attention"], linear_num_key_heads=2)
QWEN35 |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 12}
GRANITE = dict(LLAMA, embedding_multiplier=3.0, attention_multiplier=0.2, residual_multiplier=0.4, logits_scaling=2.0)
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
GRANITE_MOE = dict(GRANITE, num_local_experts=5, num_experts_per_tok=2, tie_word_embeddings=True)
QWEN3_MOE = dict(LLAMA, head_dim=16, norm_topk_prob=True) | EXPERTS
QWEN35_MOE = dict(QWEN35, shared_expert_intermediate_size=20) | EXPERTS
QWEN4 = dict(QWEN35_MOE, hc_count=3, hc_lowrank=6, output_gate_type="sigmoid", ple_layer_ids=[2], split_ngram_parts=3)
QWEN4 |= {"ngram_vocab_size_base": 50, "heads_per_ngram": 2, "indexer_budget": 4, "indexer_compress_ratio": 2}
QWEN4 |= {"num_hidden_layers": 3, "layer_types": ["linear_attention", "linear_attention", "full_attention"]}
# With few heads, ReLU would tie many groups at 0.
QWEN4 |= {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 16}
TWO_TABLES = {"ple_layer_ids": [1, 2], "ngram_size": 4, "ple_embed_dim": 24, "seed": 7, "eos_token_id": [40, 2]}
GEMMA4_MOE = dict(LARGE_GEMMA4, enable_moe_block=True, num_experts=5, top_k_experts=2, moe_intermediate_size=12)
GPT_OSS = dict(LLAMA, head_dim=16, num_local_experts=5, num_experts_per_tok=2, sliding_window=5)
GEMMA2 = dict(LLAMA, head_dim=16, query_pre_attn_scalar=16, sliding_window=5, attn_logit_softcapping=2.0)
GROWING = dict(YARN, factor=16.0, original_max_position_embeddings=8, mscale=1.0, mscale_all_dim=1.0)
MINISTRAL3 = dict(LLAMA, head_dim=16, rope_parameters=dict(GROWING, llama_4_scaling_beta=0.5))
MIXTURES = {
    "granitemoe": ("granitemoe", GRANITE_MOE),
    "qwen3_moe": ("qwen3_moe", dict(QWEN3_MOE, norm_topk_prob=False, num_hidden_layers=3, mlp_only_layers=[1])),
    "qwen35_moe": ("qwen3_5_moe_text", QWEN35_MOE),
    "qwen4": ("qwen4_moe_text", QWEN4),
    "qwen4_preview": ("qwen4_exp_text", dict(QWEN4, output_gate_type=None, norm_topk_prob=False) | TWO_TABLES),
    "gemma4_moe": ("gemma4_text", GEMMA4_MOE),
    "gpt_oss": ("gpt_oss", dict(GPT_OSS, swiglu_limit=1.0)),
}
SIGHT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
QWEN_SIGHT = dict(SIGHT, depth=1, num_heads=2, out_hidden_size=32, num_position_embeddings=4)
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt2": ("gpt2", SIZES),
    "llama2": ("llama", dict(LLAMA, rope_parameters={"rope_type": "linear", "factor": 2.0}, attention_bias=True)),
    "llama3": ("llama", dict(LLAMA, rope_parameters=dict(LLAMA3, original_max_position_embeddings=32))),
    "mistral": ("mistral", dict(LLAMA, sliding_window=5)),
    "qwen2": ("qwen2", dict(LLAMA, use_sliding_window=True, sliding_window=5, max_window_layers=1)),
    "qwen3": ("qwen3", dict(LLAMA, head_dim=16, tie_word_embeddings=True)),
    "yarn": ("qwen3", dict(LLAMA, head_dim=16, rope_parameters=YARN)),
    "smollm3": ("smollm3", dict(LLAMA, no_rope_layer_interval=2, pad_token_id=0)),
    # Its text grows past the original context as it is written.
    "phi3": (
        "phi3",
        dict(PHI, rope_parameters=LONGROPE, partial_rotary_factor=0.75, original_max_position_embeddings=16),
    ),
    "gemma3": ("gemma3_text", dict(GEMMA3, rope_scaling={"rope_type": "linear", "factor": 8.0})),
    "gemma4_small": ("gemma4_text", SMALL_GEMMA4),
    "gemma4_large": ("gemma4_text", LARGE_GEMMA4),
    "qwen35": ("qwen3_5_text", QWEN35),
    "granite": ("granite", GRANITE),
    "gemma2": ("gemma2", GEMMA2),
    "ministral3": ("ministral3", MINISTRAL3),
    **MIXTURES,
    **{f"{name}_experts": case for name, case in MIXTURES.items() if name != "qwen4_preview"},
    "gemma3_sees": ("gemma3", {"text_config": GEMMA3, "vision_config": dict(SIGHT, image_size=32)}),
    "gemma4_sees": ("gemma4", {"text_config": SMALL_GEMMA4, "vision_config": dict(SIGHT, num_key_value_heads=2)}),
    "gemma4_unified": ("gemma4_unified", {"text_config": LARGE_GEMMA4, "vision_config": {"mm_embed_dim": 8}}),
    "qwen35_sees": ("qwen3_5", {"text_config": QWEN35, "vision_config": QWEN_SIGHT}),
    "qwen35_moe_sees": ("qwen3_5_moe", {"text_config": QWEN35_MOE, "vision_config": QWEN_SIGHT}),
    "qwen4_sees": ("qwen4_moe", {"text_config": QWEN4, "vision_config": QWEN_SIGHT}),
    "ministral3_sees": ("mistral3", {"text_config": dict(MINISTRAL3, model_type="ministral3"), "vision_config": SIGHT}),
    # Every expert is chosen, since f16 would break near ties in another way.
    "loud_gpt_oss": ("gpt_oss", dict(GPT_OSS, num_experts_per_tok=5)),
    "loud_gemma3": ("gemma3_text", GEMMA3),
    "loud_gemma4": ("gemma4_text", SMALL_GEMMA4),
    "loud_qwen35": ("qwen3_5_text", QWEN35),
    # transformers ignores these keys of other families.
    "llama_with_gemmas_keys": ("llama", dict(LLAMA, final_logit_softcapping=1.0, query_pre_attn_scalar=100)),
}
# All of these but the first two have a tied LM head.
MODULES_TO_SAVE = {
    "llama2": ["lm_head"],
    "yarn": ["embed_tokens", "norm"],
    "smollm3": ["lm_head"],
    "gemma3": ["embed_tokens"],
    "gemma4_small": ["embed_tokens", "lm_head"],
    "gemma4_large": ["embed_tokens", "lm_head"],
}


def load(folder: str | Path) -> Any:
    is_mistral3 = AutoConfig.from_pretrained(folder).model_type == "mistral3"
    auto: Any = AutoModelForImageTextToText if is_mistral3 else AutoModelForCausalLM
    loaded: Any = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    model, faults = loaded
    assert not any(faults.values()), faults
    return model


def usual_targets(model: Any) -> set[str]:
    """Attention and any shared expert. `all-linear` takes in the routed experts and the router in some families."""
    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    others = ("lm_head", "router.proj", "shared_expert_gate", "hyper_connection", ".ple.", "indexer")
    return {name for name in linear if not any(part in name for part in others)}


def adapt_experts(settings: LoraConfig) -> None:
    settings.target_modules = {"q_proj", "o_proj"}
    settings.target_parameters = ["experts.gate_up_proj", "experts.down_proj"]
    settings.rank_pattern, settings.alpha_pattern = {"experts.gate_up_proj": 2}, {"experts.down_proj": 5}


def record_case(case: Path, tokens: torch.Tensor) -> None:
    model = load(case / "base")
    new = model.generate(tokens[:1], max_new_tokens=8, do_sample=False, pad_token_id=0)[0, tokens.shape[1] :]
    if case.name == "phi3":
        # transformers' own loop loses the earlier tokens where the positions change.
        text = tokens[:1]
        for _ in range(8):
            text = torch.cat([text, model(text).logits[:, -1:].argmax(-1)], 1)
        new = text[0, tokens.shape[1] :]
    expected = {"tokens": tokens, "logits": model(tokens).logits, "new": new}
    settings = LoraConfig(r=4, lora_alpha=6, target_modules="all-linear", task_type="CAUSAL_LM")
    settings.fan_in_fan_out, settings.use_rslora = case.name == "gpt2", case.name == "qwen2"
    if case.name in ("mistral", "qwen3"):
        # peft then saves the output layer's own weight too. Qwen3's is tied.
        settings.target_modules = {"q_proj", "down_proj", "lm_head"}
    if case.name.endswith("_experts"):
        adapt_experts(settings)
    elif case.name.removesuffix("_sees") in MIXTURES:
        settings.target_modules = usual_targets(model)
    settings.modules_to_save = MODULES_TO_SAVE.get(case.name)
    settings.ensure_weight_tying = case.name == "gemma4_large"
    model = get_peft_model(model, settings).eval()
    model.save_pretrained(case / "first")
    optimizer, losses = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-3), []
    for _ in range(10):
        loss = model(tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    model.save_pretrained(case / "trained")
    expected |= {"losses": torch.tensor(losses), "trained_logits": model(tokens).logits}
    save_file({name: value.detach().contiguous() for name, value in expected.items()}, case / "expected.safetensors")


def record(cases: str, name: str | None = None) -> None:
    torch.manual_seed(0)
    if name:
        case = Path(cases, name.split("/")[-1])
        load(name).to(torch.bfloat16).save_pretrained(case / "base")
        tokenizer: Any = AutoTokenizer.from_pretrained(name)
        record_case(case, tokenizer(TEXT, return_tensors="pt").input_ids)
        return
    for family, (kind, sizes) in FAMILIES.items():
        model = random_model(kind, sizes)
        # The delta rule goes in chunks of 64.
        tokens = torch.randint(3, 97, (2, 70 if family == "qwen35" else 13))
        if family.startswith("qwen4"):
            # N-grams start afresh after it.
            tokens[0, 5] = 40 if family == "qwen4_preview" else 2
        if family.startswith("loud"):
            make_loud(model, tokens)
        dtype = {"llama3": torch.bfloat16, "mistral": torch.float16}.get(family, torch.float32)
        model.to(dtype).save_pretrained(Path(cases, family, "base"), max_shard_size="30KB")
        record_case(Path(cases, family), tokens)


def random_model(kind: str, sizes: dict[str, Any]) -> Any:
    auto: Any = AutoModelForImageTextToText if "vision_config" in sizes else AutoModelForCausalLM
    model = auto.from_config(AutoConfig.for_model(kind, **copy.deepcopy(sizes))).eval()
    scalars = [value for name, value in model.named_buffers() if name.endswith("layer_scalar")]
    for weight in [*model.parameters(), *scalars]:
        weight.data += 0.2 * torch.randn_like(weight)
    return model


def make_loud(model: Any, tokens: torch.Tensor) -> None:
    """Scales weights, as training has in the published models, until the activations overflow f16."""
    for name, weight in model.named_parameters():
        if name.endswith(("up_proj.weight", "gate_proj.weight", "v_proj.weight", "post_feedforward_layernorm.weight")):
            weight.data *= 500
        elif name.endswith("experts.down_proj"):
            weight.data *= 1e4
    assert not copy.deepcopy(model).half()(tokens, labels=tokens).loss.isfinite()


def verify(cases: str) -> None:
    for case in Path(cases).iterdir():
        tokens, ours = load_file(case / "expected.safetensors")["tokens"], load_file(case / "ours.safetensors")
        merged = [load(folder) for folder in case.glob("merged")]
        assert merged or case.name == "qwen3", case
        for model in [PeftModel.from_pretrained(load(case / "base"), case / "adapters"), *merged]:
            torch.testing.assert_close(model(tokens).logits, ours["logits"], atol=1e-3, rtol=0)
        print(f"{case.name}: peft loads the adapters, and transformers the merged model")


def generate(program: str, name: str) -> None:
    model, question = load(name), "What's 12 + 345? Say it in 中文,\n  please."
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    user, system = {"role": "user", "content": question}, {"role": "system", "content": "Be brief."}
    chat = {"add_generation_prompt": True, "return_dict": False}
    for flags, prompt_ids in [
        ([], tokenizer(question).input_ids),
        (["--chat"], tokenizer.apply_chat_template([user], **chat)),
        (["--chat", "--system", system["content"]], tokenizer.apply_chat_template([system, user], **chat)),
    ]:
        command = [program, "generate", "--device", "cpu", "--model", name, "--prompt", question, "--tokens", "16"]
        ours = json.loads(subprocess.check_output([*command, "--temperature", "0", "--json", *flags]))
        all_ids = model.generate(torch.tensor([prompt_ids]), max_new_tokens=16, do_sample=False)[0].tolist()
        assert (ours["prompt_ids"], ours["new_ids"]) == (prompt_ids, all_ids[len(prompt_ids) :]), (ours, all_ids)
        assert ours["text"] == tokenizer.decode(ours["new_ids"] if flags else all_ids, skip_special_tokens=True)
        print(f"transformers agrees with {ours['text']!r}")


if __name__ == "__main__":
    jobs: dict[str, Any] = {"record": record, "verify": verify, "generate": generate}
    jobs[sys.argv[1]](*sys.argv[2:])
