"""DPO, KTO and GRPO against trl, trained embeddings against peft, and the log against TensorBoard's reader.

Usage: methods.py PROGRAM
"""

import csv
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import datasets
import torch
import trl
from peft import PeftModel
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

PROGRAM = os.path.abspath(sys.argv[1])
STEPS, BATCH, SAMPLES = 5, 4, 4
RATE, BETA, TEMPERATURE = 2e-3, 0.3, 0.8
WORDS = "the order is late and my card was open to send a new offer today please check".split()
# Some groups are tied, and the rest differ in length and in reward.
REWARD = """import json, sys
for line in sys.stdin:
    sample = json.loads(line)
    print(1 if sample["id"] % 4 == 0 else sample["completion"].count("e"))
"""
FITTINGS = ["--device cpu", "--device cpu --micro-batch 1 --recompute", "--micro-batch 2 --stream-layers 2 --offload"]


def tilegrad(arguments: str, *more: str) -> str:
    done = subprocess.run([PROGRAM, *arguments.split(), *more], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def make_base(folder: str, tied: bool) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = AutoConfig.for_model("llama", vocab_size=len(tokenizer), tie_word_embeddings=tied, **sizes)
    config.initializer_range = 0.2
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def write(rows: list[dict[str, Any]]) -> None:
    Path("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def in_the_order_of_training(rows: list[dict[str, Any]]) -> datasets.Dataset:
    """`data::permutation`, for the first epoch of seed 0."""

    def mix(number: int) -> int:
        bits = (number + 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31

    rows = list(rows)
    for last in range(len(rows) - 1, 0, -1):
        other = mix(mix(0) + last) % (last + 1)
        rows[last], rows[other] = rows[other], rows[last]
    return datasets.Dataset.from_list(rows)


def examples(method: str, as_chats: bool) -> list[dict[str, Any]]:
    draw = random.Random(1)

    def say(role: str) -> Any:
        text = " ".join(draw.choices(WORDS, k=draw.randint(2, 9)))
        # A text's last token may merge with its answer's first.
        return [{"role": role, "content": text}] if as_chats else " " * (draw.random() < 0.7) + text

    def example(number: int) -> dict[str, Any]:
        if method == "dpo":
            return {"prompt": say("user"), "chosen": say("assistant"), "rejected": say("assistant")}
        if method == "kto":
            return {"prompt": say("user"), "completion": say("assistant"), "label": draw.random() < 0.7}
        return {"prompt": say("user"), "id": number}

    return [example(number) for number in range(STEPS * BATCH)]


def theirs(
    method: str, rows: list[dict[str, Any]], is_new: bool
) -> tuple[list[dict[str, float]], dict[str, torch.Tensor]]:
    tokenizer: Any = AutoTokenizer.from_pretrained("base")
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained("base"), "new" if is_new else "sft", is_trainable=True
    )
    settings: dict[str, Any] = {
        "output_dir": "theirs",
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "save_strategy": "no",
    }
    settings |= {"per_device_train_batch_size": BATCH, "max_steps": STEPS, "logging_steps": 1, "disable_tqdm": True}
    settings |= {"learning_rate": RATE, "lr_scheduler_type": "constant", "gradient_checkpointing": False}
    shared = {"train_dataset": in_the_order_of_training(rows), "processing_class": tokenizer}
    trainer: Any
    if method == "grpo":
        logged = [json.loads(line) for line in Path("ours/samples.jsonl").read_text().splitlines()]
        current: list[Any] = []

        def rollout(prompts: list[Any], trainer: Any) -> dict[str, Any]:
            current[:] = [sample for sample in logged if sample["step"] == trainer.state.global_step + 1]
            assert prompts == [sample["prompt"] for sample in current]
            texts = [
                x
                if isinstance(x, str)
                else tokenizer.apply_chat_template(x, add_generation_prompt=True, tokenize=False)
                for x in prompts
            ]
            ids = [sample["completion_ids"] for sample in current]
            return {"prompt_ids": tokenizer(texts).input_ids, "completion_ids": ids, "logprobs": None}

        def reward(completions: list[Any], id: list[int], **_: Any) -> list[float]:
            texts = [x if isinstance(x, str) else x[0]["content"] for x in completions]
            return [1.0 if number % 4 == 0 else text.count("e") for number, text in zip(id, texts, strict=True)]

        settings |= {
            "per_device_train_batch_size": BATCH * SAMPLES,
            "num_generations": SAMPLES,
            "shuffle_dataset": False,
        }
        config = trl.GRPOConfig(temperature=TEMPERATURE, **settings)
        trainer = trl.GRPOTrainer(model, reward_funcs=reward, args=config, rollout_func=rollout, **shared)
    else:
        config_type, trainer_type = (
            (trl.DPOConfig, trl.DPOTrainer) if method == "dpo" else (trl.KTOConfig, trl.KTOTrainer)
        )
        # KTO would shuffle the examples again.
        datasets.Dataset.shuffle = lambda self, seed: self
        trainer = trainer_type(
            model, args=config_type(beta=BETA, train_sampling_strategy="sequential", **settings), **shared
        )
    trainer.callback_handler.callbacks = trainer.callback_handler.callbacks[:1]
    trainer.train()
    model.save_pretrained("theirs", selected_adapters=["default"])
    return trainer.state.log_history[:STEPS], load_file("theirs/adapter_model.safetensors")


def check(method: str, as_chats: bool, is_new: bool) -> None:
    rows = examples(method, as_chats)
    write(rows)
    job = f"finetune --model base --data data.jsonl {'--lora 4' if is_new else '--adapter sft'} --validation 0 --out ours --overwrite"
    job += f" --batch {BATCH} --lr {RATE} --schedule constant --warmup 0 --weight-decay 0"
    own = ["--beta", str(BETA)]
    if method == "grpo":
        own = f"--samples {SAMPLES} --tokens 12 --temperature {TEMPERATURE} --reward-command".split()
        own.append(f"{sys.executable} reward.py")
    names = {
        "loss": "loss",
        "margin": "rewards/margins",
        "accuracy": "rewards/accuracies",
        "kl": "kl",
        "reward": "reward",
    }
    start = load_file(f"{'new' if is_new else 'sft'}/adapter_model.safetensors")
    for fitting in FITTINGS:
        tilegrad(f"{job} {fitting}", *own)
        if fitting == FITTINGS[0]:
            history, adapters = theirs(method, rows, is_new)
        for ours, right in zip(csv.DictReader(Path("ours/steps.csv").read_text().splitlines()), history, strict=True):
            for name, their_name in names.items():
                if name in ours and their_name in right and (method, name) != ("kto", "accuracy"):
                    assert abs(float(ours[name]) - right[their_name]) <= 1e-3 * abs(right[their_name]) + 2e-5, (
                        name,
                        ours,
                        right,
                    )
        ours_adapters = load_file("ours/adapter_model.safetensors")
        error = sum((ours_adapters[name] - value).square().sum() for name, value in adapters.items())
        change = sum((start[name] - value).square().sum() for name, value in adapters.items())
        assert (error / change) ** 0.5 < 5e-3, (fitting, error, change)
    print(
        f"{method} on {'chats' if as_chats else 'texts'} has trl's losses, and its adapters to {(error / change) ** 0.5:.1e}"
    )


def check_events() -> None:
    tilegrad("finetune --model base --data data.jsonl --lora 1 --device cpu --steps 2 --out logged")
    tilegrad("finetune --model base --data data.jsonl --device cpu --steps 4 --out logged --resume")
    events = EventAccumulator("logged").Reload()
    rows = list(csv.DictReader(Path("logged/steps.csv").read_text().splitlines()))
    for tag, name in [("train/loss", "loss"), ("train/lr", "lr"), ("validation/loss", "validation_loss")]:
        right = [(int(row["step"]), torch.tensor(float(row[name])).item()) for row in rows if row[name]]
        assert [(event.step, event.value) for event in events.Scalars(tag)] == right and len(right) > 2, tag
    print("TensorBoard reads the figures of steps.csv")


def check_embeddings(base: str) -> None:
    text = "the <heron> is late </heron>"
    write([{"text": text}] * 4)
    flags = "--lora 2 --lora-dropout 0.1 --new-tokens <heron>,</heron> --steps 4 --lr 0.02 --validation 0"
    tilegrad(f"finetune --model {base} --data data.jsonl --device cpu {flags} --out tokens --overwrite")
    tokenizer: Any = AutoTokenizer.from_pretrained("tokens")
    model: Any = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    ids = torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id]])
    assert ids.max() == len(tokenizer) - 1 == 49153
    right = PeftModel.from_pretrained(model, "tokens").eval()(ids, labels=ids).loss.item()
    loss = json.loads(tilegrad("evaluate --adapter tokens --data data.jsonl --device cpu --json"))["loss"]
    assert abs(loss - right) < 1e-4 * right, (loss, right)
    print(f"peft gives the loss of new tokens on {base}")


def main() -> None:
    datasets.disable_progress_bars()
    make_base("base", tied=True)
    make_base("untied", tied=False)
    Path("reward.py").write_text(REWARD)
    write([{"prompt": "the order", "completion": " is late"}] * 8)
    sft = "finetune --model base --data data.jsonl --device cpu --lora 4"
    tilegrad(f"{sft} --lr 1e-30 --out new")
    tilegrad(f"{sft} --lr 0.02 --out sft")
    check_events()
    for base in ["base", "untied"]:
        check_embeddings(base)
    for method in ["dpo", "kto", "grpo"]:
        check(method, as_chats=True, is_new=True)
        check(method, as_chats=False, is_new=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
