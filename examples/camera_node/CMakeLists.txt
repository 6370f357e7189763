cmake_minimum_required(VERSION 3.18)
project(camera_node CXX)
find_program(MODELKILN modelkiln REQUIRED)

# This runs at every build, since only modelkiln knows all that the library depends on.
# It leaves files that are up to date untouched, so the program is then not linked again.
add_custom_target(resnet18
  COMMAND ${MODELKILN} library ${PROJECT_SOURCE_DIR}/resnet18.onnx resnet18
          --preprocess "image=640x480 yuyv fit=crop mean=123.675,116.28,103.53 std=58.395,57.12,57.375"
  BYPRODUCTS libresnet18.a resnet18.h
  VERBATIM)

add_executable(classify classify.cc)
add_dependencies(classify resnet18)
target_include_directories(classify PRIVATE ${PROJECT_BINARY_DIR})
target_link_libraries(classify PRIVATE ${PROJECT_BINARY_DIR}/libresnet18.a m -pthread)
