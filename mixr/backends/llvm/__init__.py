"""The LLVM back ends: each prints `simt` as LLVM IR, which a worker process compiles."""
