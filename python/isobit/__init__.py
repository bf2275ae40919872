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
from isobit.model import Generation, Model
from isobit.runs import Difference, Run, Verified, diff, report, train, verify
from isobit.runtime import Runtime, Timing
from isobit.settings import Setting, list_settings
from isobit.tokenizer import Tokenizer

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
    "MismatchError",
    "Model",
    "NoMemoryError",
    "Plan",
    "Rewards",
    "Run",
    "Runtime",
    "Setting",
    "Step",
    "Stopped",
    "Timing",
    "Tokenizer",
    "UnsupportedError",
    "Verified",
    "diff",
    "export",
    "list_settings",
    "report",
    "train",
    "verify",
]
