// A stand-in for libibverbs with one RoCE card, for queue pairs within one process. It ends the process at a
// call that breaks a documented rule. A write happens as late as it may, when its completion queue is polled.
//
//   WITHOUT_DMA_BUF  if defined, it lacks ibv_reg_dmabuf_mr, as rdma-core did before release 34
//   STAND_IN_FOLDER  calls are appended to the file `trace` there. While these files exist there:
//                      peermem           ibv_reg_mr takes a GPU's memory
//                      card-no-dma-buf   the card refuses a DMA-BUF
//                      verbs-stall       no write completes
//                      verbs-slow-close  destroying a queue pair that takes writes does not return
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <map>
#include <string>

#include "driver.h"

#undef ibv_query_port
#undef ibv_reg_mr

namespace {

using Clock = std::chrono::steady_clock;

// Eight attempts, a quarter of a second apart.
constexpr auto RETRIES = std::chrono::seconds(2);
constexpr int MOST_GPUS = 8;

struct Region : ibv_mr {
  // Its first address as keys see it, which stands for `addr`.
  uint64_t iova;
  int access;
};

struct Write {
  ibv_sge from;
  uint64_t to;
  uint32_t key;
  bool is_signaled;
  Clock::time_point posted;
};

struct Pair : ibv_qp {
  size_t depth;
  int access;
  uint32_t peer;
  std::deque<Write> writes;
};

std::map<uint32_t, Region*> regions;
std::map<uint32_t, Pair*> pairs;
uint32_t serial;

std::string in_folder(const char* name) { return std::string(getenv("STAND_IN_FOLDER")) + "/" + name; }

bool is_marked(const char* name) { return access(in_folder(name).c_str(), F_OK) == 0; }

void trace(const char* call, unsigned number = 0) {
  static const int file = open(in_folder("trace").c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
  dprintf(file, "%s %u\n", call, number);
}

bool is_on_gpu(const void* start) {
  for (int device = 0; device < MOST_GPUS; device++) {
    if (is_global(device, start, 1)) return true;
  }
  return false;
}

ibv_mr* refuse(int error) { return errno = error, nullptr; }

ibv_mr* add_region(ibv_pd* domain, void* start, size_t bytes, uint64_t iova, int access) {
  serial++;
  return regions[serial] = new Region{{domain->context, domain, start, bytes, 0, serial, serial}, iova, access};
}

// The bytes that a key reaches at an address.
char* resolve(const Pair& pair, uint32_t key, uint64_t address, size_t bytes, int access) {
  const auto found = regions.find(key);
  REQUIRE(found != regions.end() && found->second->pd == pair.pd, "the key is registered in the pair's domain");
  const Region& region = *found->second;
  REQUIRE((region.access & access) == access, "the region allows the access");
  REQUIRE(address >= region.iova && address - region.iova + bytes <= region.length, "a write stays in its region");
  return (char*)region.addr + (address - region.iova);
}

int post_send(ibv_qp* raw, ibv_send_wr* request, ibv_send_wr**) {
  LOCKED;
  trace("ibv_post_send");
  Pair& pair = *(Pair*)raw;
  REQUIRE(pair.state == IBV_QPS_RTS, "the pair is ready to send");
  for (; request; request = request->next) {
    REQUIRE(request->opcode == IBV_WR_RDMA_WRITE && request->num_sge == 1, "it is a write of one range");
    const bool is_signaled = request->send_flags & IBV_SEND_SIGNALED;
    pair.writes.push_back({*request->sg_list, request->wr.rdma.remote_addr, request->wr.rdma.rkey, is_signaled, Clock::now()});
  }
  REQUIRE(pair.writes.size() <= pair.depth, "the send queue has room");
  return 0;
}

int poll_cq(ibv_cq* queue, int room, ibv_wc* completions) {
  LOCKED;
  if (is_marked("verbs-stall")) return 0;
  const auto owner = std::find_if(pairs.begin(), pairs.end(), [&](auto& pair) { return pair.second->send_cq == queue; });
  Pair& pair = *owner->second;
  int count = 0;
  auto complete = [&](ibv_wc_status status) { (completions[count++] = {}).status = status; };
  for (; !pair.writes.empty() && count < room; pair.writes.pop_front()) {
    const Write& write = pair.writes.front();
    if (!pairs.count(pair.peer)) {
      if (Clock::now() - write.posted > RETRIES) complete(IBV_WC_RETRY_EXC_ERR);
      break;
    }
    const Pair& peer = *pairs[pair.peer];
    REQUIRE(peer.peer == pair.qp_num && peer.access & IBV_ACCESS_REMOTE_WRITE, "the peer takes this pair's writes");
    const size_t bytes = write.from.length;
    memcpy(resolve(peer, write.key, write.to, bytes, IBV_ACCESS_REMOTE_WRITE),
           resolve(pair, write.from.lkey, write.from.addr, bytes, 0), bytes);
    if (write.is_signaled) complete(IBV_WC_SUCCESS);
  }
  return count;
}

}  // namespace

extern "C" {

// ---- The card

ibv_device** ibv_get_device_list(int* count) {
  static ibv_device card;
  static ibv_device* list[] = {&card, nullptr};
  return *count = 1, list;
}

void ibv_free_device_list(ibv_device**) {}
const char* ibv_get_device_name(ibv_device*) { return "stand_in0"; }

ibv_context* ibv_open_device(ibv_device* card) {
  auto* context = new ibv_context{};
  context->device = card;
  context->ops.post_send = post_send;
  context->ops.poll_cq = poll_cq;
  return context;
}

int ibv_close_device(ibv_context* context) { return delete context, 0; }
int ibv_query_device(ibv_context*, ibv_device_attr* card) { return (*card = {}).phys_port_cnt = 1, 0; }

int ibv_query_port(ibv_context*, uint8_t, _compat_ibv_port_attr* raw) {
  ibv_port_attr& port = *(ibv_port_attr*)raw = {};
  port.state = IBV_PORT_ACTIVE;
  port.active_mtu = IBV_MTU_4096;
  port.gid_tbl_len = 1;
  port.link_layer = IBV_LINK_LAYER_ETHERNET;
  return 0;
}

ssize_t _ibv_query_gid_table(ibv_context*, ibv_gid_entry* entries, size_t, uint32_t, size_t) {
  *entries = {{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 127, 0, 0, 1}}, 0, 1, IBV_GID_TYPE_ROCE_V2, 0};
  return 1;
}

// ---- Memory

ibv_pd* ibv_alloc_pd(ibv_context* context) { return new ibv_pd{context, 0}; }
int ibv_dealloc_pd(ibv_pd* domain) { return delete domain, 0; }

ibv_mr* ibv_reg_mr(ibv_pd* domain, void* start, size_t bytes, int access) {
  LOCKED;
  trace(is_on_gpu(start) ? "ibv_reg_mr_on_gpu" : "ibv_reg_mr_on_host");
  if (is_on_gpu(start) && !is_marked("peermem")) return refuse(EFAULT);
  return add_region(domain, start, bytes, (uint64_t)start, access);
}

#ifndef WITHOUT_DMA_BUF
ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* domain, uint64_t offset, size_t bytes, uint64_t iova, int fd, int access) {
  LOCKED;
  trace(__func__);
  if (is_marked("card-no-dma-buf")) return refuse(EOPNOTSUPP);
  DmaBuf buffer;
  REQUIRE(pread(fd, &buffer, sizeof buffer, 0) == sizeof buffer, "the descriptor is an open DMA-BUF");
  REQUIRE(offset + bytes <= buffer.bytes, "the region lies in the DMA-BUF");
  REQUIRE(iova % getpagesize() == offset % getpagesize(), "the address and the offset lie alike in their pages");
  return add_region(domain, buffer.start + offset, bytes, iova, access);
}
#endif

