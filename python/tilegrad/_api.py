"""The package's functions. This file is generated from python/api.py.jinja."""

from collections.abc import Callable, Iterable, Mapping
from json import loads
from typing import Any, Literal, cast, overload

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._console import Console
from ._rewards import Rewards
from ._types import Data, Evaluation, Gpu, Plan, Predictions, Reward, Run, Step, StrPath
from ._values import chat_as_json, dicts_of, keywords_as_json, prompts_as_json, texts_of


@overload
def finetune(
    model: StrPath | None = None,
    data: Data | Iterable[Data] | None = None,
    *,
    columns: Mapping[str, str] | str | None = None,
    context: int | None = None,
    validation: float | Data | None = None,
    chat_template: StrPath | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    new_tokens: str | Iterable[str] | None = None,
    method: Literal["sft", "dpo", "kto", "grpo"] | None = None,
    beta: float | None = None,
    samples: int | None = None,
    tokens: int | None = None,
    temperature: float | None = None,
    reward: Reward | Iterable[Reward] | None = None,
    reward_command: str | None = None,
    reward_timeout: float | None = None,
    micro_batch: int | None = None,
    recompute: bool | None = None,
    no_recompute: bool = False,
    offload: bool | None = None,
    no_offload: bool = False,
    stream_layers: int | None = None,
    lora: int | None = None,
    lora_alpha: float | None = None,
    lora_targets: str | Iterable[str] | None = None,
    lora_dropout: float | None = None,
    quantize: Literal["q8_0", "q4_k"] | None = None,
    expert_lora: int | None = None,
    train_embeddings: bool = False,
    adapter: StrPath | None = None,
    allow_other_base: bool = False,
    merge: bool | None = None,
    no_merge: bool = False,
    epochs: int | None = None,
    steps: int | None = None,
    batch: int | None = None,
    accumulate: int | None = None,
    lr: float | None = None,
    schedule: Literal["constant", "cosine"] | None = None,
    warmup: float | None = None,
    optimizer: Literal["adam", "adamw", "sgd"] | None = None,
    momentum: float | None = None,
    weight_decay: float | None = None,
    clip: float | None = None,
    precision: Literal["f32", "mixed"] | None = None,
    seed: int | None = None,
    keep: Literal["best", "last"] | None = None,
    eval_every: int | None = None,
    patience: int | None = None,
    json: bool = False,
    out: StrPath | None = None,
    save_every: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: int | str | None = None,
    memory_budget: int | str | None = None,
    policy: str | None = None,
    cooperative_matrices: bool | None = None,
    no_cooperative_matrices: bool = False,
    unchecked_bounds: bool = False,
    print_plans: bool = False,
    profile: bool | StrPath = False,
    dry_run: None = None,
    on_step: Callable[[Step], object] | None = None,
    progress: bool | None = None,
) -> Run: ...


@overload
def finetune(
    model: StrPath | None = None,
    data: Data | Iterable[Data] | None = None,
    *,
    columns: Mapping[str, str] | str | None = None,
    context: int | None = None,
    validation: float | Data | None = None,
    chat_template: StrPath | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    new_tokens: str | Iterable[str] | None = None,
    method: Literal["sft", "dpo", "kto", "grpo"] | None = None,
    beta: float | None = None,
    samples: int | None = None,
    tokens: int | None = None,
    temperature: float | None = None,
    reward: Reward | Iterable[Reward] | None = None,
    reward_command: str | None = None,
    reward_timeout: float | None = None,
    micro_batch: int | None = None,
    recompute: bool | None = None,
    no_recompute: bool = False,
    offload: bool | None = None,
    no_offload: bool = False,
    stream_layers: int | None = None,
    lora: int | None = None,
    lora_alpha: float | None = None,
    lora_targets: str | Iterable[str] | None = None,
    lora_dropout: float | None = None,
    quantize: Literal["q8_0", "q4_k"] | None = None,
    expert_lora: int | None = None,
    train_embeddings: bool = False,
    adapter: StrPath | None = None,
    allow_other_base: bool = False,
    merge: bool | None = None,
    no_merge: bool = False,
    epochs: int | None = None,
    steps: int | None = None,
    batch: int | None = None,
    accumulate: int | None = None,
    lr: float | None = None,
    schedule: Literal["constant", "cosine"] | None = None,
    warmup: float | None = None,
    optimizer: Literal["adam", "adamw", "sgd"] | None = None,
    momentum: float | None = None,
    weight_decay: float | None = None,
    clip: float | None = None,
    precision: Literal["f32", "mixed"] | None = None,
    seed: int | None = None,
    keep: Literal["best", "last"] | None = None,
    eval_every: int | None = None,
    patience: int | None = None,
    json: bool = False,
    out: StrPath | None = None,
    save_every: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: int | str | None = None,
    memory_budget: int | str | None = None,
    policy: str | None = None,
    cooperative_matrices: bool | None = None,
    no_cooperative_matrices: bool = False,
    unchecked_bounds: bool = False,
    print_plans: bool = False,
    profile: bool | StrPath = False,
    dry_run: str,
    on_step: Callable[[Step], object] | None = None,
    progress: bool | None = None,
) -> Plan: ...


