"""Train and fine-tune neural networks on any GPU.

Each function is a subcommand of `tilegrad`. Its keywords are that command's flags, with `_` for `-`, and it gives a
dict of what the command prints with `--json`. A failure is a `tilegrad.Error`.
"""

from importlib.metadata import version

from ._api import LanguageModel, devices, embed, evaluate, export, finetune, predict, train
from ._errors import DeviceError, Error, FileError, InputError, OutOfMemoryError
from ._native import Reply
from ._types import Epoch, Evaluation, Gpu, Plan, Predictions, Run, Scores, Step, StepCounts

__version__ = version(__name__)
__all__ = [
    "DeviceError",
    "Epoch",
    "Error",
    "Evaluation",
    "FileError",
    "Gpu",
    "InputError",
    "LanguageModel",
    "OutOfMemoryError",
    "Plan",
    "Predictions",
    "Reply",
    "Run",
    "Scores",
    "Step",
    "StepCounts",
    "devices",
    "embed",
    "evaluate",
    "export",
    "finetune",
    "predict",
    "train",
]
