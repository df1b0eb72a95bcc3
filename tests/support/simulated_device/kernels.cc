// The device's kernels: Paddle's CPU kernels, run later on a stream's thread. SIM_KERNELS names
// them; as on real plug-ins, Paddle runs every other op on the host, between copies. With
// SIM_H100=1 they also come in 16 bits, and compute in float32 as CUDA's do.
//
// With SIM_LAZY=1 the device is lazy, like Gaudi: kernels are only recorded until sim_launch hands
// them to an engine of their own. Paddle's streams and events do not see that engine, so only
// sim_wait, or a copy of memory that the kernels use, waits for them.
#include <deque>
#include <map>
#include <set>
#include <sstream>

#include "device.h"
#include "kernels.h"
#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/core/custom_kernel.h"
#include "paddle/phi/kernels/cast_kernel.h"

namespace {

const bool lazy = Setting("SIM_LAZY", 0);

struct Graph {
  std::recursive_mutex mutex;
  std::vector<Work> recorded;
  std::vector<std::pair<const char*, size_t>> touched;
  C_Stream compute_stream = nullptr;
  std::map<std::string, int64_t> bytes_moved;  // by "name dtype"
  C_Stream_st engine{Setting("SIM_LAUNCH_DELAY_US", 2000)};
};

Graph& graph() {
  static Graph& instance = *new Graph;
  return instance;
}

struct DeviceKernel : StandIn {
  DataType dtype;
  bool widens;  // its 16-bit tensors are copied to and from float32 ones
};

bool IsNarrow(DataType dtype) { return dtype == DataType::FLOAT16 || dtype == DataType::BFLOAT16; }

// Of some operands, a gradient gets only the shape.
bool HasData(const DenseTensor& x) { return x.has_allocation() && x.Holder()->size() && x.numel(); }

// The kernels that CUDA lets take float32 beside 16 bits, and the input from which on they may.
size_t FirstMixedInput(const std::string& name) {
  static const std::map<std::string, size_t> first{
      {"layer_norm", 1}, {"layer_norm_grad", 1}, {"flash_attn_grad", 4}, {"flash_attn_v3_grad", 4},
      {"flashmask_attention_grad", 5}, {"flashmask_attention_v2_grad", 4},
      {"memory_efficient_attention_grad", 7}, {"fused_rms_norm_ext_grad", 2}, {"rms_norm_grad", 2}};
  return first.count(name) ? first.at(name) : SIZE_MAX;
}

template <typename Narrow>
void Convert(DenseTensor* narrow, DenseTensor* wide, bool widens) {
  if (widens) std::copy_n(narrow->data<Narrow>(), narrow->numel(), wide->data<float>());
  if (widens) return;
  std::transform(wide->data<float>(), wide->data<float>() + narrow->numel(), narrow->data<Narrow>(),
                 [](float x) { return Narrow(x); });
}

// Paddle's own conversion cuts the bits off, where CUDA rounds to the nearest.
void Round(DenseTensor* wide) {
  auto* bits = static_cast<uint32_t*>(wide->data());
  for (uint32_t* x = bits; x < bits + wide->numel(); ++x) {
    if ((*x & 0x7FFFFFFF) <= 0x7F800000) *x = (*x + 0x7FFF + (*x >> 16 & 1)) & 0xFFFF0000;
  }
}

void Convert(DenseTensor* narrow, DenseTensor* wide, bool widens) {
  if (narrow->dtype() == DataType::FLOAT16) return Convert<phi::float16>(narrow, wide, widens);
  if (!widens) Round(wide);
  Convert<phi::bfloat16>(narrow, wide, widens);
}

// From float32. To 16 bits it only copies, since it runs widened, and so its result is rounded.
void Cast(const phi::CPUContext& host, const DenseTensor& x, DataType dtype, DenseTensor* y) {
  *y = phi::Cast<float>(host, x, IsNarrow(dtype) ? DataType::FLOAT32 : dtype);
}

// One kernel call, with host tensors that look at the device's memory.
struct Call {
  phi::KernelContext context;
  std::map<const phi::TensorBase*, DenseTensor> views;
  std::map<DenseTensor*, DenseTensor> widened;  // by the view
  std::vector<std::pair<DenseTensor*, DenseTensor>> outputs;  // the kernel's, and its place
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

