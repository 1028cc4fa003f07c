"""From one partitioned program for the whole mesh to plain Paddle programs for each rank. `lowered` lists the steps."""
