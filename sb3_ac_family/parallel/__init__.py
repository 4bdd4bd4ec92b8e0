"""The processes in which A3C's workers run."""
