"""What generated code calls."""

SYNCHRONIZE = "cudaDeviceSynchronize"
