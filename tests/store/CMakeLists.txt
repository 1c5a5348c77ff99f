add_library(store_entries STATIC entries.c server.c)
target_include_directories(store_entries PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(store_entries PUBLIC fb_store PkgConfig::cmocka)

fb_test(store_folder SOURCES test_folder.c LINK store_entries)
fb_test(store_redis SOURCES test_redis.c LINK store_entries)

add_executable(time_store time_store.c)
target_link_libraries(time_store PRIVATE store_entries)
set_target_properties(time_store PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
