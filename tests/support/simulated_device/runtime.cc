// The plug-in's entry point: devices, memory, streams and events.
#include <atomic>
#include <string>
#include <vector>

#include "device.h"

// An executor's collector queries an event on a thread of its own, while the next run records it.
struct C_Event_st {
  void Record(std::shared_future<void> tail) {
    std::lock_guard<std::mutex> lock(mutex);
    point = std::move(tail);
  }

  std::shared_future<void> Point() {
    std::lock_guard<std::mutex> lock(mutex);
    return point;
  }

 private:
  std::mutex mutex;
  std::shared_future<void> point;
};

namespace {

constexpr size_t kMemoryBytes = size_t{1} << 30;
thread_local int current_device = 0;

// The calls that hold up the host until the device has caught up.
std::atomic<int> waits{0};
std::atomic<int> uploads{0};
// An executor's run ends with such a call on a plug-in, but not on CUDA. A test can leave it out.
thread_local bool skips_waits = false;
// Paddle has pinned memory for CUDA, but not for plug-ins. A test can say that a copy's is.
thread_local bool is_pinned = false;

size_t DeviceCount() { return Setting("SIM_DEVICE_COUNT", 4); }

C_Status Query(const std::shared_future<void>& point) {
  using namespace std::chrono_literals;
  return !point.valid() || point.wait_for(0s) == std::future_status::ready ? C_SUCCESS : C_FAILED;
}

// Paddle destroys some streams while it exits, so they are never freed.
std::mutex streams_mutex;
auto& streams = *new std::vector<C_Stream>;

C_Status Allocate(C_Device, void** pointer, size_t size) {
  if (posix_memalign(pointer, 256, size) != 0) return C_FAILED;
  std::memset(*pointer, 0xFF, size);  // Floats that nothing has written yet are NaN.
  return C_SUCCESS;
}

C_Status SynchronizeDevice(C_Device) {
  ++waits;
  std::lock_guard<std::mutex> lock(streams_mutex);
  for (C_Stream stream : streams) Await(stream->Tail());
  return C_SUCCESS;
}

// Waits for no stream: that is the caller's job.
C_Status Copy(C_Device, void* target, const void* source, size_t size) {
  ++waits;
  FinishKernelsThatTouch(source, size);
  FinishKernelsThatTouch(target, size);
  std::memmove(target, source, size);
  return C_SUCCESS;
}

C_Status CopyOnStream(C_Device, C_Stream stream, void* target, const void* source, size_t size) {
  FinishKernelsThatTouch(source, size);
  FinishKernelsThatTouch(target, size);
  stream->Enqueue([=] { std::memmove(target, source, size); });
  return C_SUCCESS;
}

void FillDevices(C_DeviceInterface* api) {
  api->set_device = [](C_Device device) { return current_device = device->id, C_SUCCESS; };
  api->get_device = [](C_Device device) { return device->id = current_device, C_SUCCESS; };
  api->get_device_count = [](size_t* count) { return *count = DeviceCount(), C_SUCCESS; };
  api->get_device_list = [](size_t* devices) {
    for (size_t index = 0; index < DeviceCount(); ++index) devices[index] = index;
    return C_SUCCESS;
  };
  api->is_float16_supported = [](C_Device, bool* answer) { return *answer = true, C_SUCCESS; };
  api->is_bfloat16_supported = [](C_Device, bool* answer) {
    return *answer = Setting("SIM_H100", 0), C_SUCCESS;
  };
  api->synchronize_device = SynchronizeDevice;
}

void FillStreams(C_DeviceInterface* api) {
  api->create_stream = [](C_Device, C_Stream* stream) {
    std::lock_guard<std::mutex> lock(streams_mutex);
    streams.push_back(*stream = new C_Stream_st(Setting("SIM_STREAM_DELAY_US", 200)));
    return C_SUCCESS;
  };
  api->destroy_stream = [](C_Device, C_Stream) { return C_SUCCESS; };
  api->query_stream = [](C_Device, C_Stream stream) { return Query(stream->Tail()); };
  api->synchronize_stream = [](C_Device, C_Stream stream) {
    ++waits;
    if (stream && !skips_waits) Await(stream->Tail());
    return C_SUCCESS;
  };
  api->create_event = [](C_Device, C_Event* event) { return *event = new C_Event_st, C_SUCCESS; };
  api->destroy_event = [](C_Device, C_Event event) { return delete event, C_SUCCESS; };
  api->record_event = [](C_Device, C_Stream stream, C_Event event) {
    return event->Record(stream->Tail()), C_SUCCESS;
  };
  api->query_event = [](C_Device, C_Event event) { return Query(event->Point()); };
  api->synchronize_event = [](C_Device, C_Event event) {
    return ++waits, Await(event->Point()), C_SUCCESS;
  };
  api->stream_wait_event = [](C_Device, C_Stream stream, C_Event event) {
    auto point = event->Point();
    if (Query(point) != C_SUCCESS) stream->Enqueue([point] { Await(point); });
    return C_SUCCESS;
  };
}

void FillMemory(C_DeviceInterface* api) {
  api->device_memory_allocate = api->host_memory_allocate = Allocate;
  // A stream may still use it. Paddle gives memory back only when it empties its cache or exits.
  api->device_memory_deallocate = [](C_Device, void*, size_t) { return C_SUCCESS; };
  api->host_memory_deallocate = api->device_memory_deallocate;
  api->device_memory_stats = [](C_Device, size_t* total, size_t* free) {
    return *total = *free = kMemoryBytes, C_SUCCESS;
  };
  api->device_min_chunk_size = [](C_Device, size_t* size) { return *size = 256, C_SUCCESS; };
  api->memory_copy_h2d = api->memory_copy_d2h = api->memory_copy_d2d = Copy;
  api->async_memory_copy_d2d = CopyOnStream;
  // As with CUDA and pageable memory, the host's side of a copy is done when the call returns.
  api->async_memory_copy_h2d = [](C_Device device, C_Stream stream, void* target,
                                  const void* source, size_t size) {
    if (is_pinned) return CopyOnStream(device, stream, target, source, size);
    FinishKernelsThatTouch(target, size);
    std::string staged(static_cast<const char*>(source), size);
    ++uploads;
    stream->Enqueue([=] { std::memcpy(target, staged.data(), size); });
    return C_SUCCESS;
  };
  api->async_memory_copy_d2h = [](C_Device device, C_Stream stream, void* target,
                                  const void* source, size_t size) {
    CopyOnStream(device, stream, target, source, size);
    if (!is_pinned) ++waits, Await(stream->Tail());
    return C_SUCCESS;
  };
}

}  // namespace

extern "C" int sim_waits() { return waits; }
extern "C" int sim_uploads() { return uploads; }
extern "C" void sim_skip_waits(bool skips) { skips_waits = skips; }
extern "C" void sim_pin(bool pinned) { is_pinned = pinned; }

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>("sim");
  params->sub_device_type = const_cast<char*>("v1");
  std::memset(params->interface, 0, sizeof(C_DeviceInterface));
  FillDevices(params->interface);
  FillStreams(params->interface);
  FillMemory(params->interface);
  FillCollectives(params->interface);
  RegisterKernels(params->device_type);
}
