"""machine_code.py CARDS PROGRAM [--full]: what real drivers make of the shaders, held to budgets.

CARDS is a folder with the scripts `card` and `loops`, which run a program on a vendor's driver with no card.
The output is a Markdown table.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

Row = dict[str, float]

CARDS, PROGRAM = Path(sys.argv[1]), sys.argv[2]
IN_BOTH_TYPES = "gpt2_step resnet18_step llama_step gpt2_decode llama_decode attention attention_128 attention_256 conv"
OTHERS = "cross_entropy embedding lstm cumsum sort topk transpose matmul_1023 matmul_1023_f16 cnn_step gpt_step"
FORMATS = "bf16 q8_0 q4_1 q5_0 q2_k q3_k q4_k q5_k q6_k iq4_xs nf4_bf16 iq3_s iq2_xs iq1_m mxfp4 nvfp4 tq2_0 q1_0"
PACKED_CASES = [f"linear_{name}_{rows}x4096x4096" for name in FORMATS.split() for rows in (1, 8)] + [
    f"{direction}_{name}_1024x4096x4096{suffix}"
    for direction in ("linear", "backward")
    for name, suffix in [("q4_k", "_f16"), ("q6_k", "_f16"), ("iq3_s", "_f16"), ("nf4_bf16", "_f16"), ("q5_k", "")]
]
GROUPED_CASES = [f"{way}_q4_k_32768x2048x1536x32_f16" for way in ("linear", "backward")]
PACKED_CASES += GROUPED_CASES + [
    f"{way}_{name}_{rows}x2048x1536x32{suffix}"
    for way in ("linear", "backward")
    for name, rows, suffix in [("q6_k", 32768, "_f16"), ("mxfp4", 1024, "_f16"), ("q5_k", 32768, ""), ("q4_k", 8, "")]
]
ALL_CASES = [case + suffix for case in IN_BOTH_TYPES.split() for suffix in ("", "_f16")] + OTHERS.split() + PACKED_CASES
# NVK takes a third of an hour to list all their code, so unless asked it gets those that need the most registers.
HEAVY_CASES = ["attention_256", "attention_256_f16", "attention_128_f16", "conv_f16", "matmul_4096", "matmul_4096_f16"]
# Enough to show that the driver takes each family, where no budget applies.
FEW_CASES = ["llama_step_f16", "conv_f16", "topk", "linear_iq4_xs_1x4096x4096", "linear_q6_k_64x4096x4096_f16"]
MOST_OVER_LLAMA = {"matmul": 1.4, "attention": 1.25, "quantised": 1.25}
FEWEST_WAVES = 6
PUBLISHED = Path(__file__).parent.parent / "tests/cli/published.json"


def json_lines(*command: str | Path) -> list[Row]:
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def ours(*cases: str) -> list[str]:
    return [PROGRAM, "bench", "--dry-run", "gpu", "--json", *cases]


def tensor_loops(card: str, command: list[str]) -> list[Row]:
    return [row for row in json_lines(CARDS / "loops", "--json", card, *command) if row.get("tensor")]


def long_loops(card: str) -> list[str]:
    """Prints a row for each loop on tensor cores, and names those that are past their budget."""
    problems = []
    products = {
        f"matmul_{n}_{form}_f16": f"matmul f16 {n} {n} {n}" for n in (512, 4096) for form in ("nn", "nt", "tn", "tt")
    }
    attention = {"attention_f16": "attention 64 1024 12", "attention_128_f16": "attention 128 2048 32"}
    quantised = {f"{way}_q4_k_1024x4096x4096_f16": "matmul q4_K 1024 4096 4096" for way in ("linear", "backward")}
    for case, same_work in (products | attention | quantised).items():
        theirs = tensor_loops(card, ["ggml", *same_work.split()])[0]["per_multiply"]
        loops = tensor_loops(card, ours(case))
        family = "quantised" if case in quantised else same_work.split()[0]
        print(f"| `{card}` | `{case}` |", ", ".join(f"{row['per_multiply']:.1f}" for row in loops), f"| {theirs:.1f} |")
        is_within = all(
            row["per_multiply"] <= MOST_OVER_LLAMA[family] * theirs and row["waves"] >= FEWEST_WAVES for row in loops
        )
        if not is_within or len(loops) != (3 if family == "attention" else 1):
            problems.append(f"{case} on {card} is past its budget: {loops}")
    return problems


def long_grouped_loops(card: str) -> list[str]:
    problems = []
    for case in GROUPED_CASES:
        # With as many rows, a dense product would read a dequantised copy.
        in_the_tile = case.replace("32768x2048x1536x32", "1024x4096x4096")
        own, dense = (tensor_loops(card, ours(name))[0]["per_multiply"] for name in (case, in_the_tile))
        print(f"| `{card}` | `{case}` | {own:.1f} | {dense:.1f} with no experts |")
        problems += [f"{case} on {card} is past its budget"] if own > 1.15 * dense else []
    return problems


def long_decoding(card: str) -> list[str]:
    """A turn of our loop takes 128 weights, and one of llama.cpp's 32."""
    own, theirs = (
        max(row.get("loop", 0) for row in json_lines(CARDS / "loops", "--json", card, *command)) / weights
        for command, weights in [(ours("linear_q4_k_1x4096x4096"), 128), ("ggml matmul q4_K 1 4096 4096".split(), 32)]
    )
    print(f"| `{card}` | `linear_q4_k_1x4096x4096`, for each weight | {own:.1f} | {theirs:.1f} |")
    return [] if 0 < own <= 1.25 * theirs else [f"decoding Q4_K on {card} is past its budget"]


