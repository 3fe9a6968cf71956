// NCCL among the threads and processes of one machine. A rank posts its data without waiting, as a file
// in STANDIN_MAIL, and then waits for the others' files. TensorFlow gives each rank a thread of its own.
#include <nccl.h>
#include <unistd.h>

#include <Eigen/Core>
#include <atomic>
#include <cstring>
#include <fstream>
#include <functional>
#include <map>
#include <random>

#include "standin.h"

struct ncclComm {
  std::string id;
  int rank, size;
  std::map<int, long> sent, received;  // the number of messages, by peer
  std::atomic<bool> is_aborted;
};

namespace {

// Between ncclGroupStart and ncclGroupEnd, the waiting halves of the calls are put off.
thread_local int group_depth;
thread_local std::vector<std::function<void()>> put_off;

ncclResult_t finish(std::function<void()> waiting_half) {
  if (group_depth) {
    put_off.push_back(waiting_half);
  } else {
    waiting_half();
  }
  return ncclSuccess;
}

size_t bytes_of(size_t count, ncclDataType_t type) {
  switch (type) {
    case ncclFloat64: case ncclInt64: case ncclUint64: return count * 8;
    case ncclFloat32: case ncclInt32: case ncclUint32: return count * 4;
    case ncclFloat16: case ncclBfloat16: return count * 2;
    default: return count;
  }
}

std::string message_path(ncclComm_t comm, int sender, int receiver, long number) {
  return standin::setting("STANDIN_MAIL") + "/" + comm->id + "-" + std::to_string(sender) + "-" +
         std::to_string(receiver) + "-" + std::to_string(number);
}

void post(ncclComm_t comm, int receiver, const void* data, size_t bytes) {
  std::string path = message_path(comm, comm->rank, receiver, comm->sent[receiver]++);
  std::string partial = path + ".partial";
  bool is_written = std::ofstream(partial).write(static_cast<const char*>(data), bytes).flush().good();
  if (!is_written || rename(partial.c_str(), path.c_str())) {
    perror(("stand-in GPU: NCCL cannot write " + path).c_str());
    abort();  // or the other ranks would wait for ever
  }
}

void post_to_all(ncclComm_t comm, const void* data, size_t bytes) {
  for (int rank = 0; rank < comm->size; rank++) post(comm, rank, data, bytes);
}

// As in NCCL, a rank waits for a lost peer until its communicator is aborted.
void receive(ncclComm_t comm, int sender, void* data, size_t bytes) {
  std::string path = message_path(comm, sender, comm->rank, comm->received[sender]++);
  while (access(path.c_str(), F_OK) && !comm->is_aborted) usleep(500);
  std::ifstream(path).read(static_cast<char*>(data), bytes);
  unlink(path.c_str());
  static const bool loses_data = standin::setting("STANDIN_FAULT") == "bad-nccl";
  if (loses_data && sender != comm->rank) memset(data, 0, bytes);
}

template <typename Value>
void reduce_as(ncclComm_t comm, void* out, size_t count, ncclRedOp_t operation) {
  Value* result = static_cast<Value*>(out);
  std::vector<Value> next(count);
  receive(comm, 0, result, count * sizeof(Value));
  for (int rank = 1; rank < comm->size; rank++) {
    receive(comm, rank, next.data(), count * sizeof(Value));
    for (size_t i = 0; i < count; i++) {
      switch (operation) {
        case ncclProd: result[i] *= next[i]; break;
        case ncclMax: result[i] = std::max(result[i], next[i]); break;
        case ncclMin: result[i] = std::min(result[i], next[i]); break;
        default: result[i] += next[i];
      }
    }
  }
  if (operation != ncclAvg) return;
  for (size_t i = 0; i < count; i++) result[i] /= static_cast<Value>(comm->size);
}

void reduce(ncclComm_t comm, void* out, size_t count, ncclDataType_t type, ncclRedOp_t operation) {
  switch (type) {
    case ncclFloat16: return reduce_as<Eigen::half>(comm, out, count, operation);
    case ncclBfloat16: return reduce_as<Eigen::bfloat16>(comm, out, count, operation);
    case ncclFloat32: return reduce_as<float>(comm, out, count, operation);
    case ncclFloat64: return reduce_as<double>(comm, out, count, operation);
    case ncclInt32: return reduce_as<int32_t>(comm, out, count, operation);
    case ncclUint32: return reduce_as<uint32_t>(comm, out, count, operation);
    case ncclInt64: return reduce_as<int64_t>(comm, out, count, operation);
    case ncclUint64: return reduce_as<uint64_t>(comm, out, count, operation);
    case ncclInt8: return reduce_as<int8_t>(comm, out, count, operation);
    default: return reduce_as<uint8_t>(comm, out, count, operation);
  }
}

void count_call(const char* name) { standin::standin_count_operation(standin::current_device, name); }

}  // namespace

// Communicators

const char* ncclGetErrorString(ncclResult_t) { return standin::kErrorText; }

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  snprintf(id->internal, sizeof id->internal, "%08x%08x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  *comm = new ncclComm{id.internal, rank, size, {}, {}, false};
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->is_aborted = true;
  return ncclSuccess;
}

ncclResult_t ncclCommInitAll(ncclComm_t* comms, int size, const int*) {
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  for (int rank = 0; rank < size; rank++) ncclCommInitRank(&comms[rank], size, id, rank);
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  group_depth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (--group_depth) return ncclSuccess;
  for (auto& waiting_half : put_off) waiting_half();
  put_off.clear();
  return ncclSuccess;
}

// Exchanges

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t) {
  count_call("ncclSend");
  post(comm, peer, in, bytes_of(count, type));
  return ncclSuccess;
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t) {
  count_call("ncclRecv");
  return finish([=] { receive(comm, peer, out, bytes_of(count, type)); });
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t) {
  count_call("ncclBroadcast");
  if (comm->rank == root) post_to_all(comm, in, bytes_of(count, type));
  return finish([=] { receive(comm, root, out, bytes_of(count, type)); });
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t) {
  count_call("ncclAllGather");
  size_t bytes = bytes_of(count, type);
  post_to_all(comm, in, bytes);
  return finish([=] {
    for (int rank = 0; rank < comm->size; rank++) {
      receive(comm, rank, static_cast<char*>(out) + rank * bytes, bytes);
    }
  });
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, cudaStream_t) {
  count_call("ncclAllReduce");
  post_to_all(comm, in, bytes_of(count, type));
  return finish([=] { reduce(comm, out, count, type, operation); });
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                        int root, ncclComm_t comm, cudaStream_t) {
  count_call("ncclReduce");
  post(comm, root, in, bytes_of(count, type));
  if (comm->rank != root) return ncclSuccess;
  return finish([=] { reduce(comm, out, count, type, operation); });
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t operation, ncclComm_t comm, cudaStream_t) {
  count_call("ncclReduceScatter");
  size_t bytes = bytes_of(count, type);
  for (int rank = 0; rank < comm->size; rank++) {
    post(comm, rank, static_cast<const char*>(in) + rank * bytes, bytes);
  }
  return finish([=] { reduce(comm, out, count, type, operation); });
}
