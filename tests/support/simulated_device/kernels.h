// What the files that launch and define kernels share.
#pragma once

#include <string>
#include <vector>

#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_registry.h"

using phi::DataType;
using phi::DenseTensor;
using Optional = paddle::optional<DenseTensor>;

// A float32 kernel for the host, which the device offers under one of CUDA's names.
struct StandIn {
  std::string name;
  phi::Kernel kernel;
  std::vector<DataType> dtypes;  // those that CUDA has
  int host_input = -1, host_output = -1;  // the seed, which CUDA keeps on the host
  void (*describe)(phi::KernelContext*) = nullptr;  // sets what Paddle infers wrongly of the results
};

template <auto function>
phi::Kernel HostKernel() {
  phi::Kernel kernel(&phi::KernelImpl<decltype(function), function>::Compute, nullptr);
  const phi::KernelKey key(phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, DataType::FLOAT32);
  phi::KernelArgsParseFunctor<decltype(function)>::Parse(key, kernel.mutable_args_def());
  return kernel;
}

inline void Require(bool condition, const std::string& complaint) {
  if (!condition) throw std::runtime_error("sim: " + complaint);
}

// attention.cc and fused.cc
std::vector<StandIn> AttentionKernels();
std::vector<StandIn> FusedKernels();

// eager_calls.cc: what eager mode calls, with a kernel's own arguments. Null if they are unusual.
void* EagerEntry(const phi::KernelArgsDef& arguments, phi::KernelFn launch);