def finetune(
    model: StrPath | None = None,
    data: Data | Iterable[Data] | None = None,
    *,
    columns: Mapping[str, str] | str | None = None,
    context: int | None = None,
    validation: float | Data | None = None,
    chat_template: StrPath | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    new_tokens: str | Iterable[str] | None = None,
    method: Literal["sft", "dpo", "kto", "grpo"] | None = None,
    beta: float | None = None,
    samples: int | None = None,
    tokens: int | None = None,
    temperature: float | None = None,
    reward: Reward | Iterable[Reward] | None = None,
    reward_command: str | None = None,
    reward_timeout: float | None = None,
    dry_run: str | None = None,
    micro_batch: int | None = None,
    recompute: bool | None = None,
    no_recompute: bool = False,
    offload: bool | None = None,
    no_offload: bool = False,
    stream_layers: int | None = None,
    lora: int | None = None,
    lora_alpha: float | None = None,
    lora_targets: str | Iterable[str] | None = None,
    lora_dropout: float | None = None,
    quantize: Literal["q8_0", "q4_k"] | None = None,
    expert_lora: int | None = None,
    train_embeddings: bool = False,
    adapter: StrPath | None = None,
    allow_other_base: bool = False,
    merge: bool | None = None,
    no_merge: bool = False,
    epochs: int | None = None,
    steps: int | None = None,
    batch: int | None = None,
    accumulate: int | None = None,
    lr: float | None = None,
    schedule: Literal["constant", "cosine"] | None = None,
    warmup: float | None = None,
    optimizer: Literal["adam", "adamw", "sgd"] | None = None,
    momentum: float | None = None,
    weight_decay: float | None = None,
    clip: float | None = None,
    precision: Literal["f32", "mixed"] | None = None,
    seed: int | None = None,
    keep: Literal["best", "last"] | None = None,
    eval_every: int | None = None,
    patience: int | None = None,
    json: bool = False,
    out: StrPath | None = None,
    save_every: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: int | str | None = None,
    memory_budget: int | str | None = None,
    policy: str | None = None,
    cooperative_matrices: bool | None = None,
    no_cooperative_matrices: bool = False,
    unchecked_bounds: bool = False,
    print_plans: bool = False,
    profile: bool | StrPath = False,
    on_step: Callable[[Step], object] | None = None,
    progress: bool | None = None,
) -> Run | Plan:
    """Trains a language model, or with `lora` its LoRA adapters.

    `data` and `validation` may also be examples in memory: any iterable of dicts, a `datasets.Dataset` or a DataFrame.
    A `reward` may also be a function, as `trl` takes it.
    On Ctrl-C, or an exception from `on_step`, the run is saved before that is raised; `resume=True` continues it.

    Args:
        model: A Hugging Face name such as HuggingFaceTB/SmolLM2-135M-Instruct or OWNER/NAME:Q4_K_M, a GGUF
            file, a folder, or `tiny` for a new byte-level model [default: the base model that `adapter` names]
        data: Files of text, JSON, CSV, Parquet or Arrow, a folder of them, or OWNER/NAME on the hub. The last
            two may end in :SPLIT
        columns: Which columns hold which fields, as in prompt=question,completion=answer
        context: Tokens in an example, or in a prompt of GRPO [default: 128 of a text, up to 1024 of an example,
            and no more than the model reads]
        validation: The validation set: how many examples to draw for it, which may be 0, a share below 1, or
            other data [default: a tenth, up to 256]
        chat_template: A chat template to train with, and to save: a Jinja file, chatml, one of the model's own,
            or another model's
        chat_template_kwargs: Variables for the model's chat template, such as {"enable_thinking": false}
        new_tokens: Texts that each become one token, such as <tool>,</tool>. With adapters, this implies
            `train_embeddings`
        method: Supervised fine-tuning, preference pairs, labelled answers, or rewards [default: as the data's
            fields suggest]
        beta: For DPO and KTO: how closely the model is held to what it was at the start [default: 0.1]
        samples: For GRPO: the samples of each prompt [default: 8]
        tokens: For GRPO: the most tokens in a sample [default: 512]
        temperature: For GRPO: the temperature of sampling [default: 1]
        reward: Score an answer 1 if it matches the example's `answer`: as text, by its last number, or as JSON.
            Rewards are added up
        reward_command: A program that scores answers. It is started once, with no shell. For each answer it
            reads a line of JSON, with the example's fields and `completion`, and writes a number on a line
        reward_timeout: The longest wait for a reward's answer [default: 60]
        dry_run: Train nothing: plan a step of the full `context` for a class of GPU, such as nvidia, or for the
            gpu that is here. With `data` and `steps`, also count the work of those real steps
        micro_batch: Examples that go through the model at once; their gradients are accumulated
        recompute: Gradient checkpointing: recompute each block's activations in the backward pass, for less
            memory and more time
        no_recompute: Keep all activations, with no gradient checkpointing, even if the job then does not fit
        offload: Activation offloading: keep each block's input in host RAM until the backward pass
        no_offload: Keep each block's input in VRAM, even if that needs layer streaming
        stream_layers: Layer streaming: keep this many frozen layers in host RAM, and upload each as it is used
        lora: Train LoRA adapters of this rank, such as 16, and leave the model's weights frozen
        lora_alpha: Scale the adapters by this over their rank [default: twice the rank]
        lora_targets: The layers to adapt, such as q_proj,v_proj [default: the blocks' linear layers]
        lora_dropout: The dropout on the adapters' inputs [default: 0]
        quantize: Quantise the frozen weights as they load: with `lora`, that is QLoRA
        expert_lora: Give the routed experts of a mixture adapters too, of this rank
        train_embeddings: Also train the embedding and the LM head, and save them with the adapters
        adapter: Continue training these LoRA adapters, in place of new ones
        allow_other_base: Continue the adapters, or resume the run, even on a base model other than its own
        merge: Write a whole model with the adapters merged in, in place of the adapters
        no_merge: Resume a run that merged, and write its adapters in place of its model
        epochs: Passes over the training examples, in all
        steps: Optimiser steps, in all. With `epochs` too, the run ends at whichever comes first
        batch: The batch size, over all ranks
        accumulate: Gradient accumulation: batches in a step, for a larger step in the memory of one batch
        lr: The learning rate
        schedule: The learning-rate schedule after the warm-up: cosine decays it to a tenth
        warmup: Warm-up steps, over which the learning rate rises from zero; below 1, a share of the run's steps
        optimizer: The optimiser
        momentum: SGD's momentum
        weight_decay: Weight decay, on every parameter [default: 0.01 for adamw, else 0]
        clip: Clip the gradients to this global norm; 0 for no clipping
        precision: Mixed precision has f16 activations, f32 weights and dynamic loss scaling [default: mixed for
            a language model's LoRA on tensor cores, else f32]
        seed: Seeds the initial weights, the order of the examples and dropout
        keep: The model to end with: the best on the validation set, or the last [default: best, but last for
            arrays, and for a fine-tune with under 20 validation examples]
        eval_every: Also measure the validation set, and save, every so many steps; 0 for only after each epoch
        patience: Early stopping: end after so many evaluations that are no better than the best; 0 for never
        json: Show each epoch's progress as a line of JSON
        out: Save a checkpoint and metrics.csv here after each epoch and on Ctrl-C, a log of every step, and the
            model at the end
        save_every: Also save a checkpoint each time that this many steps have been taken
        resume: Resume from the checkpoint in `out`, with its settings unless they are given again
        overwrite: Replace the run that is in `out`
        device: Where to run: gpu for the best GPU, cpu, or a GPU from `tilegrad devices` by its index or a part
            of its name
        memory_budget: The most device memory (VRAM) to use, such as 512MiB or 2GB
        policy: Choose kernels as for this class of GPU: nvidia, amd, intel, apple, browser, other or lavapipe
        cooperative_matrices: Multiply f16 matrices on tensor cores wherever the GPU has them, and not only
            where they are known to pay
        no_cooperative_matrices: Never use tensor cores
        unchecked_bounds: Build every shader without bounds checks, and not only the matmul tiles; the launcher
            still checks every range
        print_plans: Print each new execution plan and its WGSL to standard error
        profile: Time every kernel: print a table to standard error, and write a trace for Perfetto if a file is
            given
        on_step: Is called with the latest step, up to four times a second.
        progress: Whether to show progress on standard error [default: in a terminal or a notebook]
    """
    rewards = Rewards(reward)
    keywords = {
        "model": model,
        "data": data,
        "columns": columns,
        "context": context,
        "validation": validation,
        "chat_template": chat_template,
        "chat_template_kwargs": chat_template_kwargs,
        "new_tokens": new_tokens,
        "method": method,
        "beta": beta,
        "samples": samples,
        "tokens": tokens,
        "temperature": temperature,
        "reward": rewards.names,
        "reward_command": reward_command,
        "reward_timeout": reward_timeout,
        "dry_run": dry_run,
        "micro_batch": micro_batch,
        "recompute": recompute,
        "no_recompute": no_recompute,
        "offload": offload,
        "no_offload": no_offload,
        "stream_layers": stream_layers,
        "lora": lora,
        "lora_alpha": lora_alpha,
        "lora_targets": lora_targets,
        "lora_dropout": lora_dropout,
        "quantize": quantize,
        "expert_lora": expert_lora,
        "train_embeddings": train_embeddings,
        "adapter": adapter,
        "allow_other_base": allow_other_base,
        "merge": merge,
        "no_merge": no_merge,
        "epochs": epochs,
        "steps": steps,
        "batch": batch,
        "accumulate": accumulate,
        "lr": lr,
        "schedule": schedule,
        "warmup": warmup,
        "optimizer": optimizer,
        "momentum": momentum,
        "weight_decay": weight_decay,
        "clip": clip,
        "precision": precision,
        "seed": seed,
        "keep": keep,
        "eval_every": eval_every,
        "patience": patience,
        "json": json,
        "out": out,
        "save_every": save_every,
        "resume": resume,
        "overwrite": overwrite,
        "device": device,
        "memory_budget": memory_budget,
        "policy": policy,
        "cooperative_matrices": cooperative_matrices,
        "no_cooperative_matrices": no_cooperative_matrices,
        "unchecked_bounds": unchecked_bounds,
        "print_plans": print_plans,
        "profile": profile,
    }
    with rewards as function:
        result = _native.finetune(keywords_as_json(keywords), function, Console(progress, on_step))
    return cast(Run | Plan, loads(result))


