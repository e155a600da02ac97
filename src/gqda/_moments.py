"""A class that pickles of a 0.1.0 `Statistics` name. See `migration.upgrade_statistics`."""

from collections import namedtuple

Moments = namedtuple("Moments", "classes names weights sizes means covariances low high")
