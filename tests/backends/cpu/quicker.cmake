# Included in the project by building.py, to shorten the tests' own builds.
function(shorten_build)
  # An empty table takes the place of kernels that will not run.
  set(empty "${PROJECT_BINARY_DIR}/empty_table.cpp")
  file(CONFIGURE OUTPUT "${empty}" CONTENT "namespace splitserve { void* SPLITSERVE_KERNELS[1]; }\n")
  foreach(isa IN LISTS UNUSED_ISAS)
    if(TARGET kernels_${isa})
      set_target_properties(kernels_${isa} PROPERTIES SOURCES "${empty}")
    endif()
  endforeach()

  # Most of the time that the other files take goes to the same headers.
  set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_precompile_headers(_native PRIVATE
    <algorithm> <atomic> <cmath> <functional> <memory> <optional> <span> <stdexcept> <vector>)
endfunction()

cmake_language(DEFER CALL shorten_build)
