"""Networks as functions with derivatives, computed by torch or, where that is proven the same, by NumPy."""
