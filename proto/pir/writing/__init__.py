"""An inference model as Paddle 3's JSON. The reader's table is read backwards."""

from .model import Interface, write_json

__all__ = ["Interface", "write_json"]
