project(
  'cysinga',
  'c',
  'cython',
  meson_version: '>=1.2',
  default_options: ['buildtype=release', 'c_std=gnu11', 'warning_level=1'],
)

py = import('python').find_installation(pure: false)
cc = meson.get_compiler('c')
root = include_directories('.')
if cc.get_argument_syntax() != 'gcc'
  error('The kernels need GCC or Clang. On Windows, install a wheel, or build with MinGW-w64.')
endif

is_windows = host_machine.system() == 'windows'
if is_windows
  # GCC spills wide vectors with aligned moves to a stack that it aligns to only 16 bytes there.
  if cc.get_id() == 'gcc'
    add_project_arguments('-Wa,-muse-unaligned-vector-move', language: 'c')
  endif
  add_project_link_arguments('-static', language: 'c') # no DLL of MinGW's is needed
  libraries = []
else
  libraries = [cc.find_library('m', required: false), dependency('threads'), dependency('dl')]
endif

# Integer tensors wrap on overflow. The two -fno flags change no result: they let loops with
# comparisons and square roots be vectorised.
add_project_arguments(
  '-fwrapv', '-fno-strict-aliasing', '-fno-math-errno', '-fno-trapping-math', '-ffp-contract=fast',
  language: 'c',
)

checks = get_option('bounds_checks') ? 'True' : 'False'
add_project_arguments(
  '-I', meson.project_source_root(),
  '-X', 'language_level=3,cdivision=True,boundscheck=@0@,initializedcheck=@0@'.format(checks),
  language: 'cython',
)

# The SIMD kernels, once for each instruction set.
variants = {'baseline': ['-DCS_VECTOR_BYTES=16']}
if host_machine.cpu_family() == 'x86_64'
  avx2 = ['-mavx2', '-mfma', '-mno-avx256-split-unaligned-load', '-mno-avx256-split-unaligned-store']
  avx2 = cc.get_supported_arguments(avx2)
  variants += {
    'avx2': avx2 + ['-DCS_VECTOR_BYTES=32'],
    'avx512': avx2 + [
      '-mavx512f', '-mavx512dq', '-mavx512bw', '-mavx512vl', '-mprefer-vector-width=512',
      '-DCS_VECTOR_BYTES=64',
    ],
  }
  if get_option('wide_variant')
    variants += {'wide': avx2 + ['-DCS_VECTOR_BYTES=64', '-Wno-psabi']}
  endif
elif host_machine.cpu_family() == 'aarch64'
  variants += {'dotprod': variants['baseline'] + ['-march=armv8.2-a+dotprod', '-DCS_DOTPROD']}
endif

dtypes = custom_target(
  input: ['tools/generate_dtypes.py', 'cysinga/_dtypes.py'],
  output: 'cs_dtypes.h',
  command: [py, '@INPUT@', '@OUTPUT@'],
)
rows = custom_target(
  input: [
    'tools/generate_loops.py', 'cysinga/_dtypes.py', 'cysinga/_ops/row.py', 'cysinga/_ops/table.py',
  ],
  output: 'rows.c',
  command: [py, '@INPUT@', '@OUTPUT@'],
)
float_sources = [rows]
foreach name : [
  'casts', 'conv', 'conv_depthwise', 'conv_direct', 'conv_packing', 'gemm', 'gemm_packing',
  'gemm_tiles', 'matmul', 'quantized', 'reduce_integers', 'transpose', 'variant', 'winograd',
  'winograd_products', 'winograd_transforms',
]
  float_sources += files('cysinga/_backends/cpu/simd' / name + '.c')
endforeach
real_sources = []
foreach name : [
  'attention', 'batch_norm', 'cached_attention', 'embedding', 'layer_norm', 'lrn', 'pooling',
  'random', 'recurrence', 'reduce_reals', 'resample', 'softmax', 'update',
]
  real_sources += files('cysinga/_backends/cpu/simd' / name + '.c')
endforeach

# One expression serves every dtype, so for some it has parts that do nothing.
generic_code = cc.get_supported_arguments('-Wno-tautological-compare', '-Wno-unused-variable')
simd = []
foreach variant, flags : variants
  foreach precision, part : {
    'float': [float_sources + real_sources, []],
    'double': [real_sources, ['-DCS_DOUBLE']],
  }
    simd += static_library(
      variant + '_' + precision,
      part[0] + [dtypes],
      c_args: flags + part[1] + ['-DCS_VARIANT=' + variant] + generic_code,
      include_directories: root,
      gnu_symbol_visibility: 'hidden',
      pic: true,
    )
  endforeach
endforeach

system = declare_dependency(
  link_with: static_library(
    'system',
    'cysinga/_backends/cpu/system_' + (is_windows ? 'windows.c' : 'posix.c'),
    gnu_symbol_visibility: 'hidden',
    pic: true,
  ),
  dependencies: libraries,
)

pool = declare_dependency(
  sources: [
    'cysinga/_backends/cpu/followers.c', 'cysinga/_backends/cpu/pool.c',
    'cysinga/_backends/cpu/variants.c',
  ],
  compile_args: 'wide' in variants ? ['-DCS_HAS_WIDE'] : [],
  link_with: simd,
)

foreach folder, modules : {
  'cysinga': ['_core'],
  'cysinga/_engine': ['autograd', 'op', 'pytree'],
  'cysinga/_backends/cpu': [
    'allocator', 'blas_threads', 'ctc', 'device', 'grid_sample', 'im2col', 'lapack', 'loops',
    'matmul', 'program', 'reduce', 'runtime', 'select', 'sequences', 'strided',
  ],
  'cysinga/_backends/cuda': ['bridge'],
  'cysinga/_graph': ['guards', 'recording'],
  'cysinga/_distributed': ['exit_hook'],
  'cysinga/_ops': ['elementwise', 'host', 'shapes'],
  'cysinga/data': ['_warp'],
  'cysinga/layer': ['_mode'],
}
  foreach module : modules
    py.extension_module(
      module,
      folder / module + '.pyx',
      # Cython's temporaries drop the const of arrays within structs.
      c_args: cc.get_supported_arguments('-Wno-discarded-qualifiers'),
      dependencies: [system, declare_dependency(sources: dtypes)] + (module == 'runtime' ? [pool] : []),
      include_directories: root,
      install: true,
      subdir: folder,
    )
  endforeach
endforeach

not_shipped = ['_backends/cpu/simd', '__pycache__']
foreach package : [
  '_backends', '_backends/cpu', '_backends/cuda', '_backends/cuda/kernels', '_cli', '_cli/tasks',
  '_distributed', '_engine', '_graph', '_io', '_model', '_ops', '_pretrained', '_tabular', '_torch',
  '_torch/aten', '_utils', '_utils/system', 'data', 'layer', 'loss', 'onnx', 'onnx/_export',
  'onnx/_operators', 'opt',
]
  not_shipped += package / '__pycache__'
endforeach
install_subdir(
  'cysinga',
  install_dir: py.get_install_dir(),
  exclude_directories: not_shipped,
  install_tag: 'python-runtime',
)
