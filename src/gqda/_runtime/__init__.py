"""The thread pool, CPU feature detection, kernel dispatch, and compiled input helpers."""
