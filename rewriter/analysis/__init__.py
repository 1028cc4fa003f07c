"""What a program does: its dataflow, its training step, its costs."""
