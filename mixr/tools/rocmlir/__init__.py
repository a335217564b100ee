"""These commands stand in for rocMLIR's: mixr-opt, mixr-gen, mixr-driver and mixr-runner."""
