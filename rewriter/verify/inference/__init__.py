"""Run two inference models on the same inputs, and compare the outputs that they share."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ...analysis.interface import feed_names, fetch_names, is_training
from ...emit.lowered import Lowered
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


def are_models(*programs: Program) -> bool:
    return not any(map(is_training, programs))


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
    main = lowered.job.main
    with TemporaryDirectory(prefix="meshpass-verify-") as folder:
        path = Path(folder, "model.json" if out is not None and out.suffix.lower() == ".json" else "model.pdmodel")
        save_job(lowered, path)
        written = load_job(str(path))
        # JSON does not keep every name, but it keeps the order of the inputs and the outputs.
        ends = (pair for names in (feed_names, fetch_names) for pair in zip(names(written.main), names(main)))
        known_as = {new: main.vars[old].identity.stands_for or old for new, old in ends if old in main.vars}
        a, b = Model("the original", before), Model("the rewrite", written, known_as)
        return verify_models(a, b, Settings(batch=BATCH), progress)
