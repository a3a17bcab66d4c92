// Gloo's all-reduce of f32 called directly, on two local ranks, as `op bytes microseconds`.
//   c++ -O3 -std=c++20 bench/gloo.cc -lgloo -pthread -o target/gloo-bench
#include <gloo/allreduce.h>
#include <gloo/barrier.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <vector>

namespace {

using Function = void (*)(void *, const void *, const void *, size_t);

template <typename T>
void all_reduce(const std::shared_ptr<gloo::Context> &context, std::vector<T> &data, Function function) {
  gloo::AllreduceOptions options(context);
  options.setOutput(data.data(), data.size());
  options.setReduceFunction(function);
  gloo::allreduce(options);
}

// Prints the median of single calls in place, each on fresh input and after a barrier, on the slower rank.
bool measure(const std::shared_ptr<gloo::Context> &context, size_t bytes) {
  std::vector<float> data(bytes / sizeof(float));
  std::vector<double> times(std::clamp<size_t>((size_t{128} << 20U) / bytes, 12, 300));
  for (auto &time : times) {
    std::ranges::fill(data, 1.0F);
    gloo::BarrierOptions barrier(context);
    gloo::barrier(barrier);
    const auto start = std::chrono::steady_clock::now();
    all_reduce(context, data, gloo::sum<float>);
    time = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }
  times.erase(times.begin(), times.begin() + std::ssize(times) / 5);
  all_reduce(context, times, gloo::max<double>);
  std::ranges::sort(times);
  if (context->rank == 0) {
    std::printf("all_reduce %zu %.3f\n", bytes, times[times.size() / 2]);
  }
  return std::ranges::all_of(data, [](float sum) { return sum == 2.0F; });
}

}  // namespace

int main() {
  const auto folder = std::filesystem::temp_directory_path() / ("gloo-bench-" + std::to_string(getpid()));
  std::filesystem::create_directory(folder);
  const int rank = fork() == 0 ? 1 : 0;
  auto context = std::make_shared<gloo::rendezvous::Context>(rank, 2);
  auto device = gloo::transport::tcp::CreateDevice("127.0.0.1");
  gloo::rendezvous::FileStore store(folder);
  context->connectFullMesh(store, device);
  bool right = true;
  for (size_t bytes = 64; bytes <= size_t{64} << 20U; bytes *= 16) {
    right = measure(context, bytes) && right;
  }
  if (rank == 0) {
    wait(nullptr);
    std::filesystem::remove_all(folder);
  }
  return right ? 0 : 1;
}
