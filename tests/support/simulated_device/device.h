// What the parts of the simulated device share. Its memory is the host's; its streams are threads.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

#include "paddle/phi/backends/device_ext.h"

using Work = std::function<void()>;

inline int Setting(const char* variable, int fallback) {
  const char* text = std::getenv(variable);
  return text ? std::atoi(text) : fallback;
}

inline void Pause(int microseconds) {
  std::this_thread::sleep_for(std::chrono::microseconds(microseconds));
}

// Runs work in order. It starts late after each idle spell, so a host that does not wait is ahead.
struct C_Stream_st {
  explicit C_Stream_st(int delay_us) { std::thread([=] { Serve(delay_us); }).detach(); }

  std::shared_future<void> Enqueue(Work work) {
    std::lock_guard<std::mutex> lock(mutex);
    queue.emplace_back(std::move(work), std::promise<void>());
    last = queue.back().second.get_future().share();
    filled.notify_one();
    return last;
  }

  // Ready once all the work enqueued so far is done. Invalid if there never was any.
  std::shared_future<void> Tail() {
    std::lock_guard<std::mutex> lock(mutex);
    return last;
  }

 private:
  void Serve(int delay_us) {
    for (bool was_idle = true;;) {
      std::unique_lock<std::mutex> lock(mutex);
      filled.wait(lock, [&] { return !queue.empty(); });
      auto [work, done] = std::move(queue.front());
      queue.pop_front();
      lock.unlock();
      if (was_idle) Pause(delay_us);
      work();
      work = nullptr;
      lock.lock();
      was_idle = queue.empty();  // before the host hears of it, and enqueues more
      done.set_value();
    }
  }

  std::mutex mutex;
  std::condition_variable filled;
  std::deque<std::pair<Work, std::promise<void>>> queue;
  std::shared_future<void> last;
};

inline void Await(const std::shared_future<void>& point) {
  if (point.valid()) point.wait();
}

// kernels.cc
void RegisterKernels(const char* device_type);
void FinishKernelsThatTouch(const void* start, size_t size);

// collectives.cc
void FillCollectives(C_DeviceInterface* interface);