def train(
    data: Data | Iterable[Data] | None = None,
    *,
    model: StrPath | None = None,
    freeze: bool = False,
    image_size: int | None = None,
    mirror: bool = False,
    no_augment: bool = False,
    target: str | None = None,
    text: str | None = None,
    task: Literal["classify", "regress"] | None = None,
    ignore: str | Iterable[str] | None = None,
    categorical: str | Iterable[str] | None = None,
    numeric: str | Iterable[str] | None = None,
    decimal: Literal["point", "comma"] | None = None,
    dates: Literal["day-first", "month-first"] | None = None,
    lora: int | None = None,
    lora_alpha: float | None = None,
    lora_targets: str | Iterable[str] | None = None,
    lora_dropout: float | None = None,
    quantize: Literal["q8_0", "q4_k"] | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch: int | None = None,
    accumulate: int | None = None,
    lr: float | None = None,
    schedule: Literal["constant", "cosine"] | None = None,
    warmup: float | None = None,
    optimizer: Literal["adam", "adamw", "sgd"] | None = None,
    momentum: float | None = None,
    weight_decay: float | None = None,
    clip: float | None = None,
    precision: Literal["f32", "mixed"] | None = None,
    seed: int | None = None,
    keep: Literal["best", "last"] | None = None,
    eval_every: int | None = None,
    patience: int | None = None,
    json: bool = False,
    out: StrPath | None = None,
    save_every: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: int | str | None = None,
    memory_budget: int | str | None = None,
    policy: str | None = None,
    cooperative_matrices: bool | None = None,
    no_cooperative_matrices: bool = False,
    unchecked_bounds: bool = False,
    print_plans: bool = False,
    profile: bool | StrPath = False,
    on_step: Callable[[Step], object] | None = None,
    progress: bool | None = None,
) -> Run:
    """Trains a model on images, a table, texts or arrays. It stops and resumes as `finetune` does.

    `data` may also be the rows of a table in memory: any iterable of dicts, a `datasets.Dataset` or a DataFrame.

    Args:
        data: A folder with a folder of images for each class, a folder of IDX files named as MNIST's, an .npz
            with x_train, y_train, x_test and y_test, or a table: files of CSV, JSON Lines, Parquet or Arrow, a
            folder of them, or OWNER/NAME:SPLIT on the hub [default: the built-in 8×8 digits]
        model: A small network that is sized from the data, mlp or cnn, or a pretrained one such as
            timm/resnet18.a1_in1k, facebook/dinov2-small or distilbert/distilbert-base-uncased [default: cnn for
            images, else mlp]
        freeze: Freeze a pretrained backbone, and train only its new head
        image_size: The side of the square that images are resized to [default: a pretrained model's own, or
            else at most 64]
        mirror: Flip half of the training images horizontally, where left and right make no difference
        no_augment: Train without random crops
        target: The column to predict
        text: The column of text that a pretrained `model` reads
        task: Classification or regression [default: classify for words and for up to 20 whole numbers, else
            regress]
        ignore: A column to leave out, such as an id; there may be several
        categorical: A column whose numbers are categories, such as postcodes; there may be several
        numeric: A column whose numbers are a measure, though they look like row numbers or ids; there may be
            several
        decimal: The decimal mark, for a table whose numbers do not show it
        dates: The order in 01/02/2024, for a table whose dates do not show it
        lora: Train LoRA adapters of this rank, such as 16, and leave the model's weights frozen
        lora_alpha: Scale the adapters by this over their rank [default: twice the rank]
        lora_targets: The layers to adapt, such as q_proj,v_proj [default: the blocks' linear layers]
        lora_dropout: The dropout on the adapters' inputs [default: 0]
        quantize: Quantise the frozen weights as they load: with `lora`, that is QLoRA
        epochs: Passes over the training examples, in all
        steps: Optimiser steps, in all. With `epochs` too, the run ends at whichever comes first
        batch: The batch size, over all ranks
        accumulate: Gradient accumulation: batches in a step, for a larger step in the memory of one batch
        lr: The learning rate
        schedule: The learning-rate schedule after the warm-up: cosine decays it to a tenth
        warmup: Warm-up steps, over which the learning rate rises from zero; below 1, a share of the run's steps
        optimizer: The optimiser
        momentum: SGD's momentum
        weight_decay: Weight decay, on every parameter [default: 0.01 for adamw, else 0]
        clip: Clip the gradients to this global norm; 0 for no clipping
        precision: Mixed precision has f16 activations, f32 weights and dynamic loss scaling [default: mixed for
            a language model's LoRA on tensor cores, else f32]
        seed: Seeds the initial weights, the order of the examples and dropout
        keep: The model to end with: the best on the validation set, or the last [default: best, but last for
            arrays, and for a fine-tune with under 20 validation examples]
        eval_every: Also measure the validation set, and save, every so many steps; 0 for only after each epoch
        patience: Early stopping: end after so many evaluations that are no better than the best; 0 for never
        json: Show each epoch's progress as a line of JSON
        out: Save a checkpoint and metrics.csv here after each epoch and on Ctrl-C, a log of every step, and the
            model at the end
        save_every: Also save a checkpoint each time that this many steps have been taken
        resume: Resume from the checkpoint in `out`, with its settings unless they are given again
        overwrite: Replace the run that is in `out`
        device: Where to run: gpu for the best GPU, cpu, or a GPU from `tilegrad devices` by its index or a part
            of its name
        memory_budget: The most device memory (VRAM) to use, such as 512MiB or 2GB
        policy: Choose kernels as for this class of GPU: nvidia, amd, intel, apple, browser, other or lavapipe
        cooperative_matrices: Multiply f16 matrices on tensor cores wherever the GPU has them, and not only
            where they are known to pay
        no_cooperative_matrices: Never use tensor cores
        unchecked_bounds: Build every shader without bounds checks, and not only the matmul tiles; the launcher
            still checks every range
        print_plans: Print each new execution plan and its WGSL to standard error
        profile: Time every kernel: print a table to standard error, and write a trace for Perfetto if a file is
            given
        on_step: Is called with the latest step, up to four times a second.
        progress: Whether to show progress on standard error [default: in a terminal or a notebook]
    """
    keywords = {
        "data": data,
        "model": model,
        "freeze": freeze,
        "image_size": image_size,
        "mirror": mirror,
        "no_augment": no_augment,
        "target": target,
        "text": text,
        "task": task,
        "ignore": ignore,
        "categorical": categorical,
        "numeric": numeric,
        "decimal": decimal,
        "dates": dates,
        "lora": lora,
        "lora_alpha": lora_alpha,
        "lora_targets": lora_targets,
        "lora_dropout": lora_dropout,
        "quantize": quantize,
        "epochs": epochs,
        "steps": steps,
        "batch": batch,
        "accumulate": accumulate,
        "lr": lr,
        "schedule": schedule,
        "warmup": warmup,
        "optimizer": optimizer,
        "momentum": momentum,
        "weight_decay": weight_decay,
        "clip": clip,
        "precision": precision,
        "seed": seed,
        "keep": keep,
        "eval_every": eval_every,
        "patience": patience,
        "json": json,
        "out": out,
        "save_every": save_every,
        "resume": resume,
        "overwrite": overwrite,
        "device": device,
        "memory_budget": memory_budget,
        "policy": policy,
        "cooperative_matrices": cooperative_matrices,
        "no_cooperative_matrices": no_cooperative_matrices,
        "unchecked_bounds": unchecked_bounds,
        "print_plans": print_plans,
        "profile": profile,
    }
    return cast(Run, loads(_native.train(keywords_as_json(keywords), Console(progress, on_step))))


