cmake_minimum_required(VERSION 3.22)
project(example LANGUAGES CXX)

find_package(respool 0.1 REQUIRED)

add_executable(example main.cpp)
target_link_libraries(example PRIVATE respool::respool)
