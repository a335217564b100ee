"""From simt to LLVM IR to machine code, and the simulator that runs simt itself."""