def predict(
    checkpoint: StrPath | None = None,
    data: Data | Iterable[Data] | None = None,
    *,
    model: StrPath | None = None,
    text: str | None = None,
    batch: int | None = None,
    json: bool = False,
    csv: bool = False,
    decimal: Literal["point", "comma"] | None = None,
    dates: Literal["day-first", "month-first"] | None = None,
    device: int | str | None = None,
    memory_budget: int | str | None = None,
    policy: str | None = None,
    cooperative_matrices: bool | None = None,
    no_cooperative_matrices: bool = False,
    unchecked_bounds: bool = False,
    print_plans: bool = False,
    profile: bool | StrPath = False,
    progress: bool | None = None,
) -> Predictions:
    """Applies the result of `train`, or a published `model`, to files or to the rows of a table in memory.

    Args:
        checkpoint: The `out` folder of `train`, or the checkpoint file in it
        model: A published classifier of texts or images, such as
            distilbert/distilbert-base-uncased-finetuned-sst-2-english
        text: The column that a model of texts reads [default: the one that it was trained on, or the only one]
        data: Images and folders of them, a table in CSV, JSON Lines or Parquet, a .txt with a text on each
            line, a folder of IDX files, or an .npz with x_test and y_test. A path may have * and ? in it
            [default: the built-in 8×8 digits]
        batch: The batch size [default: 32 images or texts, or else 128]
        json: Has no effect: the result is a dict
        csv: Has no effect: the result is a dict
        decimal: The decimal mark, for a table whose numbers do not show it
        dates: The order in 01/02/2024, for a table whose dates do not show it
        device: Where to run: gpu for the best GPU, cpu, or a GPU from `tilegrad devices` by its index or a part
            of its name
        memory_budget: The most device memory (VRAM) to use, such as 512MiB or 2GB
        policy: Choose kernels as for this class of GPU: nvidia, amd, intel, apple, browser, other or lavapipe
        cooperative_matrices: Multiply f16 matrices on tensor cores wherever the GPU has them, and not only
            where they are known to pay
        no_cooperative_matrices: Never use tensor cores
        unchecked_bounds: Build every shader without bounds checks, and not only the matmul tiles; the launcher
            still checks every range
        print_plans: Print each new execution plan and its WGSL to standard error
        profile: Time every kernel: print a table to standard error, and write a trace for Perfetto if a file is
            given
        progress: Whether to show progress on standard error [default: in a terminal or a notebook]
    """
    keywords = {
        "checkpoint": checkpoint,
        "model": model,
        "text": text,
        "data": data,
        "batch": batch,
        "json": json,
        "csv": csv,
        "decimal": decimal,
        "dates": dates,
        "device": device,
        "memory_budget": memory_budget,
        "policy": policy,
        "cooperative_matrices": cooperative_matrices,
        "no_cooperative_matrices": no_cooperative_matrices,
        "unchecked_bounds": unchecked_bounds,
        "print_plans": print_plans,
        "profile": profile,
    }
    return cast(Predictions, loads(_native.predict(keywords_as_json(keywords), Console(progress))))


