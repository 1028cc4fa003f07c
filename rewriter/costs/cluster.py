"""The machines that a job runs on, as far as its step time depends on them."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import MeshpassError
from ..files.toml import read_toml
from ..syntax import parse_size, suggestion


class _DataSheet(NamedTuple):
    """Dense arithmetic, and one direction of each link. The network is that of a whole node."""

    half_tflops: float
    float_tflops: float
    memory_gb_per_s: float
    link_gb_per_s: float
    network_gb_per_s: float
    bfloat16: bool = True


# From NVIDIA's data sheets. Devices with NVLink have the network of their DGX system, and the others 100 Gbit/s.
DEVICES = {
    "T4-16GB": _DataSheet(65, 8.1, 320, 16, 12.5, bfloat16=False),
    "V100-16GB": _DataSheet(125, 15.7, 900, 150, 50, bfloat16=False),
    "V100-32GB": _DataSheet(125, 15.7, 900, 150, 50, bfloat16=False),
    "A10-24GB": _DataSheet(125, 31.2, 600, 32, 12.5),
    "A100-40GB": _DataSheet(312, 19.5, 1555, 300, 200),
    "A100-80GB": _DataSheet(312, 19.5, 2039, 300, 200),
    "A800-80GB": _DataSheet(312, 19.5, 2039, 200, 200),
    "L40S-48GB": _DataSheet(362, 91.6, 864, 32, 12.5),
    "RTX4090-24GB": _DataSheet(165, 82.6, 1008, 32, 12.5),
    "H100-80GB": _DataSheet(989, 67, 3350, 450, 400),
    "H800-80GB": _DataSheet(989, 67, 3350, 200, 400),
    "H200-141GB": _DataSheet(989, 67, 4800, 450, 400),
}
# The share of a published rate that large matmuls and collectives reach, and that a kernel which streams memory does.
_ATTAINED, _ATTAINED_BY_MEMORY = 0.75, 0.9
MOST_DEVICES = 2**16
_RATES = _DataSheet._fields[:-1]
_KEYS = ("devices", "device", "per_node", "memory", *_RATES, "latency_us", "launch_us", "bfloat16")
_KNOWN = f"The known devices are {', '.join(DEVICES)}"


@dataclass(frozen=True)
class Cluster:
    """The rates are those that work really attains. Ranks fill one node after another."""

    name: str  # or the path of its file
    devices: int
    memory: int
    peak_tflops: float  # as published, for the utilisation alone
    half_tflops: float
    float_tflops: float
    memory_gb_per_s: float
    link_gb_per_s: float
    network_gb_per_s: float
    bfloat16: bool = True
    per_node: int = 8
    latency_us: float = 5  # of one hop of a collective
    launch_us: float = 25  # the host's time for one op

    def bandwidth(self, group: Sequence[int]) -> float:
        """Bytes a second round a ring. Across nodes, the groups on one node share its network."""
        nodes = len({rank // self.per_node for rank in group})
        share = len(group) / nodes / self.per_node
        return 1e9 * (self.link_gb_per_s if nodes == 1 else min(self.link_gb_per_s, share * self.network_gb_per_s))


def cluster_of(text: str) -> Cluster:
    """From a name such as 64xA100-80GB, or from a TOML file."""
    if text.lower().endswith(".toml") or os.path.isfile(text):
        return read_toml(Path(text), "cluster", _KEYS, lambda table: _described(table, text))
    if not (match := re.fullmatch(r"\s*(\d{1,9})\s*[xX*\u00d7]\s*(.+)", text)):
        raise MeshpassError(f"the cluster {text} is neither a name such as 64xA100-80GB nor a TOML file. {_KNOWN}")
    device = _device(match[2])
    return _described({"devices": int(match[1]), "device": device}, f"{int(match[1])}x{device}")


def _device(text: str) -> str:
    """The memory may be left out where only one device has the name."""
    word = re.sub(r"[\s_-]", "", text).upper()
    fitting = [name for name in DEVICES if word in (name.replace("-", ""), name.partition("-")[0])]
    if len(fitting) > 1:
        raise MeshpassError(f"{text} may be {' or '.join(fitting)}. Say which")
    if not fitting:
        raise MeshpassError(
            f"there is no device {text}.{suggestion(text, DEVICES)} {_KNOWN}. Describe any other in a TOML file"
        )
    return fitting[0]


def _described(table: dict[str, Any], name: str) -> Cluster:
    figures: dict[str, Any] = {}
    if "device" in table:
        sheet = DEVICES[device := _device(str(table["device"]))]
        figures = {key: getattr(sheet, key) * _ATTAINED for key in _RATES}
        figures["memory_gb_per_s"] = sheet.memory_gb_per_s * _ATTAINED_BY_MEMORY
        figures.update(
            peak_tflops=sheet.half_tflops, bfloat16=sheet.bfloat16, memory=parse_size(device.partition("-")[2])
        )
    figures |= {key: _checked(key, value) for key, value in table.items() if key != "device"}
    if "devices" not in figures:
        raise MeshpassError("it must say how many devices there are, as in devices = 8")
    if missing := [key for key in ("memory", *_RATES) if key not in figures]:
        raise MeshpassError(f"it must name a device, or give {', '.join(missing)}. {_KNOWN}")
    return Cluster(name, **{"peak_tflops": figures["half_tflops"], **figures})


def _checked(key: str, value: Any) -> Any:
    if key == "memory":
        try:
            has_unit = isinstance(value, str) and value.strip()[-1:].isalpha()  # nobody means 80 bytes by "80"
            return parse_size(value if has_unit else "")
        except ValueError:
            raise MeshpassError('memory must be a quoted size with its unit, as in "80GB"') from None
    if key == "bfloat16":
        fits, wanted = isinstance(value, bool), "true or false"
    elif key in ("devices", "per_node"):
        fits, wanted = type(value) is int and 0 < value <= MOST_DEVICES, f"a whole number from 1 to {MOST_DEVICES}"
    else:
        fits, wanted = type(value) in (int, float) and 1e-3 <= value <= 1e6, "a number from 0.001 to 1000000"
    if not fits:
        raise MeshpassError(f"{key} must be {wanted}{', without quotes' * isinstance(value, str)}")
    return value
