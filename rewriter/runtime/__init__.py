"""Train a job on Paddle. The names in `__all__` are public; every submodule is private."""

from .exporting import export
from .layer_export import export_layer
from .trainer import Trainer

__all__ = ["Trainer", "export", "export_layer"]
