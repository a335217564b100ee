"""The levels of the IR, from the graph down: migraphx, kernel, simt and host."""
