"""The arithmetic of small networks, compiled by Numba. A torch or NumPy call costs more than such a layer's sums."""
