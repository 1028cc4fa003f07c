"""Programs and job folders on disk."""
