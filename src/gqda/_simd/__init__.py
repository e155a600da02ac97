"""The vector kernels. `gqda._runtime.dispatch` selects the build for this CPU.

`scoring.pyx` and `fitting.pyx` are compiled once for each instruction set, from the files in
`common/`, `distances/`, `scorers/` and `fitting/`. `conditional.pyx` is compiled once.
"""