def evaluate(
    model: StrPath | None = None,
    data: Data | Iterable[Data] | None = None,
    *,
    columns: Mapping[str, str] | str | None = None,
    context: int | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    json: bool = False,
    adapter: StrPath | None = None,
    allow_other_base: bool = False,
    dtype: Literal["f32", "f16"] | None = None,
    quantize: Literal["q8_0", "q4_k"] | None = None,
    chat_template: StrPath | None = None,
    device: int | str | None = None,
    memory_budget: int | str | None = None,
    policy: str | None = None,
    cooperative_matrices: bool | None = None,
    no_cooperative_matrices: bool = False,
    unchecked_bounds: bool = False,
    print_plans: bool = False,
    profile: bool | StrPath = False,
    generate: bool = False,
    out: StrPath | None = None,
    tokens: int | None = None,
    temperature: float | None = None,
    reward: Reward | Iterable[Reward] | None = None,
    reward_command: str | None = None,
    reward_timeout: float | None = None,
    progress: bool | None = None,
) -> Evaluation:
    """Measures a language model's loss, or with `generate` judges its answers. It takes data and rewards as `finetune` does.

    Args:
        data: Files of text, JSON, CSV, Parquet or Arrow, a folder of them, or OWNER/NAME on the hub. The last
            two may end in :SPLIT
        columns: Which columns hold which fields, as in prompt=question,completion=answer
        context: Tokens in an example [default: 128 of a text, up to 1024 of an example, and no more than the
            model reads]
        chat_template_kwargs: Variables for the model's chat template, such as {"enable_thinking": false}
        json: Has no effect: the result is a dict
        model: A Hugging Face name such as HuggingFaceTB/SmolLM2-135M-Instruct or OWNER/NAME:Q4_K_M, a GGUF
            file, or a folder such as the `out` of `finetune` [default: the base model that `adapter` names]
        adapter: LoRA adapters to apply, such as the `out` of `finetune` with `lora`
        allow_other_base: Apply the adapters even if they were trained on other weights
        dtype: The type that the weights compute in, and that of the activations [default: f32]
        quantize: Quantise the weights as they load
        chat_template: A chat template to use in place of the model's: a Jinja file, chatml, one of the model's
            own, or another model's
        device: Where to run: gpu for the best GPU, cpu, or a GPU from `tilegrad devices` by its index or a part
            of its name
        memory_budget: The most device memory (VRAM) to use, such as 512MiB or 2GB
        policy: Choose kernels as for this class of GPU: nvidia, amd, intel, apple, browser, other or lavapipe
        cooperative_matrices: Multiply f16 matrices on tensor cores wherever the GPU has them, and not only
            where they are known to pay
        no_cooperative_matrices: Never use tensor cores
        unchecked_bounds: Build every shader without bounds checks, and not only the matmul tiles; the launcher
            still checks every range
        print_plans: Print each new execution plan and its WGSL to standard error
        profile: Time every kernel: print a table to standard error, and write a trace for Perfetto if a file is
            given
        generate: Answer each example, and report exact match and any reward. With `adapter`, do so before and
            after
        out: The JSON Lines file to write the answers to [default: answers.jsonl, with a number if that exists]
        tokens: The most tokens in an answer [default: 512]
        temperature: Sample the answers at this temperature [default: 0, which is greedy decoding]
        reward: Score an answer 1 if it matches the example's `answer`: as text, by its last number, or as JSON.
            Rewards are added up
        reward_command: A program that scores answers. It is started once, with no shell. For each answer it
            reads a line of JSON, with the example's fields and `completion`, and writes a number on a line
        reward_timeout: The longest wait for a reward's answer [default: 60]
        progress: Whether to show progress on standard error [default: in a terminal or a notebook]
    """
    rewards = Rewards(reward)
    keywords = {
        "data": data,
        "columns": columns,
        "context": context,
        "chat_template_kwargs": chat_template_kwargs,
        "json": json,
        "model": model,
        "adapter": adapter,
        "allow_other_base": allow_other_base,
        "dtype": dtype,
        "quantize": quantize,
        "chat_template": chat_template,
        "device": device,
        "memory_budget": memory_budget,
        "policy": policy,
        "cooperative_matrices": cooperative_matrices,
        "no_cooperative_matrices": no_cooperative_matrices,
        "unchecked_bounds": unchecked_bounds,
        "print_plans": print_plans,
        "profile": profile,
        "generate": generate,
        "out": out,
        "tokens": tokens,
        "temperature": temperature,
        "reward": rewards.names,
        "reward_command": reward_command,
        "reward_timeout": reward_timeout,
    }
    with rewards as function:
        result = _native.evaluate(keywords_as_json(keywords), function, Console(progress))
    return cast(Evaluation, loads(result))


