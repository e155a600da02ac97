from Cython.Build import cythonize
from setuptools import setup

# No include path, library or flag: Cython finds cython_linalg.pxd in the installed gqda.
setup(ext_modules=cythonize("nearest.pyx"), py_modules=[])
