// Keeps Gloo's event loop turning while connections are made or closed.
//
// Gloo waits for a turn of the loop for every socket that it closes, and an idle loop turns every 10 ms. That
// would be 20 ms for each peer of a communicator.
#pragma once

#include <gloo/transport/tcp/device.h>
#include <gloo/transport/tcp/loop.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <memory>
#include <mutex>
#include <system_error>
#include <tuple>
#include <utility>

namespace rankwise {

namespace tcp = gloo::transport::tcp;

// Ticks while anybody holds it as a lock. Any number of threads may.
class Ticker final : public tcp::Handler {
 public:
  explicit Ticker(std::shared_ptr<tcp::Device> device)
      : device_(std::move(device)), timer_(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC)) {
    if (timer_ < 0) {
      throw std::system_error(errno, std::generic_category(), "timerfd_create");
    }
    device_->registerDescriptor(timer_, EPOLLIN, this);
  }

  ~Ticker() override {
    device_->unregisterDescriptor(timer_, this);
    close(timer_);
  }

  void lock() { change(1); }
  void unlock() { change(-1); }

  // Older Gloos have the first form, and newer ones the second.
  // NOLINTBEGIN(*-override)
  void handleEvents(int /*events*/) {
    std::uint64_t ticks = 0;
    std::ignore = read(timer_, &ticks, sizeof ticks);
  }
  void handleEvents(tcp::Loop& /*loop*/, int events) { handleEvents(events); }
  // NOLINTEND(*-override)

 private:
  void change(int holders) {
    constexpr long period_ns = 100'000;
    const std::lock_guard lock(mutex_);
    holders_ += holders;
    const timespec period{.tv_sec = 0, .tv_nsec = holders_ > 0 ? period_ns : 0};
    const itimerspec setting{.it_interval = period, .it_value = period};
    timerfd_settime(timer_, 0, &setting, nullptr);
  }

  std::shared_ptr<tcp::Device> device_;
  int timer_;
  std::mutex mutex_;
  int holders_ = 0;
};

}  // namespace rankwise
