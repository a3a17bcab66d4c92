#include "shim.h"

#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/alltoall.h>
#include <gloo/broadcast.h>
#include <gloo/gather.h>
#include <gloo/rendezvous/store.h>
#include <gloo/scatter.h>
#include <gloo/transport/tcp/device.h>
#include <pthread.h>
#include <sched.h>

#include <array>
#include <future>

#include "context.h"
#include "gloo-sys/src/lib.rs.h"
#include "ticker.h"

namespace rankwise {
namespace {

// While it connects, each rank sets one value under its own number and reads the others'. It also looks at
// host names under "rank_", for a local rank that TCP has no use for.
class GatheringStore final : public gloo::rendezvous::Store {
 public:
  explicit GatheringStore(const Gather &with) : with_(with) {}

  void set(const std::string &key, const std::vector<char> &data) override {
    if (!key.starts_with("rank_")) {
      values_ = gather(with_, {reinterpret_cast<const std::uint8_t *>(data.data()), data.size()});
    }
  }

  std::vector<char> get(const std::string &key) override {
    if (key.starts_with("rank_")) {
      return {'-'};
    }
    const auto &bytes = values_.at(std::stoul(key)).bytes;
    return {bytes.begin(), bytes.end()};
  }

  void wait(const std::vector<std::string> & /*keys*/) override {}
  void wait(const std::vector<std::string> & /*keys*/, const std::chrono::milliseconds & /*timeout*/) override {}

