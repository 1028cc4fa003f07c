"""The passes: one to a module or folder, and none imports another. `base`, `options` and `shards` are shared."""
