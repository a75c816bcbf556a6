// The gated delta rule. A task takes one tile of one value head through all updates of one recurrence, and blocks
// loop over the tasks.
//
// Tokens arrive in stages, while the stage before is applied. Each group of KEY_LANES lanes copies one token of a
// stage and normalises its query and key. Then the block applies the stage's tokens in order.
#include "delta_tile.cuh"
#include "math.cuh"
#include "recurrent.cuh"

#define STAGE_TOKENS (THREADS / KEY_LANES)
#define L2_NORM_EPS 1e-6f

struct alignas(16) Token {
  float key[DIM], query[DIM];
  // A row's values, or a replayed entry's deltas.
  float values[COLUMNS];
  // A row's first two arrive as `a` and `b`. The overlap is the product of its query and its key.
  struct alignas(16) Gates {
    float decay, strength, overlap;
    u32 unused;
  } gates;
  alignas(16) Update update;
};

static_assert(2 * STAGE_TOKENS * sizeof(Token) == SHARED_BYTES, "there are two stages");

// The kernel's arguments.
struct Layer {
  DeltaHeads heads;
  const float* qkv;
  u32 qkv_stride;
  const float* projected;
  u32 projected_stride;
  float* pool;
  float* log;
  u32 log_stride;
  float* out;
  u32 out_stride;
};

struct DeltaTask {
  const Layer& layer;
  const Recurrence& recurrence;
  const Update* updates;
  u32 head, key_head, first_column;

  DEVICE u32 width() const { return IS_WHOLE ? COLUMNS : min(layer.heads.value_dim - first_column, (u32)COLUMNS); }
  DEVICE float* entry(u32 index) const { return layer.log + (u64)index * layer.log_stride; }
  DEVICE float* tile_in(u32 block) const {
    const DeltaHeads& heads = layer.heads;
    return layer.pool + heads.snapshot_at(block) + heads.matrix_at(head) + first_column * heads.key_dim;
  }
  DEVICE void store(const Tile& tile) const { tile.store(tile_in(recurrence.stored), layer.heads.key_dim, width()); }

  // Starts to copy this thread's part of the stage that begins with update `first`.
  DEVICE void start_stage(u32 first, Token* stage) const {
    const DeltaHeads& heads = layer.heads;
    if (first + lane_group() < recurrence.updates) {
      const Update update = updates[first + lane_group()];
      Token& token = stage[lane_group()];
      const float *key, *values, *decay;
      if (update.row == ABSENT) {
        key = entry(update.entry) + heads.log_key_at(key_head);
        values = entry(update.entry) + heads.log_delta_at(head);
        decay = entry(update.entry) + heads.log_decay_at(head);
      } else {
        const float* qkv = layer.qkv + (u64)update.row * layer.qkv_stride;
        const float* projected = layer.projected + (u64)update.row * layer.projected_stride;
        key = qkv + heads.key_width() + key_head * heads.key_dim;
        values = qkv + 2 * heads.key_width() + head * heads.value_dim;
        decay = projected + heads.time_step_at(head);
        copy_lines_async(token.query, qkv + key_head * heads.key_dim, heads.key_dim);
        if (key_lane() == 0) copy_word_async(&token.gates.strength, projected + heads.strength_at(head));
      }
      copy_lines_async(token.key, key, heads.key_dim);
      copy_values_async(token.values, values + first_column);
      if (key_lane() == 0) copy_word_async(&token.gates.decay, decay);
    }
    commit_copies();
  }

  DEVICE void copy_values_async(float* to, const float* from) const {
    if (IS_WHOLE) {
      UNROLL for (u32 i = 4 * key_lane(); i < COLUMNS; i += 4 * KEY_LANES) copy_async((uint4*)(to + i), from + i);
    } else {
      UNROLL for (u32 i = key_lane(); i < COLUMNS; i += KEY_LANES) copy_word_async(to + i, from + i, i < width());
    }
  }

