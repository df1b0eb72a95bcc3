// The device's collective library, over Unix sockets. As with NCCL, a call only enqueues work, a
// send holds its stream until the peer has received, and a lost peer holds it for ever.
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "device.h"

struct C_CCLComm_st {
  size_t rank;
  std::vector<int> sockets;  // by peer
};

namespace {

constexpr size_t kIdBytes = 16;

size_t Bytes(size_t count, C_DataType type) {
  switch (type) {
    case BOOL: case UINT8: case INT8: return count;
    case INT16: case FLOAT16: case BFLOAT16: return 2 * count;
    case INT32: case FLOAT32: return 4 * count;
    default: return 8 * count;
  }
}

template <typename Call>
void MoveAll(Call call, int socket, void* data, size_t size) {
  for (char* at = static_cast<char*>(data); size > 0;) {
    const ssize_t moved = call(socket, at, size, MSG_NOSIGNAL);
    if (moved < 0 && errno == EINTR) continue;
    while (moved <= 0) pause();
    at += moved;
    size -= moved;
  }
}

void Send(C_CCLComm comm, size_t peer, void* data, size_t size) {
  char receipt;
  MoveAll(send, comm->sockets[peer], &size, sizeof size);
  MoveAll(send, comm->sockets[peer], data, size);
  MoveAll(recv, comm->sockets[peer], &receipt, 1);
}

void Receive(C_CCLComm comm, size_t peer, void* data, size_t size) {
  size_t sent;
  char receipt = 0;
  MoveAll(recv, comm->sockets[peer], &sent, sizeof sent);
  if (sent != size) {
    std::fprintf(stderr, "sim: %zu bytes were sent to a receive of %zu\n", sent, size);
    std::_Exit(70);
  }
  MoveAll(recv, comm->sockets[peer], data, size);
  MoveAll(send, comm->sockets[peer], &receipt, 1);
}

void Broadcast(C_CCLComm comm, size_t root, void* data, size_t size) {
  if (comm->rank != root) return Receive(comm, root, data, size);
  for (size_t peer = 0; peer < comm->sockets.size(); ++peer) {
    if (peer != root) Send(comm, peer, data, size);
  }
}

template <typename T>
void AllReduce(C_CCLComm comm, void* data, size_t count, C_CCLReduceOp op) {
  if (comm->rank != 0) Send(comm, 0, data, count * sizeof(T));
  for (size_t peer = 1; comm->rank == 0 && peer < comm->sockets.size(); ++peer) {
    std::vector<T> theirs(count);
    Receive(comm, peer, theirs.data(), count * sizeof(T));
    T* total = static_cast<T*>(data);
    std::transform(total, total + count, theirs.begin(), total,
                   [=](T a, T b) -> T { return op == MAX ? std::max(a, b) : a + b; });
  }
  Broadcast(comm, 0, data, count * sizeof(T));
}

void AllGather(C_CCLComm comm, void* own, void* whole, size_t size) {
  std::memmove(static_cast<char*>(whole) + comm->rank * size, own, size);
  for (size_t root = 0; root < comm->sockets.size(); ++root) {
    Broadcast(comm, root, static_cast<char*>(whole) + root * size, size);
  }
}

struct Bfloat16 {
  uint16_t bits;

  operator float() const {
    const uint32_t wide = uint32_t{bits} << 16;
    float x;
    return std::memcpy(&x, &wide, sizeof x), x;
  }
  Bfloat16 operator+(Bfloat16 other) const {
    const float sum = float(*this) + float(other);
    uint32_t wide;
    std::memcpy(&wide, &sum, sizeof wide);
    return {uint16_t((wide + 0x7FFF + (wide >> 16 & 1)) >> 16)};
  }
};

auto Reduction(C_DataType type) {
  return type == FLOAT16   ? AllReduce<_Float16>
         : type == BFLOAT16 ? AllReduce<Bfloat16>
         : type == FLOAT32 ? AllReduce<float>
         : type == FLOAT64 ? AllReduce<double>
         : type == INT32   ? AllReduce<int32_t>
         : type == INT64   ? AllReduce<int64_t>
                           : nullptr;
}

C_Status Transfer(C_Stream stream, Work work) {
  stream->Enqueue([=] { Pause(Setting("SIM_TRANSFER_DELAY_US", 2000)), work(); });
  return C_SUCCESS;
}

// Each rank listens under an abstract name, and calls the ranks before it.
C_Status Connect(size_t size, C_CCLRootId* id, size_t rank, C_CCLComm* result) {
  sockaddr_un address{AF_UNIX};
  auto name = [&](size_t owner) {
    std::snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "sim-%.*s-%08zu",
                  int{kIdBytes}, static_cast<char*>(id->data), owner);
    return reinterpret_cast<sockaddr*>(&address);
  };
  const int listener = socket(AF_UNIX, SOCK_STREAM, 0);
  if (bind(listener, name(rank), sizeof address) || listen(listener, size)) return C_FAILED;
  C_CCLComm comm = *result = new C_CCLComm_st{rank, std::vector<int>(size)};
  for (size_t peer = 0; peer < rank; ++peer) {
    comm->sockets[peer] = socket(AF_UNIX, SOCK_STREAM, 0);
    while (connect(comm->sockets[peer], name(peer), sizeof address)) Pause(1000);
    MoveAll(send, comm->sockets[peer], &rank, sizeof rank);
  }
  for (size_t callers = rank + 1; callers < size; ++callers) {
    size_t peer;
    const int caller = accept(listener, nullptr, nullptr);
    MoveAll(recv, caller, &peer, sizeof peer);
    comm->sockets[peer] = caller;
  }
  close(listener);
  return C_SUCCESS;
}

}  // namespace

