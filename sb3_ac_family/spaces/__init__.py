"""The translation between an env's spaces and what networks and tables work with."""