  // Normalises this thread's part of that stage, once it has arrived, and logs keys and decays.
  DEVICE void prepare_stage(u32 first, Token* stage, float rate, float dt_bias) const {
    const DeltaHeads& heads = layer.heads;
    Token& token = stage[lane_group()];
    const bool exists = first + lane_group() < recurrence.updates;
    const Update update = exists ? updates[first + lane_group()] : Update{ABSENT, ABSENT, 0};
    const bool is_row = update.row != ABSENT, is_logged = update.entry != ABSENT;
    await_copies<0>();
    if (key_lane() == 0) token.update = update;
    if (key_lane() == 0 && !is_row) token.gates.strength = token.gates.overlap = 0.0f;
    if (__ballot_sync(ALL_LANES, is_row) == 0) return;

    Lines key = {}, query = {};
    if (is_row) key.load(token.key), query.load(token.query);
    key.scale(1.0f / sqrtf(key.dot(key) + L2_NORM_EPS));
    query.scale(1.0f / sqrtf((query.dot(query) + L2_NORM_EPS) * (float)heads.key_dim));
    const float overlap = query.dot(key);
    if (!is_row) return;
    key.store(token.key);
    query.store(token.query);
    if (is_logged && first_column == 0 && head == key_head * heads.group()) {
      key.store_each(entry(update.entry) + heads.log_key_at(key_head), 1, heads.key_dim);
    }
    if (key_lane() > 0) return;
    const float decay = delta_decay(rate, token.gates.decay + dt_bias);
    token.gates = {decay, approximate_sigmoid(token.gates.strength), overlap};
    if (is_logged && first_column == 0) entry(update.entry)[heads.log_decay_at(head)] = decay;
  }

  // Writes this thread's two columns to a head's values.
  DEVICE void store_pair(float* values, float2 pair, bool stores) const {
    const u32 column = 2 * lane_group();
    float* to = values + first_column + column;
    if (IS_WHOLE) return store_if((float2*)to, pair, stores);
    store_if(to, pair.x, stores && column < width());
    store_if(to + 1, pair.y, stores && column + 1 < width());
  }

  // A row's output is decay S'q + (q.k) delta, so that both products come before the update, and their shuffles overlap.
  DEVICE void apply(const Token& token, const Update& update, Tile& tile) const {
    const DeltaHeads& heads = layer.heads;
    const float decay = token.gates.decay;
    Lines key;
    key.load(token.key);
    float2 delta = ((const float2*)token.values)[lane_group()];
    if (update.row != ABSENT) {
      const float strength = token.gates.strength, overlap = token.gates.overlap;
      Lines query;
      query.load(token.query);
      const float2 by_key = make_float2(tile.columns[0].dot(key), tile.columns[1].dot(key));
      const float2 by_query = make_float2(tile.columns[0].dot(query), tile.columns[1].dot(query));
      delta = make_float2(strength * fmaf(-decay, by_key.x, delta.x), strength * fmaf(-decay, by_key.y, delta.y));
      const float2 read = make_float2(fmaf(overlap, delta.x, decay * by_query.x), fmaf(overlap, delta.y, decay * by_query.y));
      store_pair(layer.out + (u64)update.row * layer.out_stride + head * heads.value_dim, read, key_lane() == 0);
      store_pair(entry(update.entry) + heads.log_delta_at(head), delta, key_lane() == 0 && update.entry != ABSENT);
    }
    tile.apply(key, delta, decay);
  }

  // Writes this task's share of all that a stored snapshot has beside its matrices.
  DEVICE void store_window(u32 tiles) const {
    const DeltaHeads& heads = layer.heads;
    const float* initial = recurrence.initial == ABSENT ? nullptr : layer.pool + heads.snapshot_at(recurrence.initial);
    const u32 count = heads.head_channels(), at = heads.window_at(key_head);
    const Channels tokens = {layer.projected, layer.projected_stride, layer.log, layer.log_stride, initial, count};
    float* stored = layer.pool + heads.snapshot_at(recurrence.stored);
    const u32 first = (head % heads.group() * tiles + first_column / COLUMNS) * THREADS + threadIdx.x;
    const u32 apart = heads.group() * tiles * THREADS;
    ROLLED for (u32 i = first; i < count; i += apart) {
      const u32 channel = heads.channel_of(key_head, i);
      // The oldest first, since in the initial page a token only moves back.
      ROLLED for (u32 back = heads.conv_size - 1; back-- > 0;) {
        stored[at + back * count + i] = tokens.read(recurrence.window[back], channel, at + i);
      }
    }
    const u32 padding = at + (heads.conv_size - 1) * count, end = (key_head + 1) * heads.head_pitch;
    ROLLED for (u32 i = padding + first; i < end; i += apart) stored[i] = 0.0f;
  }

