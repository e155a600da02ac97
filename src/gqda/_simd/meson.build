py.install_sources('__init__.py', 'conditional.pyi', 'fitting.pyi', 'scoring.pyi',
  subdir: 'gqda/_simd')

py.extension_module('conditional', 'conditional.pyx', cython_args: cython_args, install: true,
  subdir: 'gqda/_simd')

# The C flags of each instruction set. VECTOR_BYTES=0 is scalar C that calls BLAS.
instruction_sets = {'blas': ['-DVECTOR_BYTES=0']}
if get_option('simd') and cc.get_argument_syntax() == 'gcc'
  instruction_sets += {'baseline': ['-DVECTOR_BYTES=16']}
  if host_machine.cpu_family() == 'x86_64' and host_machine.system() != 'windows'
    instruction_sets += {
      'avx2': ['-DVECTOR_BYTES=32', '-mavx2', '-mfma'],
      'avx512': ['-DVECTOR_BYTES=64', '-mavx512f', '-mavx512dq', '-mavx512vl', '-mfma',
                 '-mprefer-vector-width=512'],
    }
  endif
endif

modules = {
  'scoring_float64': {'source': 'scoring_float64.pyx', 'real_bits': '64'},
  'scoring_float32': {'source': 'scoring.pyx', 'real_bits': '32'},
  'fitting': {'source': 'fitting.pyx', 'real_bits': '64'},
}
foreach instruction_set, flags : instruction_sets
  foreach prefix, module : modules
    name = prefix + '_' + instruction_set
    py.extension_module(name, module['source'],
      cython_args: cython_args + ['--module-name', 'gqda._simd.' + name],
      c_args: flags + ['-DREAL_BITS=' + module['real_bits']],
      install: true,
      subdir: 'gqda/_simd',
    )
  endforeach
endforeach
