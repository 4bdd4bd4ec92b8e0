"""Run by every Python that the tests start. Garbage collection otherwise takes half the time of importing torch."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
