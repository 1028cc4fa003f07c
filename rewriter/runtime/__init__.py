"""Train a job on Paddle. The names in `__all__` are public; every submodule is private."""

from meshpass.runtime.exporting import export
from meshpass.runtime.trainer import Trainer

__all__ = ["Trainer", "export"]
