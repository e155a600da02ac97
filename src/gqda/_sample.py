"""A class that pickles of a 0.1.0 `Statistics` name. See `migration.upgrade_statistics`."""

from collections import namedtuple

Sample = namedtuple("Sample", "size quota rows codes hashes weights")
