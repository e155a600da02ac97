py.install_sources('__init__.py', 'dispatch.py', subdir: 'gqda/_runtime')

foreach name : ['cpu_features', 'hashing', 'literals', 'thread_pool']
  py.install_sources(name + '.pyi', subdir: 'gqda/_runtime')
  py.extension_module(name, name + '.pyx', cython_args: cython_args, install: true,
    subdir: 'gqda/_runtime')
endforeach
