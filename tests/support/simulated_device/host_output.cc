// A stand-in for CUDA's fused_dropout_add, without the dropout. Like that kernel and fused
// attention, it leaves its seed on the host, and its gradient reads that through a host pointer.
#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/core/kernel_registry.h"
#include "paddle/phi/core/tensor_utils.h"

namespace {

using phi::DenseTensor;

template <typename T, typename Context>
void Forward(const Context& device, const DenseTensor& x, const DenseTensor& y,
             const paddle::optional<DenseTensor>&, const phi::Scalar&, bool, const std::string&,
             int, bool, DenseTensor* out, DenseTensor* seed) {
  T* sum = device.template Alloc<T>(out);
  device.Wait();
  for (int64_t i = 0; i < x.numel(); ++i) sum[i] = x.data<T>()[i] + y.data<T>()[i];
  seed->Resize({2});
  device.template HostAlloc<int64_t>(seed)[0] = 42;
}

template <typename T, typename Context>
void Backward(const Context& device, const DenseTensor& seed, const DenseTensor& out_grad,
              const phi::Scalar&, bool, const std::string&, bool, DenseTensor* x_grad,
              DenseTensor* y_grad) {
  if (seed.place() != phi::CPUPlace() || seed.data<int64_t>()[0] != 42) {
    throw std::runtime_error("the seed is not on the host, where CUDA would read it");
  }
  for (DenseTensor* grad : {x_grad, y_grad}) {
    if (grad) phi::Copy(device, out_grad, device.GetPlace(), /*blocking=*/true, grad);
  }
}

}  // namespace

PD_REGISTER_PLUGIN_KERNEL(fused_dropout_add, sim, ALL_LAYOUT, Forward, float) {
  kernel->OutputAt(1).SetDataType(phi::DataType::INT64);
}
PD_REGISTER_PLUGIN_KERNEL(fused_dropout_add_grad, sim, ALL_LAYOUT, Backward, float) {
  kernel->InputAt(0).SetBackend(phi::Backend::ALL_BACKEND);
}
