# The optional GPU module. It holds the CUDA runtime, so running it needs only a driver.
option(ISOBIT_CUDA "Build the CUDA module if a CUDA compiler is found" ON)
set(ISOBIT_CUDA_ARCHITECTURES "75;80;90" CACHE STRING
    "Compute capabilities to compile for; the driver compiles for later ones from the last one's PTX")

if(ISOBIT_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(NOT ISOBIT_CUDA OR NOT CMAKE_CUDA_COMPILER)
  message(STATUS "Building without the CUDA module")
  return()
endif()
enable_language(CUDA)

add_library(isobit-cuda MODULE)
set_target_properties(isobit-cuda PROPERTIES
  CUDA_STANDARD 17 CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
target_include_directories(isobit-cuda PRIVATE include src)
# As for C, these come after the user's flags.
target_compile_options(isobit-cuda PRIVATE
  -fmad=false -ftz=false -prec-div=true -prec-sqrt=true -Xfatbin=-compress-all
  -Xcompiler=-Wall,-ffp-contract=off)
target_link_libraries(isobit-cuda PRIVATE ${CMAKE_DL_LIBS})
target_link_options(isobit-cuda PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)

set(portable_flags "")
foreach(capability ${ISOBIT_CUDA_ARCHITECTURES})
  list(APPEND portable_flags "-gencode=arch=compute_${capability},code=sm_${capability}")
endforeach()
list(GET ISOBIT_CUDA_ARCHITECTURES -1 newest)
list(APPEND portable_flags "-gencode=arch=compute_${newest},code=compute_${newest}")

# Files named *_sm90.cu use instructions that only Hopper has.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/backends/cuda/*.cu)
foreach(source ${sources})
  set(flags ${portable_flags})
  if(source MATCHES "_sm90\\.cu$")
    set(flags "-gencode=arch=compute_90a,code=sm_90a")
  endif()
  target_sources(isobit-cuda PRIVATE ${source})
  set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${flags}")
endforeach()
