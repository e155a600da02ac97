"""asv's benchmarks. They use only gqda's public API, so that they also run on earlier commits.

asv imports this directory as a top-level package, so it cannot import from `bench.common`.
"""