 private:
  const Gather &with_;
  rust::Vec<Value> values_;
};

template <std::size_t Size>
void set_buffers(gloo::AllreduceOptions &options, std::uint8_t *input, std::uint8_t *output, std::size_t bytes) {
  using Element = std::array<std::uint8_t, Size>;
  if (input != output) {
    options.setInput(reinterpret_cast<Element *>(input), bytes / Size);
  }
  options.setOutput(reinterpret_cast<Element *>(output), bytes / Size);
}

// Sets those of a collective's buffers that this rank has.
template <typename Options>
void set_buffers(Options &options, std::uint8_t *input, std::size_t in, std::uint8_t *output, std::size_t out) {
  if (input != nullptr) {
    options.setInput(input, in);
  }
  if (output != nullptr) {
    options.setOutput(output, out);
  }
}

}  // namespace

std::shared_ptr<Device> open_device(rust::Str name, rust::Str address) {
  transport::tcp::attr attributes;
  attributes.iface = std::string(name);
  attributes.hostname = std::string(address);
  // Gloo's thread spins on a pair's lock. If its wake-up preempts the holder, which woke it by writing, it
  // spins for a whole time slice. A batch thread never preempts, and inherits that from its creator.
  auto create = [&] {
    const sched_param priority{};
    pthread_setschedparam(pthread_self(), SCHED_BATCH, &priority);
    return transport::tcp::CreateDevice(attributes);
  };
  auto device = std::static_pointer_cast<tcp::Device>(std::async(std::launch::async, create).get());
  return std::make_shared<Device>(Device{.inner = device, .ticker = std::make_shared<Ticker>(device)});
}

rust::String ip_of(const Device &device) {
  // Only its description has it, which ends in "addr=[IP]".
  const auto text = device.inner->str();
  const auto start = text.rfind('[') + 1;
  return text.substr(start, text.rfind(']') - start);
}

std::shared_ptr<Mesh> new_mesh(const Device &device, std::int32_t rank, std::int32_t size) {
  return std::make_shared<Mesh>(std::make_shared<Context>(device.inner, rank, size), device.ticker);
}

Mesh::Mesh(std::shared_ptr<Context> context, std::shared_ptr<Ticker> ticker)
    : context_(std::move(context)), ticker_(std::move(ticker)) {}

Mesh::~Mesh() {
  const std::lock_guard ticking(*ticker_);
  context_.reset();
}

void Mesh::connect(const Gather &with) const {
  const std::lock_guard ticking(*ticker_);
  auto store = std::make_shared<GatheringStore>(with);
  try {
#ifdef GLOO_SHARED_STORE
    context_->connect(store);
#else
    context_->connect(*store);
#endif
  } catch (...) {
    // A newer Gloo's listener keeps the address of a pair that never connected, and uses it if the peer dials later.
    disconnect();
    static std::mutex mutex;
    static auto &failed = *new std::vector<std::shared_ptr<Context>>;
    const std::lock_guard lock(mutex);
    failed.push_back(context_);
    throw;
  }
}

void Mesh::interrupt() const noexcept { context_->interrupt(); }

void Mesh::disconnect() const noexcept {
  const std::lock_guard ticking(*ticker_);
  // A pair that cannot be closed now is closed by its destructor.
  rust::behavior::trycatch([&] { context_->disconnect(); }, [](const char * /*error*/) {});
}

void Mesh::all_reduce(const std::uint8_t *input, std::uint8_t *output, std::size_t bytes, std::size_t element,
                      bool few_steps, const Reducer &with) const {
  using Algorithm = gloo::AllreduceOptions::Algorithm;
  gloo::AllreduceOptions options(context_);
  auto *source = const_cast<std::uint8_t *>(input);
  switch (element) {
    case 1:
      set_buffers<1>(options, source, output, bytes);
      break;
    case 4:
      set_buffers<4>(options, source, output, bytes);
      break;
    case 8:
      set_buffers<8>(options, source, output, bytes);
      break;
    default:
      throw std::invalid_argument("elements have 1, 4 or 8 bytes");
  }
  options.setAlgorithm(few_steps ? Algorithm::BCUBE : Algorithm::RING);
  options.setReduceFunction([&](void *out, const void *left, const void *right, std::size_t count) {
    reduce(with, static_cast<std::uint8_t *>(out), static_cast<const std::uint8_t *>(left),
           static_cast<const std::uint8_t *>(right), count * element);
  });
  gloo::allreduce(options);
}

void Mesh::move_blocks(Move kind, const std::uint8_t *input, std::uint8_t *output, std::size_t block,
                       std::int32_t root) const {
  auto *source = const_cast<std::uint8_t *>(input);
  const auto all = block * context_->size;
  switch (kind) {
    case Move::Broadcast: {
      gloo::BroadcastOptions options(context_);
      set_buffers(options, source == output ? nullptr : source, block, output, block);
      options.setRoot(root);
      return gloo::broadcast(options);
    }
    case Move::AllGather: {
      gloo::AllgatherOptions options(context_);
      set_buffers(options, source == output + block * context_->rank ? nullptr : source, block, output, all);
      return gloo::allgather(options);
    }
    case Move::Gather: {
      gloo::GatherOptions options(context_);
      set_buffers(options, source, block, output, all);
      options.setRoot(root);
      return gloo::gather(options);
    }
    case Move::Scatter: {
      gloo::ScatterOptions options(context_);
      if (source != nullptr) {
        std::vector<std::uint8_t *> blocks;
        for (std::size_t start = 0; start < all; start += block) {
          blocks.push_back(source + start);
        }
        options.setInputs(blocks, block);
      }
      options.setOutput(output, block);
      options.setRoot(root);
      return gloo::scatter(options);
    }
    case Move::AllToAll: {
      gloo::AlltoallOptions options(context_);
      set_buffers(options, source, all, output, all);
      return gloo::alltoall(options);
    }
  }
  throw std::invalid_argument("there is no such collective");
}

std::unique_ptr<Buffer> Mesh::buffer(std::uint8_t *data, std::size_t bytes) const {
  return std::make_unique<Buffer>(context_->createUnboundBuffer(data, bytes));
}

Buffer::Buffer(std::unique_ptr<transport::UnboundBuffer> inner) : inner_(std::move(inner)) {}
Buffer::~Buffer() = default;

void Buffer::send(std::int32_t peer, std::uint64_t slot, std::size_t bytes) const {
  inner_->send(peer, slot, 0, bytes);
}

void Buffer::recv(std::int32_t peer, std::uint64_t slot) const { inner_->recv(peer, slot, 0, inner_->size); }
void Buffer::wait_send() const { inner_->waitSend(); }
void Buffer::wait_recv() const { inner_->waitRecv(); }

}  // namespace rankwise
