# The optional module through which ranks reach each other. Only it is linked against MPI.
option(ISOBIT_MPI "Build the MPI module if MPI is found" ON)

if(ISOBIT_MPI)
  find_package(MPI QUIET COMPONENTS C)
endif()
if(NOT ISOBIT_MPI OR NOT MPI_C_FOUND)
  message(STATUS "Building without the MPI module")
  return()
endif()

add_library(isobit-mpi MODULE src/ranks/mpi/module.c)
target_include_directories(isobit-mpi PRIVATE include src)
target_link_libraries(isobit-mpi PRIVATE MPI::MPI_C Threads::Threads)
add_dependencies(command isobit-mpi)
