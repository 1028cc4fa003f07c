"""A job's files suit any device. This package adapts them, at load, to the one that a rank runs on."""

from ...ir.manifest import Rings
from ..peers import Peers
from .base import Device
from .cpu import Cpu
from .gpu import Gpu
from .probe import require_own_groups


def open_device(peers: Peers, rings: Rings) -> Device:
    """This rank's device, with its process groups made and shown to reach their own ranks."""
    device = Cpu(peers, rings) if peers.process.gpu is None else Gpu(peers, rings)
    require_own_groups(device)
    return device