def spills(card: str, core: int) -> list[str]:
    cases = HEAVY_CASES if card == "ampere" and "--full" not in sys.argv else ALL_CASES
    rows = json_lines("taskset", "-c", str(core), CARDS / "loops", "--json", card, *ours(*cases))
    return (
        [f"a shader spills on {card}: {row}" for row in rows if row["spilled"]] if rows else [f"{card} built nothing"]
    )


def all_spills(cards: list[str], core: int) -> list[str]:
    return [problem for card in cards for problem in spills(card, core)]


def family_spills(card: str) -> list[str]:
    """Builds a fine-tuning step of each newer decoder, at a published size."""
    problems = []
    for name, config in json.loads(PUBLISHED.read_text()).items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            Path(folder, "tokenizer.json").write_text(json.dumps({"model": {"type": "BPE", "vocab": {}, "merges": []}}))
            flags = "--dry-run gpu --quantize q4_k --lora 16 --batch 1 --memory-budget 7GiB".split()
            rows = json_lines(CARDS / "loops", "--json", card, PROGRAM, "finetune", "--model", folder, *flags)
        problems += [f"{name} spills on {card}: {row}" for row in rows if row["spilled"]]
        problems += [] if rows else [f"{card} built nothing for {name}"]
    return problems


def unlike_its_class(card: str, named: str) -> list[str]:
    real = json_lines(CARDS / "card", card, *ours(*FEW_CASES))
    typical = json_lines(PROGRAM, "bench", "--dry-run", named, "--json", *FEW_CASES)
    keys = ("dispatches", "bytes", "peak_bytes", "tensor_core_flops")
    return [
        f"{key} differs between {card} and {named}: {a}, {b}"
        for a, b in zip(real, typical)
        for key in keys
        if a[key] != b[key]
    ]


def main() -> None:
    print("| Card | Case | tilegrad | llama.cpp |\n|---|---|--:|--:|")
    problems = long_loops("rdna3") + long_loops("rdna4") + long_decoding("rdna3") + family_spills("rdna3")
    problems += long_grouped_loops("rdna3")
    problems += unlike_its_class("rdna3", "amd") + unlike_its_class("turing", "nvidia")
    for card in ("polaris", "adreno"):
        json_lines(CARDS / "card", card, *ours(*FEW_CASES))
    with ThreadPoolExecutor(2) as pool:
        # A listing is made on one core, so each half of the cards gets its own.
        halves = pool.map(
            all_spills, (["ampere", "m1"], ["rdna2", "rdna3", "rdna4"]), itertools.cycle(os.sched_getaffinity(0))
        )
        problems += itertools.chain(*halves)
    sys.exit("\n".join(problems) or 0)


if __name__ == "__main__":
    main()
