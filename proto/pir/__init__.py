"""Paddle 3's JSON programs (PIR), translated into the ProgramDesc that Paddle 2.6 would have saved."""

from .translate import translate_json

__all__ = ["translate_json"]
