"""gqda's benchmarks. From the repository root, `python -m bench` lists them."""
