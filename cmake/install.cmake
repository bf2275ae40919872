# What `cmake --install` writes, and the part of it that goes into a wheel.
if(SKBUILD)
  set(CMAKE_INSTALL_LIBDIR lib) # where the Python package looks, on every distribution
endif()
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# The installed command finds the modules through this path.
file(RELATIVE_PATH libraries_from_command ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(command PROPERTIES INSTALL_RPATH "$ORIGIN/${libraries_from_command}")

install(DIRECTORY include/isobit TYPE INCLUDE)
install(TARGETS command)
install(TARGETS shared EXPORT isobit INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
foreach(module isobit-cuda isobit-mpi)
  if(TARGET ${module})
    install(TARGETS ${module} DESTINATION ${CMAKE_INSTALL_LIBDIR})
  endif()
endforeach()
if(SKBUILD)
  install(FILES python/_isobit_command.py DESTINATION ${SKBUILD_PLATLIB_DIR})
  return() # A wheel cannot hold the links of a versioned library, and needs no static one.
endif()

# Before 1.0, each minor version may change the ABI.
set_target_properties(shared PROPERTIES
  EXPORT_NAME isobit VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
set_target_properties(isobit PROPERTIES EXPORT_NAME static)
set(static_flags ${LIBRARIES_LDFLAGS} -lcsv -pthread -lm -ldl)
target_link_libraries(isobit INTERFACE "$<INSTALL_INTERFACE:${static_flags}>")
install(TARGETS isobit EXPORT isobit INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/isobit)
install(EXPORT isobit NAMESPACE isobit:: FILE isobit-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(isobit-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/isobit-config-version.cmake DESTINATION ${package_folder})

# Its paths start from the file's own place, so they hold under any --prefix.
file(RELATIVE_PATH headers_from_libraries ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(JOIN static_flags " " static_flags)
configure_file(cmake/isobit.pc.in isobit.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/isobit.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
