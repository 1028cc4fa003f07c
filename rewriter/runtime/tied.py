"""A tied weight is one variable with several keys in a layer's `state_dict`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import MeshpassError


def by_variable(state: Mapping[str, Any], variables: Mapping[str, str]) -> dict[str, Any]:
    """`variables` has the variable of each key. Any other name stays."""
    first_keys: dict[str, str] = {}
    for key, value in state.items():
        first = first_keys.setdefault(variables.get(key, key), key)
        if state[first] is not value and not np.array_equal(state[first], value):
            raise MeshpassError(
                f"{first} and {key} are one tensor in the exported layer, and their values differ. "
                "Tie them as at the export, or give only one"
            )
    return {name: state[key] for name, key in first_keys.items()}
