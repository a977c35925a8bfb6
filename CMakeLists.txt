# Builds softhca with Cargo, and installs it as a C library with its command. See docs/install.md.

cmake_minimum_required(VERSION 3.16)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS Cargo.toml)
file(STRINGS Cargo.toml version REGEX "^version = \"" LIMIT_COUNT 1)
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")

project(softhca VERSION ${version} DESCRIPTION "RDMA device in user space, for libibverbs" LANGUAGES C)

include(GNUInstallDirs)

find_program(CARGO cargo HINTS "$ENV{CARGO_HOME}/bin" "$ENV{HOME}/.cargo/bin")
if(NOT CARGO)
  message(FATAL_ERROR "cargo was not found. Get Rust from https://rustup.rs")
endif()
find_library(IBVERBS_LIBRARY ibverbs)
if(NOT IBVERBS_LIBRARY)
  message(FATAL_ERROR "libibverbs was not found. Install libibverbs-dev, or rdma-core-devel")
endif()

set(SOFTHCA_CARGO_TARGET_DIR "${PROJECT_BINARY_DIR}/cargo" CACHE PATH "Where Cargo builds")

# The command looks for its libraries relative to itself, so that the tree can move.
file(RELATIVE_PATH libdir_from_command "${CMAKE_INSTALL_FULL_BINDIR}/.." "${CMAKE_INSTALL_FULL_LIBDIR}")

add_custom_target(cargo-build ALL
  COMMAND "${CMAKE_COMMAND}" -E env "SOFTHCA_LIBDIR=${libdir_from_command}"
          "${CARGO}" build --release --locked --target-dir "${SOFTHCA_CARGO_TARGET_DIR}"
  COMMAND cmake/completions "${SOFTHCA_CARGO_TARGET_DIR}/release/softhca" "${PROJECT_BINARY_DIR}/completions"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  USES_TERMINAL VERBATIM)

include(cmake/Install.cmake)
include(cmake/Package.cmake)
