"""meshpass rewrites saved PaddlePaddle programs."""
