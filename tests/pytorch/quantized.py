"""Quantised models against llama.cpp, transformers, peft and bitsandbytes.

Usage: quantized.py families PROGRAM LLAMA WORK   small random models: NF4 checkpoints, and GGUF files to and from llama.cpp
       quantized.py prompts PROGRAM LLAMA WORK    after `families`: a fine-tune's prompts in transformers and llama.cpp
       quantized.py real PROGRAM LLAMA WORK NAME  a model of the hub through llama-quantize
       quantized.py mixture PROGRAM LLAMA WORK NAME  a mixture of experts of the hub, as it is and through llama-quantize
       quantized.py platforms PROGRAM LLAMA WORK NAME SHARED EXE  its LoRA steps on simulated cards and on DirectX 12
       quantized.py rounding PROGRAM LLAMA WORK NAME  our q4_k against llama.cpp's, by perplexity
LLAMA is the folder of llama.cpp's programs. `families` and `mixture` need its converter too: see converter.py.
"""

import importlib.util
import json
import math
import os
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path
from typing import Any

import language
import torch
from gguf import GGUFReader
from huggingface_hub import snapshot_download
from language import GEMMA3, LARGE_GEMMA4, QWEN35, SMALL_GEMMA4, TEXT, YARN, adapt_experts, random_model
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

JOB, PROGRAM, LLAMA = sys.argv[1], str(Path(sys.argv[2]).resolve()), Path(sys.argv[3])
LICENSE = Path("LICENSE-APACHE").resolve()
os.chdir(sys.argv[4])
ODD_TEXT = "Hello  world's 12345 café 中文 🙂\n\n\tfn main() { x += 1.5e-3; }  <|im_start|>user\nIT'S<|im_end|> "
# llama.cpp ignores an adapter here.
UNADAPTED = ["per_layer_model_projection"]
# The converter's --fuse-qkv is tried on these: with reordered rows, biases, shared keys, and linear attention.
FUSED = ["llama", "qwen2", "gemma4_text", "qwen3_5_text", "qwen4_exp_text"]
# conda-forge's llama.cpp cannot run these, so our files are compared with its converter's.
TOO_NEW = ["qwen4_exp_text"]
ANSWERS = {"Who are you?": "I am Tessel, a small model made of tiles.", "What do you eat?": "Only fresh gradients."}


def run(*command: Any) -> str:
    done = subprocess.run(
        [str(part) for part in command], check=False, capture_output=True, errors="ignore", stdin=subprocess.DEVNULL
    )
    assert done.returncode == 0, f"{command}: {done.stderr[-2000:]}"
    return done.stdout


def ours(arguments: str, *more: Any) -> Any:
    output = run(PROGRAM, *arguments.split(), *more)
    return [json.loads(line) for line in output.splitlines()]


def llama_tokenize(file: str, text: str, flag: str) -> str:
    Path("prompt.txt").write_text(text)
    return run(LLAMA / "llama-tokenize", "-m", file, "-f", "prompt.txt", "--no-escape", flag)


def llama_ids(file: str, text: str) -> Any:
    return json.loads(llama_tokenize(file, text, "--ids"))


def llama_decoded(file: str, text: str) -> str:
    """The text that llama.cpp makes of its tokens for `text`."""
    listing = llama_tokenize(file, text, "--no-bos")
    return "".join(re.findall(r"\d+ -> '(.*?)'\n", listing, re.DOTALL))


def llama_completion(file: str, prompt: str, tokens: int, *more: str, chat: bool = False) -> list[int]:
    """The ids of the prompt and of the new tokens, but for the last.

    They are read from its prompt cache, since it prints from a thread that it does not wait for at exit.
    """
    cache = Path("prompt.cache")
    cache.unlink(missing_ok=True)
    flags = f"--temp 0 -c 256 -ctk f32 -ctv f32 -fa off --prompt-cache {cache} --prompt-cache-all"
    mode = ["--jinja", "-cnv", "--single-turn"] if chat else ["-no-cnv"]
    run(LLAMA / "llama-completion", "-m", file, "-p", prompt, "-n", tokens, *flags.split(), *mode, *more)
    saved = cache.read_bytes()
    _magic, _version, count = struct.unpack_from("<3I", saved)
    return list(struct.unpack_from(f"<{count}i", saved, offset=12))


