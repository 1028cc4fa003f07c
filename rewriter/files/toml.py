"""The small TOML files that people write by hand: recipes and clusters."""

import json
import re
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

from ..errors import MeshpassError
from ..syntax import suggestion
from .locate import read_bytes

Parsed = TypeVar("Parsed")

LARGEST_TOML = 2**20
# Web pages and Chinese keyboards give spaces that TOML does not take.
_STRING_OR_ODD_SPACE = re.compile(r"""("(?:[^"\\\n]|\\.)*"?|'[^'\n]*'?)|[\xa0\u3000]""")


def read_toml(path: Path, what: str, keys: Collection[str], parse: Callable[[dict[str, Any]], Parsed]) -> Parsed:
    """What `parse` makes of the file's table, which may have these keys. Every message names the file."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    data = read_bytes(path, LARGEST_TOML)
    try:
        text = re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
        table = tomllib.loads(_STRING_OR_ODD_SPACE.sub(lambda match: match[1] or " ", text))
    except UnicodeError as error:
        raise MeshpassError(f"{path} is not a TOML {what}: it is not UTF-8 or UTF-16 text. Save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise MeshpassError(f"{path} is not a TOML {what}: {error}") from error
    try:
        for key in table.keys() - keys:
            raise MeshpassError(f"a {what} has no key {key}. It has {', '.join(keys)}.{suggestion(key, keys)}")
        return parse(table)
    except MeshpassError as error:
        raise MeshpassError(f"{path}: {error}") from error
    except (ValueError, RecursionError) as error:  # from spelling out a value
        raise MeshpassError(f"{path}: a value is too long, or nested too deep") from error
