# What `cmake --install` installs. No file names the prefix, so the tree can be moved.

include(CMakePackageConfigHelpers)

set(built "${SOFTHCA_CARGO_TARGET_DIR}/release")
set(staged "${PROJECT_BINARY_DIR}/staged")
set(soname libsofthca.so.1)
set(library ${soname}.${PROJECT_VERSION})

install(PROGRAMS "${built}/softhca" TYPE BIN)
install(FILES "${built}/libsofthca.so" TYPE LIB RENAME ${library})
install(FILES "${built}/libsofthca_preload.so" TYPE LIB)
install(DIRECTORY include/infiniband TYPE INCLUDE)
install(FILES LICENSE-APACHE LICENSE-MIT TYPE DOC)
install(DIRECTORY docs/ TYPE DOC)
install(DIRECTORY "${PROJECT_BINARY_DIR}/completions/" TYPE DATA PATTERN zsh EXCLUDE)
# Debian's zsh looks in vendor-completions under /usr, and in site-functions only under /usr/local.
foreach(folder site-functions vendor-completions)
  install(FILES "${PROJECT_BINARY_DIR}/completions/zsh/site-functions/_softhca"
    DESTINATION "${CMAKE_INSTALL_DATADIR}/zsh/${folder}")
endforeach()

file(MAKE_DIRECTORY "${staged}")
function(install_library_link name target)
  file(CREATE_LINK ${target} "${staged}/${name}" SYMBOLIC)
  install(FILES "${staged}/${name}" TYPE LIB)
endfunction()

install_library_link(${soname} ${library})
install_library_link(libsofthca.so ${soname})
# libibverbs adds its private ABI number to a driver's name. Its own provider folder differs from
# one distribution to the next, but every build goes on to try the loader's search path.
foreach(abi 34 57 59 64 65)
  install_library_link(libsofthca-rdmav${abi}.so ${soname})
endforeach()

# The prefix can change after configuring, so /usr's special case is decided when installing.
install(CODE "
  set(etc \"\${CMAKE_INSTALL_PREFIX}/etc\")
  if(etc STREQUAL /usr/etc)
    set(etc /etc)
  endif()
  file(INSTALL \"${PROJECT_SOURCE_DIR}/cmake/softhca.driver\" DESTINATION \"\${etc}/libibverbs.d\")
")

foreach(section 1 3 7)
  file(GLOB pages CONFIGURE_DEPENDS man/*.${section})
  install(FILES ${pages} DESTINATION "${CMAKE_INSTALL_MANDIR}/man${section}")
endforeach()

file(RELATIVE_PATH prefix_from_pkgconfig "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig" "${CMAKE_INSTALL_PREFIX}")
string(REGEX REPLACE "/$" "" prefix_from_pkgconfig "${prefix_from_pkgconfig}")
file(RELATIVE_PATH libdir_from_prefix "${CMAKE_INSTALL_PREFIX}" "${CMAKE_INSTALL_FULL_LIBDIR}")
file(RELATIVE_PATH includedir_from_prefix "${CMAKE_INSTALL_PREFIX}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file(cmake/softhca.pc.in "${staged}/softhca.pc" @ONLY)
install(FILES "${staged}/softhca.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/softhca")
configure_package_config_file(cmake/softhca-config.cmake.in "${staged}/softhca-config.cmake"
  INSTALL_DESTINATION "${package_dir}"
  PATH_VARS CMAKE_INSTALL_BINDIR CMAKE_INSTALL_LIBDIR CMAKE_INSTALL_INCLUDEDIR
  NO_SET_AND_CHECK_MACRO NO_CHECK_REQUIRED_COMPONENTS_MACRO)
write_basic_package_version_file("${staged}/softhca-config-version.cmake"
  COMPATIBILITY SameMajorVersion)
install(FILES "${staged}/softhca-config.cmake" "${staged}/softhca-config-version.cmake"
  DESTINATION "${package_dir}")
