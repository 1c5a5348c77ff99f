add_executable(canvas_probe probe.c)
target_link_libraries(canvas_probe PRIVATE fb_image)
set_target_properties(canvas_probe PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
