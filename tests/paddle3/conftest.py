"""These tests make their programs with Paddle 3, so under Paddle 2.6 the folder is left out."""

from meshpass.runtime.backend import is_paddle3

collect_ignore_glob = [] if is_paddle3() else ["*"]
