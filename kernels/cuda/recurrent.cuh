// The layouts of recurrent.rs, and the records that recurrence_records.rs writes.
#pragma once
#include "step.cuh"

// Marks a row, an entry, a block or a count that is absent.
#define ABSENT 0xffffffffu

// Where a token's channels lie. The top bits of a source say which, and the others hold its index.
#define SOURCE_SHIFT 30
#define IN_ROW 0
#define IN_ENTRY 1
#define IN_SNAPSHOT 2

struct ConvRow {
  // Its own channels and those of its ancestors, the latest first.
  u32 window[MAX_CONV_SIZE];
  u32 entry;
  u32 initial;
};

// One token that is applied to a state. A row that has an entry is logged, and an entry without a row is replayed.
struct Update {
  u32 row, entry;
  // Whether the state first goes back to the one after the trunk.
  u32 starts_branch;
};

struct Recurrence {
  u32 first_update, updates;
  u32 initial, stored;
  // After how many updates the snapshot is stored, and the trunk ends.
  u32 stored_after, trunk;
  // The stored snapshot's tokens, the latest first.
  u32 window[MAX_CONV_SIZE];
};

// It follows the step's lists of slots. The rows follow it, then the recurrences, and then their updates.
struct RecurrentStep {
  u32 rows, recurrences;

  DEVICE const ConvRow& row(u32 index) const { return ((const ConvRow*)(this + 1))[index]; }
  DEVICE const Recurrence& recurrence(u32 index) const { return ((const Recurrence*)&row(rows))[index]; }
  DEVICE const Update* updates() const { return (const Update*)&recurrence(recurrences); }
};

DEVICE const RecurrentStep* recurrent_part(const Step* step) {
  return (const RecurrentStep*)step->word(step->slots_at[5]);
}

// A `head` is a value head.
struct DeltaHeads {
  u32 key, value, key_dim, value_dim, conv_size;
  // Values from one key head's part of a snapshot to the next.
  u32 head_pitch;

  DEVICE u32 group() const { return value / key; }
  DEVICE u32 key_width() const { return key * key_dim; }
  DEVICE u32 value_width() const { return value * value_dim; }
  DEVICE u32 channels() const { return 2 * key_width() + value_width(); }
  DEVICE u32 head_channels() const { return 2 * key_dim + group() * value_dim; }
  DEVICE u32 strength_at(u32 head) const { return channels() + value_width() + head; }
  DEVICE u32 time_step_at(u32 head) const { return strength_at(value) + head; }

  DEVICE u32 log_key_at(u32 key_head) const { return channels() + key_head * key_dim; }
  DEVICE u32 log_delta_at(u32 head) const { return log_key_at(key) + head * value_dim; }
  DEVICE u32 log_decay_at(u32 head) const { return log_delta_at(value) + head; }

  DEVICE u64 snapshot_at(u32 block) const { return (u64)block * key * head_pitch; }
  DEVICE u32 matrix_at(u32 head) const { return head / group() * head_pitch + head % group() * key_dim * value_dim; }
  DEVICE u32 window_at(u32 key_head) const { return key_head * head_pitch + group() * key_dim * value_dim; }

  // The channel that is number `index` among those of a key head.
  DEVICE u32 channel_of(u32 key_head, u32 index) const {
    if (index < 2 * key_dim) return index / key_dim * key_width() + key_head * key_dim + index % key_dim;
    return 2 * key_width() + key_head * group() * value_dim + index - 2 * key_dim;
  }

  // Where a snapshot has a channel of its last token.
  DEVICE u32 window_place(u32 channel) const {
    const u32 part = min(channel / key_width(), 2u), in_part = channel - part * key_width();
    const u32 each = part < 2 ? key_dim : group() * value_dim;
    return window_at(in_part / each) + part * key_dim + in_part % each;
  }
};

// The channels of one recurrence's tokens, as they were before the convolution.
struct Channels {
  const float* projected;
  u32 projected_stride;
  const float* log;
  u32 log_stride;
  // Null if there is no initial snapshot.
  const float* snapshot;
  u32 head_channels;

  // `place` is the channel's DeltaHeads::window_place. It only chooses an address, so that several loads can overlap.
  DEVICE float read(u32 source, u32 channel, u32 place) const {
    const u32 kind = source >> SOURCE_SHIFT, index = source & ((1u << SOURCE_SHIFT) - 1);
    const float* from = kind == IN_ROW ? projected : kind == IN_ENTRY ? log : snapshot;
    const u32 stride = kind == IN_ROW ? projected_stride : kind == IN_ENTRY ? log_stride : head_channels;
    return from ? from[(u64)index * stride + (kind == IN_SNAPSHOT ? place : channel)] : 0.0f;
  }
};
