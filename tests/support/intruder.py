"""Another process that writes to the same place."""

import os


def intrude(monkeypatch, path):
    """Writes b"theirs" to `path` once output is being written, which its first sync shows."""
    real = os.fsync

    def fsync(descriptor):
        monkeypatch.setattr(os, "fsync", real)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"theirs")
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
