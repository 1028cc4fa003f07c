"""Meshes, mappings, names and sizes as users type them."""

import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from fnmatch import filter as glob_filter

from .errors import MeshpassError
from .ir import Mesh
from .ir.layout import MOST_SECTIONS, Split, parse_sections, split_along
from .ir.plan import ShardRule

MOST_RANKS = 65536
MOST_AXES = 16


def parse_mesh(text: str) -> Mesh:
    """A mesh from `dp=4,mp=2`."""
    axes = []
    for item in text.strip().removesuffix(",").split(","):
        match = re.fullmatch(r"\s*(\S+?)\s*=\s*(-?[0-9]{1,18})\s*", item)
        if match is None:
            raise MeshpassError(f"the mesh {text!r} is not of the form AXIS=SIZE,..., as in dp=4,mp=2")
        axes.append((match[1], int(match[2])))
    return checked_mesh(axes)


def checked_mesh(axes: Iterable[tuple[str, object]]) -> Mesh:
    sizes: dict[str, int] = {}
    for given, size in axes:
        axis = given.lower()
        if not axis.isidentifier():
            raise MeshpassError(f"{given!r} cannot name a mesh axis. Use letters, digits and _")
        if axis in sizes:
            raise MeshpassError(f"the mesh names the axis {axis} twice")
        if not isinstance(size, int) or isinstance(size, bool) or size < 1:
            raise MeshpassError(f"the mesh axis {axis} needs a whole size of at least 1, not {size!r}")
        sizes[axis] = size
        if len(sizes) > MOST_AXES:
            raise MeshpassError(f"the mesh has more than the limit of {MOST_AXES} axes")
    mesh = Mesh(tuple(sizes), tuple(sizes.values()))
    if mesh.ranks > MOST_RANKS:
        raise MeshpassError(f"the mesh {mesh} has more than the limit of {MOST_RANKS} ranks")
    return mesh


def parse_shard(text: str) -> ShardRule:
    """A shard from `GLOB=SPEC`, where SPEC has a mesh axis or - for each dimension."""
    pattern, _, spec = as_in_files(text).rpartition("=")
    axes = [axis.strip().lower() for axis in spec.split(",")]
    if not pattern.strip() or not all(axes):
        raise MeshpassError(f"--shard {text!r} is not of the form GLOB=SPEC, as in 'linear_0.w_0=-,mp'")
    return ShardRule(pattern.strip(), tuple(None if entry == "-" else _split(entry) for entry in axes))


def _split(entry: str) -> Split:
    """From `mp`, from `mp:3` for three equal sections, or from `mp:4+1+1` for sections in these proportions."""
    axis, colon, given = (part.strip() for part in entry.partition(":"))
    if not colon:
        return axis
    sizes = parse_sections(given)
    if sizes is None or (len(sizes) == 1 and sizes[0] > MOST_SECTIONS):
        raise MeshpassError(
            f"--shard: {entry!r} is not of the form AXIS:COUNT or AXIS:SIZE+SIZE..., as in mp:3 or mp:4+1+1, "
            f"with at most {MOST_SECTIONS} sections"
        )
    return split_along(axis, sizes if len(sizes) > 1 else (1,) * sizes[0])


def suggestion(word: str, choices: Iterable[str]) -> str:
    close = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def matching(patterns: Collection[str], names: Iterable[str], what: str) -> list[str]:
    """The names that the globs match. A glob that matches nothing is an error."""
    if not patterns:
        return []
    names = list(names)
    found: dict[str, None] = {}
    for pattern in patterns:
        matches = [pattern] if pattern in names else glob_filter(names, pattern)
        if not matches:
            raise MeshpassError(f"{pattern} matches no {what}.{suggestion(pattern, names)}")
        found.update(dict.fromkeys(matches))
    return list(found)


def as_in_files(text: str) -> str:
    """An argument as names in files are decoded. Under an ASCII locale, Python hands over UTF-8 byte by byte."""
    try:
        return text.encode("utf-8", "surrogateescape").decode("utf-8", "surrogateescape")
    except UnicodeError:
        raise MeshpassError(f"{text!r} holds half of a character") from None


def parse_size(text: str) -> int:
    """Bytes. KB, MB, GB and TB are powers of 1000; KiB, MiB, GiB and TiB powers of 1024."""
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{0,18})?)\s*(?:([kmgt])(i?))?b?", text.strip().lower())
    if match is None:
        raise ValueError(text)
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** (" kmgt".index(prefix or " ")))


def format_size(size: int) -> str:
    """Rounded up, so that a budget of the size shown is enough."""
    power = min((len(str(size)) - 1) // 3, 4)
    if power == 0:
        return f"{size} B"
    hundredths = -(-size * 100 // 1000**power)
    return f"{hundredths / 100:.2f} {' KMGT'[power]}B"
