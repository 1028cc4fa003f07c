"""Helpers for the tests. The oracle among them runs programs in real Paddle and never imports meshpass."""
