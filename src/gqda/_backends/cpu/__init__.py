"""The CPU back end: packing a rule for the compiled kernels, and running them on threads."""
