"""The implementations that gqda is compared with, in one module for each set of dependencies."""
