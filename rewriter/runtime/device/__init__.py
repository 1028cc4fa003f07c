"""A job's files suit any device. This package adapts them, at load, to the one that a rank runs on."""

from meshpass.analysis.collectives import Rings
from meshpass.runtime.device.base import Device
from meshpass.runtime.device.cpu import Cpu
from meshpass.runtime.device.gpu import Gpu
from meshpass.runtime.device.probe import require_own_groups
from meshpass.runtime.peers import Peers

__all__ = ["Device", "open_device"]


def open_device(peers: Peers, rings: Rings) -> Device:
    """This rank's device, with its process groups made and shown to reach their own ranks."""
    device = Cpu(peers, rings) if peers.process.gpu is None else Gpu(peers, rings)
    require_own_groups(device)
    return device
