# Builds the examples against an installed softhca, as your own project would:
#   cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=PREFIX
#   cmake --build build/examples
#   ctest --test-dir build/examples --verbose

cmake_minimum_required(VERSION 3.16)
project(softhca-examples C)

find_package(softhca REQUIRED)
enable_testing()

foreach(example write_notify semantics timestamps ru_pingpong ru_rma)
  add_executable(${example} ${example}.c endpoint.c)
  target_link_libraries(${example} PRIVATE softhca::softhca)
  add_test(NAME ${example} COMMAND softhca::cli run -- $<TARGET_FILE:${example}>)
  set_tests_properties(${example} PROPERTIES TIMEOUT 60)
endforeach()

target_sources(ru_pingpong PRIVATE ru_endpoint.c)
target_sources(ru_rma PRIVATE ru_endpoint.c)
