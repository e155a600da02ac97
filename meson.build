project('gqda', 'c', 'cython',
  version: '0.2.0',
  license: 'BSD-3-Clause',
  meson_version: '>=1.3',
  default_options: ['buildtype=release', 'c_std=c11'],
)

py = import('python').find_installation(pure: false)
cc = meson.get_compiler('c')

add_project_arguments(
  '-Xboundscheck=False', '-Xwraparound=False', '-Xcdivision=True', '-Xinitializedcheck=False',
  '-Xauto_pickle=False', '-Xfreethreading_compatible=True',
  language: 'cython',
)
# Under -std=c11 GCC fuses no multiply and add unless told to. Register tiles need full unrolling.
add_project_arguments(
  cc.get_supported_arguments(
    '-ffp-contract=fast', '-fno-math-errno', '-fno-strict-aliasing',
    '--param=max-completely-peeled-insns=2000',
  ),
  language: 'c',
)

subdir('src/gqda')
