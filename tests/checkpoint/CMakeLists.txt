fb_test(checkpoint SOURCES test_checkpoint.c LINK fb_checkpoint)
fb_test(config SOURCES test_config.c LINK fb_checkpoint)

add_executable(hub_driver hub_driver.c)
target_link_libraries(hub_driver PRIVATE fb_checkpoint)
set_target_properties(hub_driver PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
