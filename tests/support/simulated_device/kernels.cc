// The device's kernels: Paddle's CPU kernels, run later on a stream's thread. SIM_KERNELS names
// them; as on real plug-ins, Paddle runs every other op on the host, between copies.
//
// With SIM_LAZY=1 the device is lazy, like Gaudi: kernels are only recorded until sim_launch hands
// them to an engine of their own. Paddle's streams and events do not see that engine, so only
// sim_wait, or a copy of memory that the kernels use, waits for them.
#include <map>
#include <sstream>

#include "device.h"
#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/core/custom_kernel.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_context.h"

namespace {

using phi::DenseTensor;

const bool lazy = Setting("SIM_LAZY", 0);

struct Graph {
  std::recursive_mutex mutex;
  std::vector<Work> recorded;
  std::vector<std::pair<const char*, size_t>> touched;
  C_Stream compute_stream = nullptr;
  C_Stream_st engine{Setting("SIM_LAUNCH_DELAY_US", 2000)};
};

Graph& graph() {
  static Graph& instance = *new Graph;
  return instance;
}

// One kernel call, with host tensors that look at the device's memory.
struct Call {
  phi::KernelContext context;
  std::map<const phi::TensorBase*, DenseTensor> views;
  std::vector<std::pair<DenseTensor*, void*>> outputs;
  std::vector<std::shared_ptr<phi::Allocation>> kept_alive;

  DenseTensor* View(const phi::TensorBase* base) {
    if (!base) return nullptr;
    const auto& tensor = *static_cast<const DenseTensor*>(base);
    DenseTensor& view = views[base];
    view = tensor;
    if (!tensor.has_allocation()) return &view;
    const auto& memory = tensor.Holder();
    if (memory->place() == phi::CPUPlace()) return &view;
    view = DenseTensor(
        std::make_shared<phi::Allocation>(memory->ptr(), memory->size(), phi::CPUPlace()),
        tensor.meta());
    if (lazy) {  // On a stream, by contrast, freed memory is reused at once, in the stream's order.
      kept_alive.push_back(memory);
      graph().touched.emplace_back(static_cast<const char*>(memory->ptr()), memory->size());
    }
    return &view;
  }

  void Run(const phi::Kernel& kernel) {
    kernel(&context);
    for (auto [view, target] : outputs) {  // Some kernels swap in memory of their own.
      if (!view->initialized() || view->data() == target) continue;
      std::memmove(target, view->data(), view->numel() * phi::SizeOf(view->dtype()));
    }
  }
};

// An attribute that is given as a tensor is read when the kernel is launched.
phi::Attribute Snapshot(const phi::Attribute& attribute, const phi::CustomContext& device,
                        Call* call) {
  auto to_host = [&](const phi::TensorRef& reference) {
    DenseTensor& copy = call->views[reference.Get()];
    phi::Copy(device, *reference.Get(), phi::CPUPlace(), /*blocking=*/true, &copy);
    return phi::TensorRef(&copy);
  };
  if (auto* one = paddle::get_if<phi::TensorRef>(&attribute)) return to_host(*one);
  if (auto* many = paddle::get_if<std::vector<phi::TensorRef>>(&attribute)) {
    std::vector<phi::TensorRef> copies;
    for (const auto& reference : *many) copies.push_back(to_host(reference));
    return copies;
  }
  return attribute;
}

void Launch(const phi::Kernel& kernel, phi::KernelContext* given) {
  const auto& device = given->GetDeviceContext<phi::CustomContext>();
  std::lock_guard<std::recursive_mutex> lock(graph().mutex);
  auto call = std::make_shared<Call>();
  phi::KernelContext& context = call->context;
  context.SetDeviceContext(phi::DeviceContextPool::Instance().Get(phi::CPUPlace()));
  for (size_t i = 0; i < given->AttrsSize(); ++i) {
    context.EmplaceBackAttr(Snapshot(given->AttrAt(i), device, call.get()));
  }
  for (size_t i = 0; i < given->InputsSize(); ++i) {
    context.EmplaceBackInputWithoutSetRange(call->View(given->MutableInputAt(i)));
  }
  for (size_t i = 0; i < given->OutputsSize(); ++i) {
    auto* output = given->MutableOutputAt<DenseTensor>(i);
    const bool is_used = output && output->dtype() != phi::DataType::UNDEFINED;
    void* target = is_used ? device.Alloc(output, output->dtype()) : nullptr;
    DenseTensor* view = call->View(output);
    context.EmplaceBackOutputWithoutSetRange(view);
    if (target) call->outputs.emplace_back(view, target);
  }
  for (size_t i = 0; i < kernel.args_def().input_defs().size(); ++i) {
    context.AssignInputRange(std::pair(given->InputRangeAt(i)), i);
  }
  for (size_t i = 0; i < kernel.args_def().output_defs().size(); ++i) {
    context.AssignOutputRange(std::pair(given->OutputRangeAt(i)), i);
  }
  graph().compute_stream = reinterpret_cast<C_Stream>(device.stream());
  Work work = [call, &kernel] { call->Run(kernel); };
  if (lazy) return graph().recorded.push_back(work);
  graph().compute_stream->Enqueue(work);
}

}  // namespace

extern "C" void sim_launch() {
  std::lock_guard<std::recursive_mutex> lock(graph().mutex);
  if (graph().recorded.empty()) return;
  graph().engine.Enqueue([point = graph().compute_stream->Tail()] { Await(point); });
  for (Work& work : graph().recorded) graph().engine.Enqueue(std::move(work));
  graph().recorded.clear();
}

extern "C" void sim_wait() {
  std::lock_guard<std::recursive_mutex> lock(graph().mutex);
  Await(graph().engine.Tail());
  if (graph().recorded.empty()) graph().touched.clear();
}

void FinishKernelsThatTouch(const void* start, size_t size) {
  if (!lazy) return;
  std::lock_guard<std::recursive_mutex> lock(graph().mutex);
  const char* begin = static_cast<const char*>(start);
  for (auto [other, other_size] : graph().touched) {
    if (begin < other + other_size && other < begin + size) return sim_launch(), sim_wait();
  }
}

void RegisterKernels(const char* device_type) {
  const phi::Backend backend = paddle::experimental::StringToBackend(device_type);
  const char* names = std::getenv("SIM_KERNELS");
  std::istringstream list(names ? names : "");
  for (std::string name; list >> name;) {
    for (const auto& [key, host_kernel] : phi::KernelFactory::Instance().SelectKernelMap(name)) {
      if (key.backend() != phi::Backend::CPU || key.layout() == phi::DataLayout::STRIDED) continue;
      phi::Kernel kernel([host = host_kernel](phi::KernelContext* given) { Launch(host, given); },
                         host_kernel.GetVariadicKernelFn<void*>());
      *kernel.mutable_args_def() = host_kernel.args_def();
      for (auto& input : kernel.mutable_args_def()->input_defs()) input.SetBackend(backend);
      for (auto& output : kernel.mutable_args_def()->output_defs()) output.SetBackend(backend);
      phi::CustomKernelMap::Instance().RegisterCustomKernel(
          name, {backend, key.layout(), key.dtype()}, kernel);
    }
  }
}
