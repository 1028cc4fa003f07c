"""The passes: one to a module or folder, and none imports another. `registry` finds them by their files."""
