"""What the manifest says about a rank is true of its programs. A trainer believes it."""

from collections.abc import Iterator, Sequence

from ..analysis.step import step_of
from ..ir import BATCH_AXIS, Mesh, Program
from ..ir.attrs import DIMS_MAPPING, MASTER_OF, MICRO_STEPS, SECTIONS, SLICES
from ..ir.layout import format_sections
from ..ir.manifest import Manifest
from .finding import Diagnostic
from .views import RankView


def manifest_diagnostics(programs: dict[str, Program], view: RankView, manifest: Manifest) -> Iterator[Diagnostic]:
    if manifest.exists:
        for problem in (
            *_step_problems(programs["main"], manifest, view.stage),
            *_state_problems(programs, view.keeps, manifest),
        ):
            yield Diagnostic("manifest", None, problem)


def _step_problems(main: Program, manifest: Manifest, stage: int) -> Iterator[str]:
    period = max((var.attr(MICRO_STEPS, 1) for var in main.vars.values() if var.persistable), default=1)
    if period != manifest.micro_steps:
        yield f"has micro_steps={period}, but the manifest says {manifest.micro_steps}"
    if manifest.stages is not None and stage < len(manifest.stages.cuts):
        return  # only the last stage has the loss
    listed = manifest.loss
    if listed is not None and listed not in main.vars:
        yield f"lacks {listed}, which the manifest names as the loss"
    elif listed is None and (loss := step_of(main).loss) is not None:
        yield f"has the loss {loss}, but the manifest names none"


def _state_problems(programs: dict[str, Program], keeps: frozenset[str], manifest: Manifest) -> Iterator[str]:
    state, mesh = manifest.state, manifest.mesh
    variables = (programs["startup"].vars if "startup" in programs else {}) | programs["main"].vars
    for name, var in variables.items():
        if not var.is_state_tensor:
            continue
        if not var.inserted and name not in state:
            yield f"keeps {name}, for which the manifest has no state entry"
        elif (half := var.attr(MASTER_OF)) in state and state[half].variable != name:
            yield f"keeps {half} most precisely in {name}, but the manifest names {state[half].variable}"
    for name, entry in state.items():
        if name not in keeps:
            continue
        held = variables.get(entry.variable)
        if held is None or not held.persistable:
            yield f"lacks {entry.variable}, in which the manifest says that it keeps {name}"
        elif _splits(mesh, held.attr(DIMS_MAPPING, ())) != _splits(mesh, entry.dims_mapping):
            yield f"does not split {held.name} as {entry.dims_mapping}, which is its dims_mapping in the manifest"
        elif mesh.ranks > 1 and held.attr(SECTIONS, "") != format_sections(entry.sections):
            yield f"does not split {held.name} in the sections that the manifest gives it"
        elif held.attr(SLICES) != entry.slices:
            yield f"does not keep {held.name} in as many slices as the manifest says"


def _splits(mesh: Mesh, mapping: Sequence[int]) -> dict[int, int]:
    """By dimension, the axis that really splits it."""
    real = {axis for axis, size in enumerate(mesh.shape) if size > 1 and mesh.axes[axis] != BATCH_AXIS}
    return {dim: axis for dim, axis in enumerate(mapping) if axis in real}
