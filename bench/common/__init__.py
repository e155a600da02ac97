"""Code shared by the speed and accuracy benchmarks."""