int ibv_dereg_mr(ibv_mr* region) {
  LOCKED;
  regions.erase(region->lkey);
  return delete (Region*)region, 0;
}

// ---- Queues

ibv_cq* ibv_create_cq(ibv_context* context, int entries, void*, ibv_comp_channel*, int) {
  auto* queue = new ibv_cq{};
  queue->context = context;
  queue->cqe = entries;
  return queue;
}

int ibv_destroy_cq(ibv_cq* queue) { return delete queue, 0; }

ibv_qp* ibv_create_qp(ibv_pd* domain, ibv_qp_init_attr* wanted) {
  LOCKED;
  REQUIRE((int)wanted->cap.max_send_wr <= wanted->send_cq->cqe, "there is room for every write to fail");
  auto* pair = new Pair{};
  pair->context = domain->context;
  pair->pd = domain;
  pair->send_cq = wanted->send_cq;
  pair->qp_type = wanted->qp_type;
  pair->depth = wanted->cap.max_send_wr;
  pair->qp_num = ++serial;
  return pairs[serial] = pair;
}

int ibv_modify_qp(ibv_qp* raw, ibv_qp_attr* change, int mask) {
  LOCKED;
  Pair& pair = *(Pair*)raw;
  REQUIRE(mask & IBV_QP_STATE && change->qp_state == pair.state + 1, "a pair goes through its states in order");
  pair.state = change->qp_state;
  if (mask & IBV_QP_ACCESS_FLAGS) pair.access = change->qp_access_flags;
  if (mask & IBV_QP_DEST_QPN) pair.peer = change->dest_qp_num;
  if (mask & IBV_QP_AV) {
    REQUIRE(change->ah_attr.is_global && change->ah_attr.grh.hop_limit > 0, "RoCE has a global header");
    trace("traffic_class", change->ah_attr.grh.traffic_class);
  }
  return 0;
}

int ibv_destroy_qp(ibv_qp* raw) {
  Pair* pair = (Pair*)raw;
  if (pair->access & IBV_ACCESS_REMOTE_WRITE) {
    trace("ibv_destroy_qp_of_receiver");
    while (is_marked("verbs-slow-close")) usleep(1000);
  }
  LOCKED;
  pairs.erase(pair->qp_num);
  return delete pair, 0;
}
}