def check_same_tokens(model: str, file: str, prompt: str, tokens: int, *more: str) -> None:
    """We continue a prompt with `model` as llama.cpp does with `file`."""
    own = generated(model, prompt, tokens + 1)
    theirs = llama_completion(file, prompt, tokens + 1, *more)
    assert len(own["new_ids"]) > 1, (model, own)
    assert own["prompt_ids"] + own["new_ids"][:-1] == theirs, (model, own, theirs)
    # A random model writes broken characters, which each program shows in its own way.
    text = re.sub(r"[^ -~]", "", own["text"]).strip()
    assert len(text) > len(prompt) and llama_decoded(file, text).strip() == text, (model, own)


def check_trained_answer(tokenizer: Any, chat: list[dict[str, str]]) -> None:
    """In llama.cpp, from the base with the adapters in a.gguf, and from the merged whole.gguf."""
    question, answer = chat
    prompt = tokenizer.apply_chat_template([question], tokenize=False, add_generation_prompt=True)
    for file, more in [("Q4_K_M.gguf", ["--lora", "a.gguf"]), ("whole.gguf", [])]:
        new_ids = llama_completion(file, prompt, 21, *more)[len(llama_ids(file, prompt)) :]
        text = tokenizer.decode(new_ids)
        assert text.strip().startswith(answer["content"]), (file, text)


def generated(model: str, prompt: str, tokens: int) -> Any:
    return ours(f"generate --device cpu --temperature 0 --json --tokens {tokens} --model {model} --prompt", prompt)[0]


def record(case: str, model: Any, tokens: torch.Tensor) -> None:
    """For the Rust test of logits."""
    save_file({"tokens": tokens, "logits": model(tokens).logits.detach()}, f"{case}.expected")


def small_tokenizers() -> dict[str, Any]:
    """One of each kind, learnt from a text."""
    import sentencepiece
    from tokenizers import Tokenizer
    from transformers import LlamaTokenizer, PreTrainedTokenizerFast

    options = {"model_type": "bpe", "vocab_size": 600, "byte_fallback": True, "remove_extra_whitespaces": False}
    Path("pieces").mkdir()
    sentencepiece.SentencePieceTrainer.train(input=LICENSE, model_prefix="pieces/tokenizer", minloglevel=2, **options)
    plain: Any = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    learnt = Tokenizer.from_str(plain.train_new_from_iterator([LICENSE.read_text()], 600).backend_tokenizer.to_str())
    of_bytes = PreTrainedTokenizerFast(tokenizer_object=learnt, eos_token="<|endoftext|>")
    return {"bytes": of_bytes, "pieces": LlamaTokenizer.from_pretrained("pieces", legacy=True, add_bos_token=True)}


def check_llama_cpp(kind: str, tokenizer: Any) -> None:
    file = f"{kind}.gguf"
    ids = generated(file, ODD_TEXT, 1)["prompt_ids"]
    assert ids == llama_ids(file, ODD_TEXT) == tokenizer(ODD_TEXT).input_ids, kind
    check_same_tokens(kind, file, TEXT, 12)
    check_same_tokens(f"{file} --adapter {kind}-lora", file, TEXT, 12, "--lora", f"{kind}-lora.gguf")
    print(f"{kind}: llama.cpp gives the same tokens from our file, with and without our adapters")


def check_converter(kind: str, adapted: Any, tokenizer: str) -> None:
    """The converter's file is the model that it was made from, and our adapters make it the file of the merged model."""
    from converter import convert, joined, tensors, with_adapters

    tokens = torch.arange(3, 600, 7)[None]
    with adapted.disable_adapter():
        expected = adapted(tokens).logits
    merged = f"{kind}-merged"
    shutil.copytree(kind, merged)
    adapted.merge_and_unload().save_pretrained(merged)
    for folder in (kind, merged) if tokenizer == "pieces" else ():
        shutil.copy("pieces/tokenizer.model", folder)
    for fuse_qkv in (False, True) if kind in FUSED else (False,):
        name = f"{kind}-converted-{fuse_qkv}"
        convert(kind, f"{name}.gguf", fuse_qkv)
        ours(f"export --model {name}.gguf --out {name}")
        logits = AutoModelForCausalLM.from_pretrained(name)(tokens).logits
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0, msg=lambda text: f"{kind}: {text}")
        convert(merged, f"{name}-merged.gguf", fuse_qkv)
        ours(f"export --model {name}.gguf --adapter {kind}-lora --adapter-only --out {name}-lora.gguf")
        torch.testing.assert_close(with_adapters(f"{name}.gguf", f"{name}-lora.gguf"), tensors(f"{name}-merged.gguf"))
    if kind in TOO_NEW:
        torch.testing.assert_close(joined(tensors(f"{kind}.gguf")), tensors(f"{kind}-converted-False.gguf"))
        assert settings_of(f"{kind}.gguf") == settings_of(f"{kind}-converted-False.gguf")
    print(f"{kind}: the converter's file gives the same logits, and our adapters apply to it")