void FillCollectives(C_DeviceInterface* api) {
  api->xccl_get_unique_id_size = [](size_t* size) { return *size = kIdBytes, C_SUCCESS; };
  api->xccl_get_unique_id = [](C_CCLRootId* id) {
    std::random_device random;
    std::generate_n(static_cast<char*>(id->data), kIdBytes, [&] { return 'a' + random() % 26; });
    return C_SUCCESS;
  };
  api->xccl_comm_init_rank = Connect;
  api->xccl_destroy_comm = [](C_CCLComm) { return C_SUCCESS; };
  api->xccl_group_start = api->xccl_group_end = [] { return C_SUCCESS; };
  api->xccl_send = [](void* data, size_t count, C_DataType type, size_t peer, C_CCLComm comm,
                      C_Stream stream) {
    return Transfer(stream, [=] { Send(comm, peer, data, Bytes(count, type)); });
  };
  api->xccl_recv = [](void* data, size_t count, C_DataType type, size_t peer, C_CCLComm comm,
                      C_Stream stream) {
    return Transfer(stream, [=] { Receive(comm, peer, data, Bytes(count, type)); });
  };
  api->xccl_broadcast = [](void* data, size_t count, C_DataType type, size_t root, C_CCLComm comm,
                           C_Stream stream) {
    return Transfer(stream, [=] { Broadcast(comm, root, data, Bytes(count, type)); });
  };
  api->xccl_all_reduce = [](void* input, void* output, size_t count, C_DataType type,
                            C_CCLReduceOp op, C_CCLComm comm, C_Stream stream) {
    const auto reduce = Reduction(type);
    if (!reduce || (op != SUM && op != MAX)) return C_ERROR;
    return Transfer(stream, [=] {
      std::memmove(output, input, Bytes(count, type));
      reduce(comm, output, count, op);
    });
  };
  api->xccl_all_gather = [](void* own, void* whole, size_t count, C_DataType type, C_CCLComm comm,
                            C_Stream stream) {
    return Transfer(stream, [=] { AllGather(comm, own, whole, Bytes(count, type)); });
  };
  api->xccl_reduce_scatter = [](void* whole, void* own, size_t count, C_DataType type,
                                C_CCLReduceOp op, C_CCLComm comm, C_Stream stream) {
    const auto reduce = Reduction(type);
    if (!reduce) return C_ERROR;
    return Transfer(stream, [=] {
      const size_t size = Bytes(count, type), ranks = comm->sockets.size();
      std::vector<char> total(static_cast<char*>(whole), static_cast<char*>(whole) + ranks * size);
      reduce(comm, total.data(), ranks * count, op);
      std::memcpy(own, total.data() + comm->rank * size, size);
    });
  };
  api->xccl_all_to_all = [](const void** sent, const size_t* counts, const C_DataType* types,
                            void** received, const size_t* expected, const C_DataType*,
                            size_t rank, size_t ranks, C_CCLComm comm, C_Stream stream) {
    const std::vector<const void*> from(sent, sent + ranks);
    const std::vector<void*> to(received, received + ranks);
    std::vector<size_t> out(ranks), in(ranks);
    for (size_t peer = 0; peer < ranks; ++peer) {
      out[peer] = Bytes(counts[peer], types[peer]), in[peer] = Bytes(expected[peer], types[peer]);
    }
    return Transfer(stream, [=] {
      for (size_t peer = 0; peer < ranks; ++peer) {
        if (peer == rank && in[peer]) std::memcpy(to[peer], from[peer], in[peer]);
        if (peer < rank) Receive(comm, peer, to[peer], in[peer]);
        if (peer != rank) Send(comm, peer, const_cast<void*>(from[peer]), out[peer]);
        if (peer > rank) Receive(comm, peer, to[peer], in[peer]);
      }
    });
  };
}
