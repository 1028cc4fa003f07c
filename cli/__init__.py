"""The command line. Private: scripts use the commands, not these modules."""
