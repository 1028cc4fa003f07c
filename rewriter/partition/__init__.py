"""From layouts to collectives. `stages` lists the steps."""
