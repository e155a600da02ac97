install_subdir('.',
  install_dir: py.get_install_dir() / 'gqda',
  install_tag: 'python-runtime',
  exclude_directories: [
    '_runtime', '_simd', '__pycache__', '_backends/__pycache__', '_backends/cpu/__pycache__',
    '_backends/onnx/__pycache__', '_fit/__pycache__',
    '_fit/preprocessing/__pycache__', '_fit/selection/__pycache__',
    '_fit/mixture/__pycache__', '_input/__pycache__', '_model/__pycache__', '_rules/__pycache__',
  ],
  exclude_files: ['meson.build', '_kernels.pxd', '_kernels.pyx', 'cython_linalg.pyx'],
)

cython = meson.get_compiler('cython')

# Cython's memoryview code is built once, and shared by every module.
utility = custom_target(output: '_cyutility.c',
  command: [cython.cmd_array(), '-3', '-Xfreethreading_compatible=True', '--generate-shared=@OUTPUT@'])
py.extension_module('_cyutility', utility, install: true, subdir: 'gqda')
cython_args = ['--shared=gqda._cyutility', '-I', meson.project_source_root() / 'src']

foreach name : ['_kernels', 'cython_linalg']
  py.extension_module(name, name + '.pyx', cython_args: cython_args, install: true, subdir: 'gqda')
endforeach
subdir('_runtime')
subdir('_simd')
