// A Gloo context that another thread can always get out of its waits.
//
// Closing a pair does not wake a thread that waits for a message which is half sent or half received, and
// Gloo's collectives wait on buffers of their own. So this context wraps every buffer that is made on it.
#pragma once

#include <gloo/rendezvous/context.h>
#include <gloo/transport/context.h>
#include <gloo/transport/device.h>
#include <gloo/transport/unbound_buffer.h>

#include <chrono>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

namespace rankwise {

namespace transport = gloo::transport;

// The buffers that exist.
struct Waits {
  std::mutex mutex;
  std::unordered_set<transport::UnboundBuffer *> buffers;
  bool interrupted = false;

  void interrupt() {
    const std::lock_guard lock(mutex);
    interrupted = true;
    for (auto *buffer : buffers) {
      buffer->abortWaitRecv();
      buffer->abortWaitSend();
    }
  }
};

class InterruptibleBuffer final : public transport::UnboundBuffer {
 public:
  InterruptibleBuffer(std::unique_ptr<transport::UnboundBuffer> inner, std::shared_ptr<Waits> waits)
      : UnboundBuffer(inner->ptr, inner->size), inner_(std::move(inner)), waits_(std::move(waits)) {
    const std::lock_guard lock(waits_->mutex);
    go_on(!waits_->interrupted);
    waits_->buffers.insert(inner_.get());
  }

  ~InterruptibleBuffer() override {
    const std::lock_guard lock(waits_->mutex);
    waits_->buffers.erase(inner_.get());
  }

  bool waitRecv(int *rank, std::chrono::milliseconds timeout) override {
    return go_on(inner_->waitRecv(rank, timeout));
  }
  bool waitSend(int *rank, std::chrono::milliseconds timeout) override {
    return go_on(inner_->waitSend(rank, timeout));
  }
  void abortWaitRecv() override { inner_->abortWaitRecv(); }
  void abortWaitSend() override { inner_->abortWaitSend(); }
  void send(int peer, uint64_t slot, size_t offset, size_t bytes) override { inner_->send(peer, slot, offset, bytes); }
  void recv(int peer, uint64_t slot, size_t offset, size_t bytes) override { inner_->recv(peer, slot, offset, bytes); }
  void recv(std::vector<int> peers, uint64_t slot, size_t offset, size_t bytes) override {
    inner_->recv(std::move(peers), slot, offset, bytes);
  }

 private:
  // Gloo's collectives ignore a wait that says it was aborted, so it has to throw.
  static bool go_on(bool allowed) {
    if (!allowed) {
      throw std::runtime_error("the call was interrupted");
    }
    return true;
  }

  std::unique_ptr<transport::UnboundBuffer> inner_;
  std::shared_ptr<Waits> waits_;
};

class InterruptibleTransport final : public transport::Context {
 public:
  InterruptibleTransport(std::shared_ptr<transport::Context> inner, std::shared_ptr<Waits> waits)
      : Context(inner->rank, inner->size), inner_(std::move(inner)), waits_(std::move(waits)) {}

  std::unique_ptr<transport::Pair> &getPair(int peer) override { return inner_->getPair(peer); }
  std::unique_ptr<transport::Pair> &createPair(int peer) override { return inner_->createPair(peer); }
  std::unique_ptr<transport::UnboundBuffer> createUnboundBuffer(void *data, size_t bytes) override {
    return std::make_unique<InterruptibleBuffer>(inner_->createUnboundBuffer(data, bytes), waits_);
  }

 private:
  std::shared_ptr<transport::Context> inner_;
  std::shared_ptr<Waits> waits_;
};

// Hands out a transport that was made beforehand, so that its pairs can be closed while they connect.
class PreparedDevice final : public transport::Device {
 public:
  PreparedDevice(std::shared_ptr<transport::Device> inner, int rank, int size)
      : inner_(std::move(inner)), transport_(inner_->createContext(rank, size)) {}

  std::string str() const override { return inner_->str(); }
  const std::string &getPCIBusID() const override { return inner_->getPCIBusID(); }
  std::shared_ptr<transport::Context> createContext(int /*rank*/, int /*size*/) override { return transport_; }

 private:
  std::shared_ptr<transport::Device> inner_;
  std::shared_ptr<transport::Context> transport_;
};

class Context final : public gloo::rendezvous::Context {
 public:
  Context(std::shared_ptr<transport::Device> device, int rank, int size)
      : gloo::rendezvous::Context(rank, size),
        prepared_(std::make_shared<PreparedDevice>(std::move(device), rank, size)) {
    // Time-outs are the watch's. Gloo has no way to turn its own off: zero expires at once.
    setTimeout(std::chrono::years(10));
  }

  template <typename Store>
  void connect(Store &&store) {
    connectFullMesh(std::forward<Store>(store), prepared_);
    transportContext_ = std::make_shared<InterruptibleTransport>(transportContext_, waits_);
  }

  void interrupt() { waits_->interrupt(); }

  void disconnect() {
    const auto transport = prepared_->createContext(rank, size);
    for (int peer = 0; peer < size; peer++) {
      // In newer Gloos, TCP's own getPair connects.
      if (const auto &pair = transport->gloo::transport::Context::getPair(peer)) {
        pair->close();
      }
    }
  }

 private:
  std::shared_ptr<transport::Device> prepared_;
  std::shared_ptr<Waits> waits_ = std::make_shared<Waits>();
};

}  // namespace rankwise
