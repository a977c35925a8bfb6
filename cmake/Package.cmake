# The Debian package that `cpack -G DEB` makes.

set(CPACK_GENERATOR DEB)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_PACKAGE_CONTACT "The softhca maintainers")
set(CPACK_PACKAGE_DESCRIPTION
"softhca lets unmodified RDMA programs run with no RDMA hardware, no kernel
module and no privileges. This package holds the softhca command, the provider
that libibverbs loads, and the header and manual of the direct verbs.")

# Under /usr whatever prefix was configured. DESTDIR lets the driver file reach /etc.
set(CPACK_SET_DESTDIR ON)
set(CPACK_INSTALL_PREFIX /usr)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION net)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# The provider looks libibverbs' private symbols up as it loads, which dpkg-shlibdeps cannot see.
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libibverbs1 (>= 36)")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libibverbs-dev, ibverbs-utils, perftest")
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA
  "${PROJECT_SOURCE_DIR}/cmake/debian/conffiles"
  "${PROJECT_SOURCE_DIR}/cmake/debian/shlibs"
  "${PROJECT_SOURCE_DIR}/cmake/debian/triggers")

include(CPack)
