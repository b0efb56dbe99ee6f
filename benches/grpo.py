"""Times GRPO's steps on the CPU, in tilegrad and then in trl, with the same prompts and settings.

Usage: grpo.py PROGRAM [TOKENS]
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import datasets  # type: ignore[import-untyped]
import peft
import trl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, PROMPTS, SAMPLES, RANK = 3, 4, 8, 16
# Hardly any group is tied, so tilegrad skips no pass.
REWARD = "import json, sys\nfor line in sys.stdin: print(len(json.loads(line)['completion']))"


def examples() -> list[dict[str, Any]]:
    draw = random.Random(0)

    def example() -> dict[str, Any]:
        boxes, pens, sold = draw.randint(3, 9), draw.randint(11, 30), draw.randint(2, 20)
        question = f"A shop has {boxes} boxes of {pens} pens, and sells {sold} pens. How many are left? Explain."
        return {"prompt": [{"role": "user", "content": question}]}

    return [example() for _ in range(STEPS * PROMPTS)]


def ours(program: str, tokens: int, folder: Path) -> tuple[float, float]:
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in examples()))
    (folder / "reward.py").write_text(REWARD)
    flags = f"--model {MODEL} --data {folder}/data.jsonl --out {folder}/run --device cpu --validation 0 --json"
    flags += f" --lora {RANK} --batch {PROMPTS} --samples {SAMPLES} --tokens {tokens}"
    command = [program, "finetune", *flags.split(), "--reward-command", f"{sys.executable} {folder}/reward.py"]
    epoch = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return epoch["seconds"] / STEPS, epoch["completion_tokens"]


def theirs(tokens: int, folder: Path) -> tuple[float, float]:
    def length(completions: list[Any], **_: Any) -> list[float | None]:
        return [len(turns[0]["content"]) for turns in completions]

    library: Any = trl
    settings = library.GRPOConfig(
        output_dir=str(folder),
        per_device_train_batch_size=PROMPTS * SAMPLES,
        num_generations=SAMPLES,
        max_completion_length=tokens,
        max_steps=STEPS,
        logging_steps=STEPS,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        save_strategy="no",
        report_to=[],
    )
    adapters = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    data = datasets.Dataset.from_list(examples())
    trainer = library.GRPOTrainer(MODEL, reward_funcs=length, args=settings, train_dataset=data, peft_config=adapters)
    seconds = trainer.train().metrics["train_runtime"]
    return seconds / STEPS, trainer.state.log_history[0]["completions/mean_length"]


def main() -> None:
    tokens = int(sys.argv[2]) if len(sys.argv) > 2 else 64
    with tempfile.TemporaryDirectory() as folder:
        own_seconds, own_tokens = ours(sys.argv[1], tokens, Path(folder))
        peer_seconds, peer_tokens = theirs(tokens, Path(folder))
    print(f"tilegrad  {own_seconds:.1f} s a step, {own_tokens:.1f} tokens a sample")
    print(f"trl       {peer_seconds:.1f} s a step, {peer_tokens:.1f} tokens a sample")
    print(f"ratio     {peer_seconds / own_seconds:.2f}")


if __name__ == "__main__":
    main()
