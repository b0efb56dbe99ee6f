"""quantized.py PROGRAM LLAMA NAME: fine-tuning and decoding on a model of the hub in Q4_K_M, as ratios in one run.

LLAMA is the folder of llama.cpp's programs. The output is a Markdown table.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

PROGRAM, LLAMA, NAME = Path(sys.argv[1]).resolve(), Path(sys.argv[2]), sys.argv[3]
TEXT, CONTEXT, STEPS = Path("LICENSE-APACHE").resolve(), 256, 3


def run(program: Path, arguments: str) -> tuple[str, int]:
    """Its output, and the most memory that it had."""
    child = subprocess.Popen(
        [program, *arguments.split()], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )
    output = child.stdout.read() if child.stdout else ""
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, arguments
    return output, usage.ru_maxrss << 10


def our_step(model: str, device: str) -> float:
    """Tokens a second, in the second of two epochs, so that no shader is being built."""
    flags = f"--lora 16 --batch 1 --context {CONTEXT} --validation 0 --epochs 2 --out out --overwrite --json"
    output, _ = run(PROGRAM, f"finetune --model {model} --data text.txt --device {device} {flags}")
    return float(json.loads(output.splitlines()[-1])["examples_per_second"]) * CONTEXT


def peft_step() -> float:
    # Imported last, since a child's peak memory starts from that of its parent.
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    four = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model: Any = AutoModelForCausalLM.from_pretrained(NAME, quantization_config=four, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad])
    tokens, times = torch.randint(1000, (1, CONTEXT)), []
    for _ in range(STEPS + 1):
        start = time.perf_counter()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
    return CONTEXT * STEPS / sum(times[1:])


def row(what: str, ours: float, other: float) -> None:
    print(f"| {what} | {ours:.1f} | {other:.1f} | {ours / other:.2f} |")


def main() -> None:
    Path("text.txt").write_text(TEXT.read_text()[: 5 * CONTEXT * STEPS + CONTEXT])
    run(PROGRAM, f"export --model {NAME} --out f16.gguf")
    run(LLAMA / "llama-quantize", "f16.gguf q4.gguf Q4_K_M")
    print("| What | Q4_K_M | Beside | Ratio |\n|---|--:|--:|--:|")
    output, memory = run(
        PROGRAM, "generate --model q4.gguf --device cpu --prompt Once --tokens 64 --temperature 0 --json"
    )
    theirs, _ = run(LLAMA / "llama-bench", "-m q4.gguf -p 0 -n 64 -r 2 -ngl 0 -o json")
    row(
        "Decoding on the CPU, beside `llama-bench`: tokens/s",
        json.loads(output)["tokens_per_second"],
        json.loads(theirs)[0]["avg_ts"],
    )
    row("The host's memory for that, beside the file: MiB", memory / 2**20, Path("q4.gguf").stat().st_size / 2**20)
    on_cpu = our_step("q4.gguf", "cpu")
    row("A step on the CPU, beside f16: tokens/s", on_cpu, our_step("f16.gguf", "cpu"))
    row("The same, beside `peft` with `bitsandbytes`' NF4", on_cpu, peft_step())
    row("A step on the GPU, beside f16: tokens/s", our_step("q4.gguf", "gpu"), our_step("f16.gguf", "gpu"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
