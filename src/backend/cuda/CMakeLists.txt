find_package(CUDAToolkit 12.8 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cu)
add_library(fb_cuda STATIC ${sources})
target_link_libraries(fb_cuda PUBLIC fb_checkpoint CUDA::cudart_static ${CMAKE_DL_LIBS})
set_target_properties(fb_cuda PROPERTIES CUDA_STANDARD 17)

# Without contraction, a formula rounds the same way in every kernel that it is inlined in.
target_compile_options(fb_cuda PRIVATE
  -gencode=arch=compute_90a,code=sm_90a --fmad=false --expt-relaxed-constexpr
  --Werror=all-warnings -Xptxas=--warn-on-spills -Xcompiler=-Wall,-Wextra,-Werror)
