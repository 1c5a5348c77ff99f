set(operations
  attention.c backend.c compressor.c device.c entries.c exchange.c experts.c indexer.c paths.c products.c
  paging.c ranks.c rowwise.c sample.c vision.c weights.c)
set(products kernels/accumulate.c kernels/multiply.c)
set(kernels ${products} kernels/rows.c)

# Compiles SOURCES once more, for one instruction set, into `library`.
function(fb_cpu_path library path)
  cmake_parse_arguments(ARG "" "" "SOURCES;FLAGS" ${ARGN})
  add_library(${library}_${path} OBJECT ${ARG_SOURCES})
  target_compile_definitions(${library}_${path} PRIVATE FB_CPU_PATH=${path})
  target_compile_options(${library}_${path} PRIVATE
    -O3 -fno-math-errno -fno-trapping-math -fvisibility=hidden ${ARG_FLAGS})
  target_sources(${library} PRIVATE $<TARGET_OBJECTS:${library}_${path}>)
endfunction()

fb_component(cpu SOURCES ${operations} LINK fb_base m)
fb_cpu_path(fb_cpu portable SOURCES ${kernels})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  fb_cpu_path(fb_cpu avx2 SOURCES ${kernels} FLAGS ${avx2})
  fb_cpu_path(fb_cpu avx512 SOURCES ${kernels} FLAGS ${avx512})
  fb_cpu_path(fb_cpu avx512bf16 SOURCES ${products} FLAGS ${avx512} -mavx512bf16)
  fb_cpu_path(fb_cpu amx SOURCES kernels/multiply_amx.c
    FLAGS ${avx512} -mavx512bf16 -mamx-tile -mamx-bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  fb_cpu_path(fb_cpu neon SOURCES ${kernels} FLAGS -DFB_CPU_NEON)
endif()

# The same sources with no rounding, for the plain goldens. It is a shared library that exports only
# fb_cpu_plain_open, so that a test can link both back ends.
if(FINBACK_TESTS)
  add_library(fb_cpu_plain SHARED EXCLUDE_FROM_ALL ${operations})
  target_compile_options(fb_cpu_plain PRIVATE -DFB_CPU_PLAIN -fvisibility=hidden)
  target_link_libraries(fb_cpu_plain PRIVATE fb_base m)
  target_link_options(fb_cpu_plain PRIVATE LINKER:--exclude-libs,ALL)
  fb_cpu_path(fb_cpu_plain portable SOURCES ${kernels} FLAGS -DFB_CPU_PLAIN)
  set_target_properties(fb_cpu_plain_portable PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
