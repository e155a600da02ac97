"""Classification rules as immutable records, with their mathematics in the array API.

Shapes are written with n rows, p features and K classes. `xp` is an array API namespace.
"""
