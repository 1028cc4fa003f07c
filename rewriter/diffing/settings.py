"""How the commands that made two jobs differ, and which changes of ops that explains."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..ir import Origin
from ..ir.manifest import Manifest
from .result import Cause, Change, Diff

Options = dict[str, str]


class Setting(NamedTuple):
    name: str
    before: str
    after: str
    pass_name: str | None = None  # if it is a pass, or an option of one


def changed_settings(was: Manifest, now: Manifest) -> list[Setting]:
    """There are none unless both sides are jobs."""
    if not (was.exists and now.exists):
        return []
    settings = [
        Setting("mesh", str(was.mesh) or "one rank", str(now.mesh) or "one rank"),
        *_passes(was.pipeline, now.pipeline),
        Setting("--shard", " ".join(was.shard) or "none", " ".join(now.shard) or "none"),
        Setting("--target", was.target, now.target),
    ]
    if was.source and now.source and was.source.sha256 != now.source.sha256:
        inputs = [f"{each.program} ({(each.sha256 or 'no hash')[:8]})" for each in (was.source, now.source)]
        settings.append(Setting("input", inputs[0], inputs[1]))
    return [setting for setting in settings if setting.before != setting.after]


def _passes(earlier: Sequence[str], later: Sequence[str]) -> Iterator[Setting]:
    old, new = _options(earlier), _options(later)
    for key in old | new:
        name, repeat = key
        title = f"{name} ({repeat})" if repeat > 1 else name
        if key in old and key in new:
            for option in old[key] | new[key]:
                was, now = (side[key].get(option, "(default)") for side in (old, new))
                yield Setting(f"{title}: {option}", was, now, name)
        else:
            yield Setting(title, _use(old.get(key)), _use(new.get(key)), name)
    was, now = (", ".join(key[0] for key in side if key in old and key in new) for side in (old, new))
    yield Setting("order of passes", was, now)


def _options(pipeline: Sequence[str]) -> dict[tuple[str, int], Options]:
    """By the pass's name, and which of its runs it is."""
    found, runs = {}, Counter[str]()
    for spec in pipeline:
        name, _, given = spec.partition(":")
        runs[name] += 1
        found[name, runs[name]] = dict(item.partition("=")[::2] for item in given.split(",") if item)
    return found


def _use(options: Options | None) -> str:
    if options is None:
        return "not run"
    return "run" + "".join(f", {key}={value}" for key, value in options.items())


def what_is_left(settings: Sequence[Setting]) -> str:
    """The cause of the changes that no single pass answers for."""
    kinds = dict.fromkeys("the input" if setting.name == "input" else "the settings" for setting in settings)
    return " or ".join(kinds) or "no known pass"


def explained(diff: Diff, settings: Sequence[Setting]) -> Diff:
    """With the passes that the first job's ops name as causes too, where those passes were set differently."""
    if not settings:
        return diff
    passes = {setting.pass_name for setting in settings}
    is_remeshed = any(setting.name == "mesh" for setting in settings)

    def origins(change: Change, cause: Cause) -> Sequence[Origin | None]:
        if cause.origin is not None:
            return [cause.origin]
        edits = change.before.changes if change.before else ()
        undone = [each for each in edits if each.pass_name in passes and each not in change.op.changes]
        if undone:
            return [Origin(each.pass_name, f"undone: {each.reason}") for each in undone]
        maker = change.op.origin
        return [maker if maker and (is_remeshed or maker.pass_name in passes) else None]

    def blamed(change: Change) -> Change:
        causes = [Cause(cause.kind, origin) for cause in change.causes for origin in origins(change, cause)]
        return change._replace(causes=tuple(causes))

    return Diff(tuple(map(blamed, diff.ops)), diff.find_variables)