def export(
    model: StrPath | None,
    out: StrPath,
    *,
    adapter: StrPath | None = None,
    allow_other_base: bool = False,
    quantize: Literal["q8_0", "q4_k", "same"] | None = None,
    dtype: Literal["f32", "f16", "bf16"] | None = None,
    name: str | None = None,
    adapter_only: bool = False,
    overwrite: bool = False,
    device: int | str | None = None,
    progress: bool | None = None,
) -> None:
    """Writes a language model, or its LoRA adapters, for transformers or llama.cpp.

    Args:
        model: A Hugging Face name, a GGUF file, or a folder [default: the base model that `adapter` names]
        adapter: LoRA adapters, such as the `out` of `finetune` with `lora`
        allow_other_base: Apply the adapters even if they were trained on other weights
        out: A file that ends in .gguf, for llama.cpp, or a folder, for transformers
        quantize: Quantise a GGUF file's matrices; `same` keeps each one's format in the base model
        dtype: The type of matrices that are not quantised [default: f16 in a GGUF file, and f32 in a folder]
        name: The name that a GGUF file gives the model [default: the base model's, and `fine-tuned` if there
            are adapters]
        adapter_only: Write only the LoRA adapters, as a GGUF file that llama.cpp applies to the base model
        overwrite: Replace the files that are in the way
        device: Has no effect: exporting takes only the CPU
        progress: Whether to show progress on standard error [default: in a terminal or a notebook]
    """
    keywords = {
        "model": model,
        "adapter": adapter,
        "allow_other_base": allow_other_base,
        "out": out,
        "quantize": quantize,
        "dtype": dtype,
        "name": name,
        "adapter_only": adapter_only,
        "overwrite": overwrite,
        "device": device,
    }
    _native.export(keywords_as_json(keywords), Console(progress))


