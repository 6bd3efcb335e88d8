# Finds the compiler and Python's headers, or sets `lack` to what is missing. Only what is tried here
# excuses the kernels: past this file, an error fails the install.

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  set(lack "the install found no working C++ compiler")
  return()
endif()
enable_language(CXX)

if(cxx_std_20 IN_LIST CMAKE_CXX_COMPILE_FEATURES)
  include(CheckCXXSourceCompiles)
  # Compilers took -std=c++20 for years before they had these.
  check_cxx_source_compiles([[
    #include <algorithm>
    #include <bit>
    #include <span>
    constinit float zero[1] = {};
    int main() { return std::bit_cast<int>(std::ranges::max(std::span(zero))); }
  ]] SPLITSERVE_HAS_CXX20)
endif()
if(NOT SPLITSERVE_HAS_CXX20)
  set(lack "${CMAKE_CXX_COMPILER}, version ${CMAKE_CXX_COMPILER_VERSION}, lacks parts of C++20")
  return()
endif()

find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  set(lack "the install found no headers for its Python")
endif()