  // `turn` counts the block's stages, which take the two places in turn from one task to the next.
  DEVICE void run(u32& turn, float rate, float dt_bias) const {
    const auto stage = [](u32 turn) { return (Token*)shared_memory() + turn % 2 * STAGE_TOKENS; };
    const u32 count = recurrence.updates, stored_after = recurrence.stored_after, trunk_end = recurrence.trunk;
    Tile tile = {}, trunk = {};
    if (recurrence.initial != ABSENT) tile.load(tile_in(recurrence.initial), layer.heads.key_dim, width());
    start_stage(0, stage(turn));
    ROLLED for (u32 first = 0; first < count; first += STAGE_TOKENS) {
      Token* tokens = stage(turn++);
      prepare_stage(first, tokens, rate, dt_bias);
      __syncthreads();  // This stage's tokens are ready, and the stage before has been applied.
      start_stage(first + STAGE_TOKENS, stage(turn));
      const u32 end = min(first + STAGE_TOKENS, count);
      ROLLED for (u32 index = first; index < end;) {
        Update update = tokens[index - first].update;
        if (index == stored_after) store(tile);
        if (index == trunk_end) trunk = tile;
        if (update.starts_branch) tile = trunk;
        // The tokens up to the next of those have a loop of their own, or each would pay for copies of registers.
        const u32 run_end = min(end, min(index < stored_after ? stored_after : end, index < trunk_end ? trunk_end : end));
        ROLLED do {
          const Update next = tokens[min(index + 1, end - 1) - first].update;
          apply(tokens[index - first], update, tile);
          update = next;
        } while (++index < run_end && !update.starts_branch);
      }
    }
    if (stored_after == count) store(tile);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    KERNEL(const Step* __restrict__ step, const float* qkv, u32 qkv_stride, const float* projected, u32 projected_stride,
           const float* __restrict__ rates, u32 rates_stride, float* pool, float* log, u32 log_stride, float* out,
           u32 out_stride, u32 key_heads, u32 value_heads, u32 key_dim, u32 value_dim, u32 conv_size, u32 head_pitch) {
  const DeltaHeads heads = {key_heads, value_heads, IS_WHOLE ? DIM : key_dim, value_dim, conv_size, head_pitch};
  const Layer layer = {heads, qkv, qkv_stride, projected, projected_stride, pool, log, log_stride, out, out_stride};
  const RecurrentStep* plan = recurrent_part(step);
  const u32 tiles = (value_dim - 1) / COLUMNS + 1, tasks = plan->recurrences * value_heads * tiles;
  const auto task_at = [&](u32 index) {
    const Recurrence& recurrence = plan->recurrence(index / tiles / value_heads);
    const u32 head = index / tiles % value_heads;
    const Update* updates = plan->updates() + recurrence.first_update;
    return DeltaTask{layer, recurrence, updates, head, head / heads.group(), index % tiles * COLUMNS};
  };
  const auto prefetch = [&](u32 index) {
    if (!IS_WHOLE || threadIdx.x > 0 || index >= tasks) return;
    const DeltaTask task = task_at(index);
    if (task.recurrence.initial != ABSENT) prefetch_to_l2(task.tile_in(task.recurrence.initial), sizeof(Tile) * THREADS);
  };
  prefetch(blockIdx.x);
  await_earlier_kernels();
  u32 turn = 0;
  ROLLED for (u32 index = blockIdx.x; index < tasks; index += gridDim.x) {
    prefetch(index + gridDim.x);
    const DeltaTask task = task_at(index);
    // A step without rows has no rates.
    task.run(turn, rates ? rates[task.head] : 0.0f, rates ? rates[rates_stride + task.head] : 0.0f);
    if (task.recurrence.stored != ABSENT) task.store_window(tiles);
  }
}
