"""Run two inference models on the same inputs, and compare the outputs that they share."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ...analysis.interface import is_training
from ...emit.lowered import Lowered
from ...errors import MeshpassError
from ...files.load import load_job
from ...files.save import save_job
from ...ir import Program
from ...ir.job import Job
from .. import Settings, ShowProgress
from ..result import Mismatch
from .comparison import ModelComparison
from .model import Model
from .result import ModelVerdict
from .sides import UndecidedError

__all__ = ["BATCH", "Model", "are_models", "verify_models", "verify_rewrite"]

BATCH = 2


def are_models(first: Program, second: Program) -> bool:
    """Whether both are for inference, and not both for training."""
    if is_training(first) != is_training(second):
        raise MeshpassError(
            "one of the two programs has a backward pass, and verify needs two programs of one kind. "
            "Cut the training program without --verify, and verify further passes against that cut"
        )
    return not is_training(first)


def verify_models(a: Model, b: Model, settings: Settings, progress: ShowProgress) -> ModelVerdict:
    """Raises MeshpassError where the two cannot be run at all."""
    verdict = ModelVerdict(1, "float32")
    try:
        with np.errstate(all="ignore"):
            ModelComparison(a, b, verdict).run(settings, progress)
    except Mismatch as mismatch:
        verdict.mismatch = mismatch
    except UndecidedError as reason:
        verdict.cannot_tell(str(reason))
    return verdict


def verify_rewrite(before: Job, lowered: Lowered, out: Path | None, progress: ShowProgress) -> ModelVerdict:
    """The rewrite is written to a temporary folder and read back, so that its format and weights are checked too."""
    with TemporaryDirectory(prefix="meshpass-verify-") as folder:
        path = Path(folder, "model.json" if out is not None and out.suffix.lower() == ".json" else "model.pdmodel")
        save_job(lowered, path)
        a, b = Model("the original", before), Model("the rewrite", load_job(str(path)), lowered.job.main)
        return verify_models(a, b, Settings(batch=BATCH), progress)
