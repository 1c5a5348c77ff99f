fb_component(backend SOURCES gpu_present.c LINK fb_base)

if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/cpu/CMakeLists.txt)
  add_subdirectory(cpu)
  target_link_libraries(fb_backend PUBLIC fb_cpu)
endif()

if(FINBACK_CUDA)
  add_subdirectory(cuda)
  target_link_libraries(fb_backend PUBLIC fb_cuda)
else()
  target_sources(fb_backend PRIVATE without_cuda.c)
endif()

add_subdirectory(fixture)
