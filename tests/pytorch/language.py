"""Language models against transformers and peft.

Usage: language.py record CASES [NAME]   small random models of each family, or one of the hub's, for the Rust test
       language.py verify CASES          loads the adapters and merged models that the Rust test then saved
       language.py generate PROGRAM NAME runs `tilegrad generate`, with and without --chat
       language.py embed EXAMPLE         runs the example of sentence embeddings
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

TEXT = (
    "A graphics card can train a small model in a few minutes, if its kernels keep the tensor cores busy. "
    "Radeons read their fragments along the terms, so eleven quiet engineers turned every factor before breakfast."
)
SIZES = {
    "vocab_size": 97,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
}
LLAMA = dict(SIZES, intermediate_size=48, num_key_value_heads=2)
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt2": ("gpt2", SIZES),
    "llama2": ("llama", dict(LLAMA, rope_parameters={"rope_type": "linear", "factor": 2.0}, attention_bias=True)),
    "llama3": ("llama", dict(LLAMA, rope_parameters=dict(LLAMA3, original_max_position_embeddings=32))),
    "mistral": ("mistral", dict(LLAMA, sliding_window=5)),
    "qwen2": ("qwen2", dict(LLAMA, use_sliding_window=True, sliding_window=5, max_window_layers=1)),
    "qwen3": ("qwen3", dict(LLAMA, head_dim=16, tie_word_embeddings=True)),
}


def load(folder: str | Path) -> Any:
    loaded: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    model, faults = loaded
    assert not any(faults.values()), faults
    return model


def record_case(case: Path, tokens: torch.Tensor) -> None:
    model = load(case / "base")
    new = model.generate(tokens[:1], max_new_tokens=8, do_sample=False, pad_token_id=0)[0, tokens.shape[1] :]
    expected = {"tokens": tokens, "logits": model(tokens).logits, "new": new}
    settings = LoraConfig(r=4, lora_alpha=6, target_modules="all-linear", task_type="CAUSAL_LM")
    settings.fan_in_fan_out, settings.use_rslora = case.name == "gpt2", case.name == "qwen2"
    if case.name in ("mistral", "qwen3"):
        # peft then saves the output layer's own weight too. Qwen3's is tied.
        settings.target_modules = {"q_proj", "down_proj", "lm_head"}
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
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes, bos_token_id=1, eos_token_id=2))
        for weight in model.parameters():
            weight.data += 0.2 * torch.randn_like(weight)
        dtype = {"llama3": torch.bfloat16, "mistral": torch.float16}.get(family, torch.float32)
        model.to(dtype).save_pretrained(Path(cases, family, "base"), max_shard_size="30KB")
        record_case(Path(cases, family), torch.randint(3, 97, (2, 13)))


def verify(cases: str) -> None:
    for case in Path(cases).iterdir():
        tokens, ours = load_file(case / "expected.safetensors")["tokens"], load_file(case / "ours.safetensors")
        merged = [load(folder) for folder in case.glob("merged")]
        assert merged or case.name == "qwen3"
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


def embed(example: str) -> None:
    name, sentences = "sentence-transformers/all-MiniLM-L6-v2", ["A café's cat sits on the mat.", "Markets fell."]
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    batch = tokenizer(sentences, padding=True, return_tensors="pt")
    features = AutoModel.from_pretrained(name)(**batch).last_hidden_state
    ours = [json.loads(line) for line in subprocess.check_output([example, *sentences]).splitlines()]
    error = (torch.tensor(ours) - F.normalize((features * batch.attention_mask[..., None]).sum(1))).abs().max().item()
    assert error < 1e-4, error
    print(f"the sentence embeddings differ by {error:.1e}")


if __name__ == "__main__":
    jobs: dict[str, Any] = {"record": record, "verify": verify, "generate": generate, "embed": embed}
    jobs[sys.argv[1]](*sys.argv[2:])
