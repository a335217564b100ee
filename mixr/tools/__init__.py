"""The commands. Each is a thin layer over the library."""

import gc

# A command mostly builds classes and IR that live until it ends, so frequent collections only cost.
gc.set_threshold(50_000)
