"""The passes: one to a module or folder, and none imports another. `base` and `options` are theirs to share."""