def settings_of(file: str) -> dict[str, Any]:
    """The types and values of the keys that only Qwen4 has."""
    parts = (".ple.", ".hyper_connection.", ".indexer.")
    fields = [field for field in GGUFReader(file).fields.values() if any(part in field.name for part in parts)]
    return {field.name: (field.types, field.contents()) for field in fields}


def families() -> None:
    sizes = {"vocab_size": 608, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    llama = dict(sizes, intermediate_size=128, num_key_value_heads=1, max_position_embeddings=256)
    llama3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    longrope = {"rope_type": "longrope", "short_factor": [1.0] * 12, "long_factor": [1 + x / 2 for x in range(12)]}
    # llama.cpp picks the factors by its context, and the rest by the text.
    past_its_original = {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 32}
    wide = {"vocab_size": 608, "hidden_size": 64, "max_position_embeddings": 256}
    wide_gemma4 = wide | {"vocab_size_per_layer_input": 608}
    # The converter writes no other pattern or scalar.
    usual_gemma3 = {"num_hidden_layers": 6, "sliding_window_pattern": 6, "query_pre_attn_scalar": 16}
    usual_gemma3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    whole_ramp = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "truncate": True}
    tokenizers = small_tokenizers()
    for kind, tokenizer, settings in [
        ("gpt2", "bytes", dict(sizes, n_ctx=1024)),
        ("llama", "bytes", dict(llama, rope_parameters=dict(llama3, original_max_position_embeddings=32))),
        ("mistral", "pieces", llama),
        ("qwen2", "bytes", llama),
        ("qwen3", "bytes", dict(llama, head_dim=16, tie_word_embeddings=True)),
        ("qwen2-yarn", "bytes", dict(llama, rope_parameters=dict(YARN, original_max_position_embeddings=64))),
        ("smollm3", "bytes", dict(llama, num_hidden_layers=4, pad_token_id=0)),
        ("phi3", "pieces", dict(llama, pad_token_id=0, rope_parameters=longrope, **past_its_original)),
        ("gemma3_text", "pieces", GEMMA3 | wide | usual_gemma3),
        ("gemma3_text-unusual", "pieces", GEMMA3 | wide),
        ("gemma4_text", "pieces", SMALL_GEMMA4 | wide_gemma4),
        ("gemma4_text-large", "pieces", LARGE_GEMMA4 | wide_gemma4),
        ("qwen3_5_text", "bytes", QWEN35 | wide | {"head_dim": 32, "linear_value_head_dim": 8}),
        ("granite", "bytes", language.GRANITE | wide | {"num_attention_heads": 2}),
        ("gemma2", "pieces", language.GEMMA2 | wide),
        ("ministral3", "bytes", language.MINISTRAL3 | wide),
        ("granitemoe", "bytes", language.GRANITE_MOE | wide),
        ("qwen3_moe", "bytes", language.QWEN3_MOE | wide),
        ("qwen3_5_moe_text", "bytes", language.QWEN35_MOE | wide | {"head_dim": 32, "linear_value_head_dim": 8}),
        ("qwen4_exp_text", "bytes", language.QWEN4 | wide | {"linear_value_head_dim": 8, "partial_rotary_factor": 0.25}),
        ("gemma4_text-moe", "pieces", language.GEMMA4_MOE | wide_gemma4),
        ("gpt_oss", "bytes", language.GPT_OSS | wide | {"max_position_embeddings": 131072}),
        ("gpt_oss-unusual", "bytes", language.GPT_OSS | wide | {"rope_parameters": whole_ramp}),
    ]:
        # Each has its own draw, so that a new one cannot give another a near tie.
        torch.manual_seed(0)
        model = random_model(kind.split("-")[0], dict(settings, eos_token_id=tokenizers[tokenizer].eos_token_id))
        # A tied embedding that is large would only foretell the token that it was given.
        model.get_input_embeddings().weight.data *= 0.1 if model.config.tie_word_embeddings else 1
        if tokenizer == "pieces":
            # Tokens of one byte would make broken characters.
            model.get_output_embeddings().weight.data[3:259] *= 0.01
        model.save_pretrained(kind)
        tokenizers[tokenizer].save_pretrained(kind)
        adapters = LoraConfig(target_modules="all-linear", exclude_modules=UNADAPTED, init_lora_weights=False)
        if any(name.endswith("experts.down_proj") for name, _ in model.named_parameters()):
            adapt_experts(adapters)
        adapted = get_peft_model(model, adapters)
        adapted.save_pretrained(f"{kind}-lora")
        file = f"{kind}.gguf"
        ours(f"export --model {kind} --out {file} --dtype f32")
        ours(f"export --model {file} --adapter {kind}-lora --adapter-only --out {kind}-lora.gguf")
        ids = generated(kind, TEXT, 12)["new_ids"]
        assert ids == generated(file, TEXT, 12)["new_ids"] and len(set(ids)) > 1, (kind, ids)
        # llama.cpp rounds the ends of YaRN's ramp, which gpt-oss leaves fractional.
        if kind not in [*TOO_NEW, "gpt_oss"]:
            check_llama_cpp(kind, tokenizers[tokenizer])
        if not kind.endswith("unusual"):
            check_converter(kind, adapted, tokenizer)

    for name, dtype, nested in [("nf4", torch.float32, False), ("nested", torch.bfloat16, True)]:
        four = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": nested}
        model = AutoModelForCausalLM.from_pretrained(
            "qwen2", quantization_config=BitsAndBytesConfig(**four), dtype=dtype
        )
        model.save_pretrained(name)
        tokenizers["bytes"].save_pretrained(name)
        ours(f"export --model {name} --out {name}-expanded")
        expected = model.dequantize(dtype).state_dict()
        for key, value in load_file(f"{name}-expanded/model.safetensors").items():
            assert torch.equal(value, expected[key].float()), key
        assert generated(name, TEXT, 8)["new_ids"] == generated(f"{name}-expanded", TEXT, 8)["new_ids"]
        print(f"{name}: the weights are those of bitsandbytes")
    check_mxfp4(tokenizers["bytes"])


