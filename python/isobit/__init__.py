"""Train, fine-tune and run neural networks, with the same bits on every machine."""

from isobit import _binding
from isobit.callbacks import Callback, Plan, Rewards, Step
from isobit.errors import (
    DeviceError,
    DivergedError,
    Error,
    FileError,
    InvalidError,
    MismatchError,
    NoMemoryError,
    Stopped,
    UnsupportedError,
)
from isobit.gguf import export
from isobit.model import Lora, Model
from isobit.runs import Difference, Run, Verified, diff, report, train, verify
from isobit.runtime import Runtime, Timing
from isobit.sampling import Generation, Piece, Scores
from isobit.settings import Setting, list_settings
from isobit.tokenizer import Tokenizer
from isobit.trainer import Trainer, Update

__version__ = _binding.from_c(_binding.lib.iso_version())
ARITHMETIC_VERSION: int = _binding.lib.iso_arithmetic_version()

__all__ = [
    "ARITHMETIC_VERSION",
    "Callback",
    "DeviceError",
    "Difference",
    "DivergedError",
    "Error",
    "FileError",
    "Generation",
    "InvalidError",
    "Lora",
    "MismatchError",
    "Model",
    "NoMemoryError",
    "Piece",
    "Plan",
    "Rewards",
    "Run",
    "Runtime",
    "Scores",
    "Setting",
    "Step",
    "Stopped",
    "Timing",
    "Tokenizer",
    "Trainer",
    "UnsupportedError",
    "Update",
    "Verified",
    "diff",
    "export",
    "list_settings",
    "report",
    "train",
    "verify",
]