def embed(
    model: StrPath,
    texts: Iterable[str],
    *,
    device: int | str | None = None,
    memory_budget: int | str | None = None,
    policy: str | None = None,
    cooperative_matrices: bool | None = None,
    no_cooperative_matrices: bool = False,
    unchecked_bounds: bool = False,
    print_plans: bool = False,
    profile: bool | StrPath = False,
    progress: bool | None = None,
) -> NDArray[np.float32]:
    """Gives a row for each text, with the model's own pooling, normalisation and length.

    Args:
        texts: The texts, such as a list or one column of a DataFrame.
        model: A Hugging Face name such as sentence-transformers/all-MiniLM-L6-v2, or a folder
        device: Where to run: gpu for the best GPU, cpu, or a GPU from `tilegrad devices` by its index or a part
            of its name
        memory_budget: The most device memory (VRAM) to use, such as 512MiB or 2GB
        policy: Choose kernels as for this class of GPU: nvidia, amd, intel, apple, browser, other or lavapipe
        cooperative_matrices: Multiply f16 matrices on tensor cores wherever the GPU has them, and not only
            where they are known to pay
        no_cooperative_matrices: Never use tensor cores
        unchecked_bounds: Build every shader without bounds checks, and not only the matmul tiles; the launcher
            still checks every range
        print_plans: Print each new execution plan and its WGSL to standard error
        profile: Time every kernel: print a table to standard error, and write a trace for Perfetto if a file is
            given
        progress: Whether to show progress on standard error [default: in a terminal or a notebook]
    """
    keywords = {
        "model": model,
        "device": device,
        "memory_budget": memory_budget,
        "policy": policy,
        "cooperative_matrices": cooperative_matrices,
        "no_cooperative_matrices": no_cooperative_matrices,
        "unchecked_bounds": unchecked_bounds,
        "print_plans": print_plans,
        "profile": profile,
    }
    values, width = _native.embed(keywords_as_json(keywords), texts_of(texts), Console(progress))
    return np.frombuffer(values, np.float32).reshape(-1, width)


def devices() -> list[Gpu]:
    """Lists the GPUs, best first."""
    return cast(list[Gpu], loads(_native.devices(Console())))


