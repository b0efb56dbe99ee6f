"""Loads a folder from `tilegrad finetune` in transformers, and repeats a greedy `tilegrad generate --json`.

Usage: finetuned.py FOLDER PROMPT < JSON
"""

import json
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def check(folder: str, prompt: str, generated: dict[str, Any]) -> None:
    loaded: Any = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    model, faults = loaded
    assert not any(faults.values()), faults
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    prompt_ids, new_ids = generated["prompt_ids"], generated["new_ids"]
    assert tokenizer.encode(prompt) == prompt_ids
    assert tokenizer.decode(prompt_ids + new_ids, skip_special_tokens=True) == generated["text"]
    logits = model(torch.tensor([prompt_ids + new_ids])).logits[0, len(prompt_ids) - 1 : -1]
    # Of two tokens that are nearly tied, either may be chosen.
    shortfall = (logits.amax(-1) - logits[range(len(new_ids)), new_ids]).max().item()
    assert shortfall < 2e-3, shortfall
    print(f"transformers agrees with {generated['text']!r}")


if __name__ == "__main__":
    check(sys.argv[1], sys.argv[2], json.load(sys.stdin))
