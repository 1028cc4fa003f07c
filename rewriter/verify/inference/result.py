"""What the comparison of two inference models found."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..result import Verdict


class Compared(NamedTuple):
    a: str  # the output's name in each model
    b: str
    error: float  # the largest of any run
    limit: float


@dataclass
class ModelVerdict(Verdict):
    runs: int = 0
    inputs: dict[str, list[int]] = field(default_factory=dict)  # their shapes
    outputs: list[Compared] = field(default_factory=list)
