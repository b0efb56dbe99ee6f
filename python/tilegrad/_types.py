"""The types of arguments and results. The results are plain dicts."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Protocol, TypeAlias, TypedDict


class Frame(Protocol):
    """A DataFrame of pandas or Polars, or a table of PyArrow."""

    @property
    def columns(self) -> Any: ...


StrPath: TypeAlias = str | os.PathLike[str]
Data: TypeAlias = StrPath | Iterable[Mapping[str, Any]] | Frame
"""A path, or examples in memory: any iterable of dicts, a `datasets.Dataset`, or a DataFrame."""
Reward: TypeAlias = Literal["exact", "number", "json"] | Callable[..., Any]
"""A reward that is built in, or a function that takes `prompts`, `completions`, `completion_ids` and the data's other columns
as keywords, each a list, and gives a list of numbers."""


class Step(TypedDict):
    """The latest step, and the mean loss since the last report. Fast steps are reported up to four times a second."""

    step: int
    loss: float
    examples_per_second: float


class _Scores(TypedDict, total=False):
    # Of `finetune`. They are None without a validation set.
    first_validation_loss: float
    validation_loss: float | None
    # For each token, or in DPO for each pair, or in KTO for each answer.
    first_validation_accuracy: float
    validation_accuracy: float | None
    # Of DPO and KTO. Only KTO has `kl`.
    accuracy: float
    margin: float
    kl: float
    first_validation_margin: float
    first_validation_kl: float
    validation_margin: float | None
    validation_kl: float | None
    # Of GRPO.
    reward: float
    completion_tokens: float
    tied_groups: float
    first_validation_reward: float
    first_validation_completion_tokens: float
    validation_reward: float | None
    validation_completion_tokens: float | None
    # Of `train`, whose score is the accuracy or the RMSE.
    test_loss: float
    test_accuracy: float
    test_rmse: float
    # In mixed precision: the steps so far that overflowed f16, and those of them that needed f32.
    redone_steps: int
    redone_in_f32: int


class Epoch(_Scores):
    """An epoch's mean loss and its scores on the validation set. `adapter` names the device."""

    epoch: int
    step: int
    loss: float
    seconds: float
    examples_per_second: float
    adapter: str
    peak_bytes: int


class Run(TypedDict):
    """The run's folder, its last step, and each epoch that this call ended."""

    out: str | None
    step: int
    epochs: list[Epoch]


class StepCounts(TypedDict):
    """The work of one real step of a dry run."""

    tokens: int
    computed_tokens: int
    flops: int
    moved_bytes: int
    uploaded_bytes: int
    dispatches: int
    plans_built: int
    allocations: int
    bind_groups_built: int
    readbacks: int


class Plan(TypedDict):
    """A dry run's memory plan, and the cost of a step. `parts` are those of `peak_bytes`."""

    adapter: str
    fits: bool
    limit_bytes: int | None
    precision: Literal["f32", "mixed"]
    context: int
    micro_batch: int
    micro_batch_tokens: int
    recompute: bool
    selective_blocks: int
    kept_blocks: int
    offload: bool
    streamed_layers: int
    batch_to_match_uploads: int | None
    parts: dict[str, int]
    peak_bytes: int
    host_bytes: int
    uploaded_bytes: int
    dispatches: int
    flops: int
    tensor_core_flops: int
    steps: list[StepCounts]


class Scores(TypedDict, total=False):
    """What `evaluate` has measured of one model."""

    # The mean cross-entropy of the scored tokens, its exponential, and their number. Mere questions have none.
    loss: float
    perplexity: float
    tokens: int
    # Of preference pairs, the share whose chosen answer is the likelier.
    pair_accuracy: float
    # With `generate`. They are None if no example has an answer, or there is no reward.
    examples: int
    exact_match: float | None
    reward: float | None


class Evaluation(Scores, total=False):
    """With `generate`, also the file that holds the answers, and the scores without any `adapter`."""

    answers: str
    before: Scores


class _PredictionDetails(TypedDict, total=False):
    # For classes.
    probabilities: list[float]
    # For images.
    files: list[str]
    # If the data has the right answers.
    accuracy: float
    rmse: float


class Predictions(_PredictionDetails):
    """Each example's class or value, in order."""

    examples: int
    predictions: list[Any]
    adapter: str


Gpu = TypedDict(
    "Gpu",
    {
        "index": int,
        "name": str,
        "backend": str,
        "kind": str,
        "class": str,
        "driver": str,
        "features": list[str],
        "limits": dict[str, int],
    },
)
