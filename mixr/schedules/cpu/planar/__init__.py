"""These schedules slide a window over planes of an image that they have staged in scratch memory.

A staged plane has its padding written out, so a tap is one offset into a flat array. The loops then
run over the whole plane in full vectors, with no masks and no regard for where its rows end. What they
compute for the padding between rows is dropped when the results are stored.

`windows.py` finds the window in a kernel, and `staging.py` lays out the planes. `pooling.py` and
`convolution.py` are the two schedules.
"""