  DenseTensor* ForKernel(DenseTensor* view, bool widens) {
    if (!view || !widens || !IsNarrow(view->dtype())) return view;
    DenseTensor& wide = widened[view] = DenseTensor();
    const phi::DenseTensorMeta meta(DataType::FLOAT32, view->dims());
    wide.set_meta(meta);
    return &wide;
  }

  void Run(const phi::Kernel& kernel) {
    for (auto& [view, wide] : widened) {
      if (!HasData(*view) && view->numel()) continue;
      context.GetDeviceContext<phi::CPUContext>().Alloc<float>(&wide);
      if (view->numel()) Convert(view, &wide, true);
    }
    kernel(&context);
    for (auto& [result, target] : outputs) {  // Some kernels swap in memory of their own.
      if (!result->initialized() || !target.numel() || result->data() == target.data()) continue;
      Require(result->numel() == target.numel(), "a kernel has changed the size of its result");
      if (IsNarrow(target.dtype()) && result->dtype() == DataType::FLOAT32) {
        Convert(&target, result, false);
      } else {
        std::memmove(target.data(), result->data(), result->numel() * phi::SizeOf(result->dtype()));
      }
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

void CheckInput(const DeviceKernel& own, const DenseTensor& input, size_t position) {
  const bool is_mixed = input.dtype() != own.dtype && position < FirstMixedInput(own.name) &&
                        (IsNarrow(input.dtype()) || input.dtype() == DataType::FLOAT32);
  const bool is_master_sum = own.name == "add" && position && own.dtype == DataType::FLOAT32;
  Require(!own.widens || !is_mixed || is_master_sum, own.name + " has operands of two types");
  Require(int(position) != own.host_input || input.place() == phi::CPUPlace(),
          "the seed is not on the host, where CUDA would read it");
}

// Some kernels, such as `arange` and `slice`, size their own result from numbers on the host. A
// trial on blank operands finds that size.
void SizeByTrial(const DeviceKernel& own, phi::KernelContext trial, phi::KernelContext* given) {
  std::deque<DenseTensor> blanks;
  for (size_t i = 0; i < given->InputsSize(); ++i) {
    const auto& input = given->InputAt<DenseTensor>(i);
    DenseTensor* blank = &blanks.emplace_back();
    const bool is_wide = own.widens && IsNarrow(input.dtype());
    trial.GetDeviceContext<phi::CPUContext>().Alloc(&blank->Resize(input.dims()),
                                                    is_wide ? DataType::FLOAT32 : input.dtype());
    trial.EmplaceBackInput(blank);
  }
  DenseTensor* result = given->MutableOutputAt<DenseTensor>(0);
  trial.EmplaceBackOutput(&blanks.emplace_back());
  blanks.back().Resize(result->dims());
  own.kernel(&trial);
  result->Resize(blanks.back().dims());
}

void Launch(const DeviceKernel& own, phi::KernelContext* given) {
  const phi::Kernel& kernel = own.kernel;
  const auto& device = given->GetDeviceContext<phi::CustomContext>();
  std::lock_guard<std::recursive_mutex> lock(graph().mutex);
  auto call = std::make_shared<Call>();
  phi::KernelContext& context = call->context;
  context.SetDeviceContext(phi::DeviceContextPool::Instance().Get(phi::CPUPlace()));
  int64_t& moved = graph().bytes_moved[own.name + " " + phi::DataTypeToString(own.dtype)];
  if (own.describe) own.describe(given);
  auto take = [&](const phi::TensorBase* tensor) {
    DenseTensor* view = call->View(tensor);
    if (view && HasData(*view)) moved += view->numel() * phi::SizeOf(view->dtype());
    return view;
  };
  for (size_t i = 0; i < given->AttrsSize(); ++i) {
    context.EmplaceBackAttr(Snapshot(given->AttrAt(i), device, call.get()));
  }
  if (own.name == "arange" || own.name == "slice" || own.name == "strided_slice") {
    SizeByTrial(own, context, given);
  }
  for (size_t i = 0; i < given->InputsSize(); ++i) {
    const auto* input = static_cast<const DenseTensor*>(given->MutableInputAt(i));
    if (input && HasData(*input)) CheckInput(own, *input, i);
    context.EmplaceBackInputWithoutSetRange(call->ForKernel(take(input), own.widens));
  }
  for (size_t i = 0; i < given->OutputsSize(); ++i) {
    auto* output = given->MutableOutputAt<DenseTensor>(i);
    if (output && int(i) == own.host_output) {
      std::fill_n(device.HostAlloc<int64_t>(&output->Resize({2})), 2, 0);
    } else if (output && output->dtype() != DataType::UNDEFINED && output->numel() >= 0) {
      device.Alloc(output, output->dtype());
    }
    DenseTensor *view = take(output), *result = call->ForKernel(view, own.widens);
    context.EmplaceBackOutputWithoutSetRange(result);
    if (view && view->initialized()) call->outputs.emplace_back(result, *view);
  }
  for (size_t i = 0; i < kernel.args_def().input_defs().size(); ++i) {
    context.AssignInputRange(std::pair(given->InputRangeAt(i)), i);
  }
  for (size_t i = 0; i < kernel.args_def().output_defs().size(); ++i) {
    context.AssignOutputRange(std::pair(given->OutputRangeAt(i)), i);
  }
  graph().compute_stream = reinterpret_cast<C_Stream>(device.stream());
  Work work = [call, &own] {
    try {
      call->Run(own.kernel);
    } catch (const std::exception& error) {  // This thread's stack would not show which it was.
      Require(false, own.name + " has failed: " + error.what());
    }
  };
  if (lazy) return graph().recorded.push_back(work);
  graph().compute_stream->Enqueue(work);
}

void Register(phi::Backend backend, const DeviceKernel& given) {
  const auto& own = *new DeviceKernel(given);
  const phi::KernelFn launch = [&own](phi::KernelContext* context) { Launch(own, context); };
  void* entry = EagerEntry(own.kernel.args_def(), launch);
  if (!entry) return;
  phi::Kernel kernel(launch, entry);
  auto& arguments = *kernel.mutable_args_def() = own.kernel.args_def();
  for (auto* list : {&arguments.input_defs(), &arguments.output_defs()}) {
    for (auto& each : *list) {
      if (each.backend != phi::Backend::ALL_BACKEND) each.SetBackend(backend);
      if (own.widens && each.dtype == DataType::FLOAT32) each.SetDataType(own.dtype);
    }
  }
  if (own.host_input >= 0) kernel.InputAt(own.host_input).SetBackend(phi::Backend::ALL_BACKEND);
  if (own.name == "full_with_tensor") kernel.InputAt(0).SetBackend(phi::Backend::CPU);
  phi::CustomKernelMap::Instance().RegisterCustomKernel(
      own.name, {backend, phi::DataLayout::ALL_LAYOUT, own.dtype}, kernel);
}

// Those that only make or move elements work in their own type.
bool Computes(const std::string& name) {
  static const std::set<std::string> others{"assign", "assign_raw", "cast", "contiguous", "fill", "full",
                                            "full_like", "full_with_tensor", "reshape", "strided_copy"};
  return !others.count(name);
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

// Lines of a kernel's name, its dtype, and the bytes that it has read and written since last asked.
extern "C" const char* sim_take_traffic() {
  static std::string text;
  std::lock_guard<std::recursive_mutex> lock(graph().mutex);
  text.clear();
  for (auto& [kernel, bytes] : graph().bytes_moved) text += kernel + " " + std::to_string(bytes) + "\n";
  graph().bytes_moved.clear();
  return text.c_str();
}

void RegisterKernels(const char* device_type) {
  const phi::Backend backend = paddle::experimental::StringToBackend(device_type);
  const bool is_h100 = Setting("SIM_H100", 0);
  const char* names = std::getenv("SIM_KERNELS");
  std::istringstream list(names ? names : "");
  for (std::string name; list >> name;) {
    for (const auto& [key, kernel] : phi::KernelFactory::Instance().SelectKernelMap(name)) {
      if (key.backend() != phi::Backend::CPU || key.layout() == phi::DataLayout::STRIDED) continue;
      const bool widens = is_h100 && Computes(name), is_wide = key.dtype() == DataType::FLOAT32;
      if (widens && IsNarrow(key.dtype())) continue;
      const bool is_mixed = is_h100 && is_wide && (name == "add" || name == "cast");
      Register(backend, {{name, name == "cast" && is_mixed ? HostKernel<Cast>() : kernel},
                         key.dtype(), is_mixed});
      if (!widens || !is_wide) continue;
      for (DataType dtype : {DataType::FLOAT16, DataType::BFLOAT16}) {
        Register(backend, {{name, kernel}, dtype, true});
      }
    }
  }
  if (!is_h100) return;
  for (const auto& group : {AttentionKernels(), FusedKernels()}) {
    for (const StandIn& each : group) {
      for (DataType dtype : each.dtypes) Register(backend, {each, dtype, true});
    }
  }
}
