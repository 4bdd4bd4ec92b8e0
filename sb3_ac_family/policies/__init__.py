"""SB3 policies that hold what the algorithms learn. Saved files name these classes by their modules."""
