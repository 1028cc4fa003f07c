"""Named arrays with a JSON header, as an .npz archive: what ranks send each other, and what a checkpoint is."""

import json
import zipfile
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

import numpy as np

from meshpass.runtime.backend import Array

HEADER = "checkpoint.json"


class Parcel(NamedTuple):
    header: Mapping[str, Any] = {}
    arrays: Mapping[str, Array] = {}


def pack(parcel: Parcel, file: IO[bytes]) -> None:
    """Unlike np.savez, it takes any name, and the same contents give the same bytes."""
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(HEADER), json.dumps(parcel.header))
        for name, array in parcel.arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def unpack(file: IO[bytes]) -> Parcel:
    with zipfile.ZipFile(file) as archive:
        header, arrays = json.loads(archive.read(HEADER)), {}
        for name in archive.namelist():
            if name != HEADER:
                with archive.open(name) as member:
                    arrays[name.removesuffix(".npy")] = np.lib.format.read_array(member, allow_pickle=False)
    return Parcel(header, arrays)
