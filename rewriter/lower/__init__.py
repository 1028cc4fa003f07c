"""From one program for the whole mesh to plain Paddle programs for each rank."""