class LanguageModel:
    """A model that stays loaded. It keeps its KV cache between calls, so only what is new in a chat is read."""

    def __init__(
        self,
        model: StrPath | None = None,
        *,
        adapter: StrPath | None = None,
        allow_other_base: bool = False,
        dtype: Literal["f32", "f16"] | None = None,
        quantize: Literal["q8_0", "q4_k"] | None = None,
        chat_template: StrPath | None = None,
        device: int | str | None = None,
        memory_budget: int | str | None = None,
        policy: str | None = None,
        cooperative_matrices: bool | None = None,
        no_cooperative_matrices: bool = False,
        unchecked_bounds: bool = False,
        print_plans: bool = False,
        profile: bool | StrPath = False,
        progress: bool | None = None,
    ) -> None:
        """Fetches the model if need be, and loads it within the device's free memory.

        Args:
            model: A Hugging Face name such as HuggingFaceTB/SmolLM2-135M-Instruct or OWNER/NAME:Q4_K_M, a GGUF
                file, or a folder such as the `out` of `finetune` [default: the base model that `adapter` names]
            adapter: LoRA adapters to apply, such as the `out` of `finetune` with `lora`
            allow_other_base: Apply the adapters even if they were trained on other weights
            dtype: The type that the weights compute in, and that of the activations [default: f32]
            quantize: Quantise the weights as they load
            chat_template: A chat template to use in place of the model's: a Jinja file, chatml, one of the model's
                own, or another model's
            device: Where to run: gpu for the best GPU, cpu, or a GPU from `tilegrad devices` by its index or a part
                of its name
            memory_budget: The most device memory (VRAM) to use, such as 512MiB or 2GB
            policy: Choose kernels as for this class of GPU: nvidia, amd, intel, apple, browser, other or lavapipe
            cooperative_matrices: Multiply f16 matrices on tensor cores wherever the GPU has them, and not only
                where they are known to pay
            no_cooperative_matrices: Never use tensor cores
            unchecked_bounds: Build every shader without bounds checks, and not only the matmul tiles; the launcher
                still checks every range
            print_plans: Print each new execution plan and its WGSL to standard error
            profile: Time every kernel: print a table to standard error, and write a trace for Perfetto if a file is
                given
            progress: Whether to show progress on standard error [default: in a terminal or a notebook]
        """
        keywords = {
            "model": model,
            "adapter": adapter,
            "allow_other_base": allow_other_base,
            "dtype": dtype,
            "quantize": quantize,
            "chat_template": chat_template,
            "device": device,
            "memory_budget": memory_budget,
            "policy": policy,
            "cooperative_matrices": cooperative_matrices,
            "no_cooperative_matrices": no_cooperative_matrices,
            "unchecked_bounds": unchecked_bounds,
            "print_plans": print_plans,
            "profile": profile,
        }
        self._session = _native.Session(keywords_as_json(keywords), Console(progress))

    def chat(
        self,
        messages: Iterable[Mapping[str, Any]],
        *,
        tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        system: str | None = None,
        tools: Iterable[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> _native.Reply:
        """Answers a conversation, a piece of text at a time.

        Args:
            messages: The whole conversation so far. Each has a `role`, and a `content` or `tool_calls`.
            tokens: The most new tokens; the model may stop sooner [default: 1024, but 50 in `tilegrad generate`]
            temperature: Higher is more random; 0 is greedy decoding, with no penalty unless one is given [default:
                the model's, or 0.8]
            top_k: Sample among this many of the likeliest tokens [default: the model's, or 40]
            top_p: Nucleus sampling: among the fewest tokens that hold this share of the probability [default: the
                model's, or 1]
            repetition_penalty: Above 1, make the tokens that the text already has less likely [default: the
                model's, or 1]
            seed: Seeds the sampling [default: 0 for a model's first reply; later ones continue its draws]
            system: A system prompt to put before the messages.
            tools: The JSON schemas of the functions that the model may call, for its chat template.
            chat_template_kwargs: The template's other variables, such as `enable_thinking`.
        """
        chat = {
            "messages": dicts_of("messages", messages),
            "system": system,
            "tools": None if tools is None else dicts_of("tools", tools),
            "chat_template_kwargs": chat_template_kwargs,
        }
        keywords = {
            "tokens": tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "repetition_penalty": repetition_penalty,
            "seed": seed,
        }
        return self._session.chat(chat_as_json(chat), keywords_as_json(keywords))

    @overload
    def generate(  # type: ignore[overload-overlap]
        self,
        prompt: str,
        *,
        tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
    ) -> _native.Reply: ...

    @overload
    def generate(
        self,
        prompt: Iterable[str | Mapping[str, Any]],
        *,
        tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
    ) -> list[str]: ...

    def generate(
        self,
        prompt: str | Iterable[str | Mapping[str, Any]],
        *,
        tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
    ) -> _native.Reply | list[str]:
        """Continues a text, a piece at a time. Given a list, it answers many at once, and gives a list of whole texts.

        Args:
            prompt: The text, which is not repeated. A list may have texts, and examples with `prompt` or `messages`.
            tokens: The most new tokens; the model may stop sooner [default: 1024, but 50 in `tilegrad generate`]
            temperature: Higher is more random; 0 is greedy decoding, with no penalty unless one is given [default:
                the model's, or 0.8]
            top_k: Sample among this many of the likeliest tokens [default: the model's, or 40]
            top_p: Nucleus sampling: among the fewest tokens that hold this share of the probability [default: the
                model's, or 1]
            repetition_penalty: Above 1, make the tokens that the text already has less likely [default: the
                model's, or 1]
            seed: Seeds the sampling [default: 0 for a model's first reply; later ones continue its draws]
        """
        keywords = {
            "tokens": tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "repetition_penalty": repetition_penalty,
            "seed": seed,
        }
        if isinstance(prompt, str):
            return self._session.generate(prompt, keywords_as_json(keywords))
        return self._session.answer_all(prompts_as_json(prompt), keywords_as_json(keywords))
