// What Rust sees of Gloo. lib.rs documents each function.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>

#include "rust/cxx.h"

namespace rust::behavior {
// Gloo's exceptions have no common base but std::exception, and nothing may unwind into Rust.
template <typename Try, typename Fail>
static void trycatch(Try &&run, Fail &&fail) noexcept {
  try {
    run();
  } catch (const std::exception &error) {
    fail(error.what());
  } catch (...) {
    fail("an unknown C++ exception");
  }
}
}  // namespace rust::behavior

namespace gloo::transport {
class Device;
class UnboundBuffer;
}  // namespace gloo::transport

namespace rankwise {

struct Gather;
struct Reducer;
enum class Move : std::uint8_t;
class Context;
class Ticker;

struct Device {
  std::shared_ptr<gloo::transport::Device> inner;
  std::shared_ptr<Ticker> ticker;
};

class Buffer {
 public:
  explicit Buffer(std::unique_ptr<gloo::transport::UnboundBuffer> inner);
  ~Buffer();
  void send(std::int32_t peer, std::uint64_t slot, std::size_t bytes) const;
  void recv(std::int32_t peer, std::uint64_t slot) const;
  void wait_send() const;
  void wait_recv() const;

 private:
  std::unique_ptr<gloo::transport::UnboundBuffer> inner_;
};

class Mesh {
 public:
  Mesh(std::shared_ptr<Context> context, std::shared_ptr<Ticker> ticker);
  ~Mesh();
  void connect(const Gather &with) const;
  void interrupt() const noexcept;
  void disconnect() const noexcept;
  void all_reduce(const std::uint8_t *input, std::uint8_t *output, std::size_t bytes, std::size_t element,
                  bool few_steps, const Reducer &with) const;
  void move_blocks(Move kind, const std::uint8_t *input, std::uint8_t *output, std::size_t block,
                   std::int32_t root) const;
  std::unique_ptr<Buffer> buffer(std::uint8_t *data, std::size_t bytes) const;

 private:
  std::shared_ptr<Context> context_;
  std::shared_ptr<Ticker> ticker_;
};

std::shared_ptr<Device> open_device(rust::Str name, rust::Str address);
rust::String ip_of(const Device &device);
std::shared_ptr<Mesh> new_mesh(const Device &device, std::int32_t rank, std::int32_t size);

}  // namespace rankwise