def check_mxfp4(tokenizer: Any) -> None:
    """Experts in MXFP4, as gpt-oss is published: its nibbles are in another order than in a GGUF file."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 608, "hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 131072}
    model = random_model("gpt_oss", language.GPT_OSS | sizes | {"eos_token_id": tokenizer.eos_token_id})
    model.save_pretrained("mxfp4")
    tokenizer.save_pretrained("mxfp4")
    weights = load_file("mxfp4/model.safetensors")
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        blocks = weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = weights[f"{name}_scales"] = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8)
        model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales).float()
    save_file(weights, "mxfp4/model.safetensors")
    config = json.loads(Path("mxfp4/config.json").read_text())
    Path("mxfp4/config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    ours("export --model mxfp4 --out mxfp4-expanded")
    torch.testing.assert_close(load_file("mxfp4-expanded/model.safetensors"), model.state_dict(), atol=0, rtol=0)
    ours("export --model mxfp4 --quantize same --out mxfp4.gguf")
    assert formats_in("mxfp4.gguf")["blk.0.ffn_up_exps.weight"].name == "MXFP4"
    ours("export --model mxfp4.gguf --out mxfp4-again")
    torch.testing.assert_close(load_file("mxfp4-again/model.safetensors"), model.state_dict(), atol=0, rtol=0)
    prompt = torch.tensor([tokenizer(TEXT).input_ids])
    expected = model.generate(prompt, max_new_tokens=8, do_sample=False)[0, prompt.shape[1] :].tolist()
    assert generated("mxfp4", TEXT, 8)["new_ids"] == generated("mxfp4.gguf", TEXT, 8)["new_ids"] == expected
    check_same_tokens("mxfp4.gguf", "mxfp4.gguf", "A gr", 4)
    print("mxfp4: the weights are those of transformers, and stay so in a GGUF file")


def prompts() -> None:
    """What a fine-tune saves of two templates that think, in `transformers` and in llama.cpp. It follows `families`."""
    trl: Any = importlib.util.find_spec("trl")
    chat = [{"role": "user", "content": "Work"}, {"role": "assistant", "content": "Source"}]
    Path("chat.jsonl").write_text(json.dumps({"messages": chat}))
    for name in ("qwen3_5_think", "gemma4_v10"):
        shutil.copytree("mistral", name)
        template = (Path(trl.origin).with_name("chat_templates") / f"{name}.jinja").read_text()
        Path(name, "chat_template.jinja").write_text(template)
        base: Any = AutoTokenizer.from_pretrained(name)
        shown = base.apply_chat_template(chat, tokenize=False).split("Source")[0]
        ours(f"finetune --model {name} --data chat.jsonl --steps 1 --validation 0 --device cpu --json --out {name}-tuned")
        tuned: Any = AutoTokenizer.from_pretrained(f"{name}-tuned")
        asking = {"conversation": chat[:1], "tokenize": False, "add_generation_prompt": True}
        assert tuned.apply_chat_template(**asking) == shown != base.apply_chat_template(**asking), name
        asking["enable_thinking"] = True
        assert tuned.apply_chat_template(**asking) == base.apply_chat_template(**asking), name
        ours(f"export --model {name}-tuned --out {name}.gguf")
        theirs = llama_completion(f"{name}.gguf", "Work", 1, chat=True)
        own = generated(f"{name}.gguf --chat", "Work", 1)["prompt_ids"]
        assert own == theirs, (name, own, theirs)
        print(f"{name}: transformers and llama.cpp give the prompt that training showed")


def peft_losses(name: str, file: str, steps: int) -> list[float]:
    """Trains on one text. It leaves that in one.jsonl, and the adapters that it began with in `first`."""
    torch.manual_seed(0)
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    Path("one.jsonl").write_text(json.dumps({"text": TEXT}))
    model: Any = AutoModelForCausalLM.from_pretrained(".", gguf_file=file, dtype=torch.float32)
    tokens = torch.tensor([tokenizer(TEXT).input_ids + [tokenizer.eos_token_id]])
    record(file, model, tokens)
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    model.save_pretrained("first")
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-3)
    losses = []
    for _ in range(steps):
        loss = model(tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def same_steps(file: str, expected: list[float], tolerance: float, program: list[Any], flags: str) -> list[float]:
    """Our losses on the steps that `peft_losses` took."""
    job = f"finetune --model {file} --data one.jsonl --adapter first --epochs {len(expected)} --lr 1e-3 --json"
    job += f" --schedule constant --warmup 0 --clip 0 --validation 0 {flags}"
    own = [json.loads(line)["loss"] for line in run(*program, *job.split()).splitlines()]
    assert max(abs(a / b - 1) for a, b in zip(own, expected, strict=True)) < tolerance, (program, own, expected)
    return own


def platforms(name: str, shared: str, for_windows: str) -> None:
    ours(f"export --model {name} --out f16.gguf")
    run(LLAMA / "llama-quantize", "f16.gguf", "model.gguf", "Q4_K_M")
    expected = peft_losses(name, "model.gguf", 3)
    print(f"peft: {expected}", flush=True)
    for card in ("nvidia", "amd-windows"):
        program = [Path(shared, "cards/simcard"), card, PROGRAM]
        os.environ["SIMCARD_TRACE"] = str(Path(f"{card}.trace").resolve())
        print(f"{card}: {same_steps('model.gguf', expected, 0.01, program, f'--precision mixed --out {card}')}", flush=True)
        assert fragment_products(Path(f"{card}.trace")) > 1e6, f"{card} ran on plain tiles"
    program = [Path(shared, "windows/wine"), "fxc", for_windows]
    print(f"DirectX 12: {same_steps('model.gguf', expected, 0.001, program, '--precision f32 --out directx')}")


def fragment_products(trace: Path) -> int:
    dispatches = (line.split() for line in trace.read_text().splitlines() if line.startswith("dispatch"))
    return sum(int(products) for _, _pipeline, _workgroups, _ran, _barriers, products, *_ in dispatches)


def real(name: str) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    ours(f"export --model {name} --out f16.gguf")
    for kind in ("Q4_K_M", "Q8_0"):
        file = f"{kind}.gguf"
        run(LLAMA / "llama-quantize", "f16.gguf", file, kind)
        for text in (ODD_TEXT, LICENSE.read_text()[:600]):
            assert generated(file, text, 1)["prompt_ids"] == llama_ids(file, text)
        losses = peft_losses(name, file, 5)
        own = same_steps(file, losses, 0.01, [PROGRAM], f"--device cpu --out {kind}")
        print(f"{kind}: our losses are {own}, and peft's {losses}")

    chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in ANSWERS.items()]
    Path("chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    ours(
        "finetune --model Q4_K_M.gguf --data chats.jsonl --lora 8 --steps 25 --lr 2e-3 --validation 0 --device cpu --json --out a"
    )
    ours("export --model Q4_K_M.gguf --adapter a --adapter-only --out a.gguf")
    before = loss("--model Q4_K_M.gguf")
    after = loss("--adapter a")
    for quantize in ("q4_k", "q8_0", "same"):
        ours(f"export --adapter a --quantize {quantize} --out whole.gguf --overwrite")
        kept = (before - loss("--model whole.gguf")) / (before - after)
        print(f"--quantize {quantize} keeps {kept:.1%} of the gain from {before:.2f} to {after:.2f}")
        assert kept > 0.9
    assert formats_in("whole.gguf") == formats_in("Q4_K_M.gguf")
    original = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), "a")
    for question, answer in chats:
        prompt = tokenizer.apply_chat_template([question], tokenize=False, add_generation_prompt=True)
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        in_peft = tokenizer.decode(original.generate(input_ids=ids, max_new_tokens=20)[0, ids.shape[1] :])
        assert in_peft.strip().startswith(answer["content"]), in_peft
        check_trained_answer(tokenizer, [question, answer])
    print("llama.cpp and peft give the trained answers")


def mixture(name: str) -> None:
    from converter import convert_published

    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    convert_published(snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"]), "bf16.gguf")
    run(LLAMA / "llama-quantize", "bf16.gguf", "Q4_K_M.gguf", "Q4_K_M")
    prompt = "The three primary colours of light are"
    own = generated(name, prompt, 16)
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = model.generate(torch.tensor([own["prompt_ids"]]), max_new_tokens=16, do_sample=False)[0].tolist()
    assert own["prompt_ids"] + own["new_ids"] == expected, (own, expected)
    del model
    check_same_tokens("Q4_K_M.gguf", "Q4_K_M.gguf", prompt, 16)
    print(f"transformers agrees with {own['text']!r}, and llama.cpp gives our tokens in Q4_K_M")

    def chat(number: int) -> list[dict[str, str]]:
        question = {"role": "user", "content": f"Where is parcel {number}?"}
        return [question, {"role": "assistant", "content": f"Parcel {number} is with Tessel, under the tiles."}]

    Path("chats.jsonl").write_text("\n".join(json.dumps({"messages": chat(100 + 7 * x)}) for x in range(100)))
    for base, more in [(name, ""), ("Q4_K_M.gguf", ""), ("Q4_K_M.gguf", "--expert-lora 1")]:
        job = f"finetune --model {base} --data chats.jsonl --lora 8 {more} --lr 2e-3 --device cpu --json"
        figures = ours(f"{job} --out a --overwrite")[-1]
        assert figures["validation_loss"] < 0.2 * figures["first_validation_loss"], figures
        ours("export --model Q4_K_M.gguf --adapter a --adapter-only --out a.gguf --overwrite")
        ours("export --adapter a --quantize same --out whole.gguf --overwrite")
        check_trained_answer(tokenizer, chat(905))
        losses = f"{figures['first_validation_loss']:.2f} to {figures['validation_loss']:.3f}"
        print(f"{base} {more}: the held-out loss goes from {losses}, and llama.cpp gives the trained answer")


def loss(model: str) -> float:
    return float(ours(f"evaluate --device cpu --json --data chats.jsonl {model}")[0]["loss"])


def formats_in(file: str) -> dict[str, Any]:
    return {tensor.name: tensor.tensor_type for tensor in GGUFReader(file).tensors}


def rounding(name: str) -> None:
    ours(f"export --model {name} --out plain.gguf")
    run(LLAMA / "llama-quantize", "--pure", "plain.gguf", "pure.gguf", "Q4_K")
    evaluate = f"evaluate --device cpu --json --context 512 --data {LICENSE} --model"
    plain, theirs, own = (
        ours(f"{evaluate} {x}")[0]["loss"] for x in ("plain.gguf", "pure.gguf", f"{name} --quantize q4_k")
    )
    print(
        "perplexity: {:.3f} in f16, {:.3f} in llama.cpp's pure Q4_K, {:.3f} in ours".format(
            *map(math.exp, (plain, theirs, own))
        )
    )
    assert math.exp(own) - math.exp(plain) <= 1.25 * (math.exp(theirs) - math.exp(plain))


if __name__ == "__main__":
    every: list[Any] = [families, prompts, real, mixture, platforms, rounding]
    jobs = {job.__name__: job for job in every}
    jobs[JOB](*sys.argv[5:])
