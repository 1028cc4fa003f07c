"""A numpy interpreter for Paddle programs, on any number of ranks."""
