// A step as the host plans it. step.rs writes the same records.
//
// A replayed launch covers more rows than the step has, so kernels take their counts from here.
#pragma once
#include "common.cuh"

#define BF16_NAN 0x7fc0

// Marks a feed that names a slot of the sampled tokens and a rank among its candidates, not a token.
#define FEED_IS_SAMPLED 0x80000000u
#define FEED_RANK_SHIFT 24

// Marks a row whose keys are not split among blocks.
#define NO_PARTIALS 0xffffffffu

struct Row {
  u32 feed;
  u32 position;
  // Where its KV goes in the pool.
  u32 slot;
  // The position that its window ends at, and the end of its block. Outside a block draft both follow from its own.
  u32 window_position, block_end;
  // Where the row's splits of attention lie among the partial results.
  u32 first_partial;

  DEVICE u32 last_seen(u32 is_bidirectional) const { return is_bidirectional ? block_end - 1 : position; }
};

// A run of the step's edits and masks.
struct Words {
  u32 at, len;
};

struct LogitsEdits {
  float repetition;
  Words edits[2];
  Words mask;

  DEVICE bool is_empty() const { return edits[0].len + edits[1].len + mask.len == 0; }
};

// Marks a sample request that has no token given.
#define NOT_GIVEN 0xffffffffu

struct SampleRequest {
  u32 row;
  u32 slot;
  u32 position;
  u32 key_low, key_high;
  float temperature;
  u32 top_k;
  float top_p;
  float min_p;
  u32 top_logprobs;
  u32 reports_processed;
  u32 given;
  u32 candidates;
  LogitsEdits logits_edits;
};

// Some queries of one sequence against some of its keys, to be done for each KV head. A sequence's
// queries for a KV head are numbered row by row, and within a row by head.
struct Task {
  u32 first_row;
  // The earliest among its rows.
  u32 window_position;
  u32 table;
  u32 first_query, queries;
  u32 first_key, end_key;
  u32 is_partial;
  // Keys from position `in_place` on are displaced. Their slots follow the block tables, from `displaced` on.
  u32 in_place, displaced;
};

struct Ranked {
  u32 token;
  float logprob;
};

struct SampledToken {
  Ranked chosen;
  // A given token's, from 1. Otherwise 0.
  u32 rank;
  u32 listed;
  Ranked top[MAX_TOP_LOGPROBS];
};

// Marks a row that has no slot in a pool of states.
#define NO_SLOT 0xffffffffu

struct Step {
  u32 rows, requests, tasks;
  // In words from the start. The rows follow this header.
  u32 requests_at, tasks_at, blocks_at;
  // Where each list of slots starts, and where the last ends. The records of recurrent.cuh start there.
  u32 slots_at[6];

  DEVICE const Row& row(u32 index) const { return ((const Row*)(this + 1))[index]; }
  DEVICE u32 token(u32 index, const SampledToken* sampled) const {
    const u32 feed = row(index).feed;
    if (!(feed & FEED_IS_SAMPLED)) return feed;
    const SampledToken& from = sampled[feed & ((1u << FEED_RANK_SHIFT) - 1)];
    const u32 rank = (feed & ~FEED_IS_SAMPLED) >> FEED_RANK_SHIFT;
    return rank > 0 && rank < from.listed ? from.top[rank].token : from.chosen.token;
  }
  DEVICE const SampleRequest& request(u32 index) const { return ((const SampleRequest*)word(requests_at))[index]; }
  DEVICE const Task& task(u32 index) const { return ((const Task*)word(tasks_at))[index]; }
  DEVICE const u32* table(u32 start) const { return word(blocks_at) + start; }
  // Where one of a task's keys lies in the pool.
  DEVICE u32 slot_of(const Task& task, u32 key) const {
    if (key >= task.in_place) return table(task.displaced)[key - task.in_place];
    return table(task.table)[key / BLOCK_TOKENS] * BLOCK_TOKENS + key % BLOCK_TOKENS;
  }
  DEVICE u32 state_slot(u32 list, u32 row) const {
    return slots_at[list] + row < slots_at[list + 1] ? *word(slots_at[list] + row) : NO_SLOT;
  }
  DEVICE const u32* word(u32 index) const { return (const u32*)this + index; }
};

// One layer of a KV pool. A page holds, for each head, the keys of its slots and then their
// values, each in `pitch` bfloat16 values: the head's size, padded with zeros to whole 16 bytes.
struct Pages {
  u16* values;
  u32 heads;
  u32 pitch;

  DEVICE Pages(u16* values, u32 heads, u32 dim)
      : values(values), heads(heads), pitch((dim + 7) / 8 * 8) {}

  DEVICE u16* key(u32 block, u32 head, u32 slot) const {
    return values + (((u64)block * heads + head) * 2 * BLOCK_TOKENS + slot) * pitch;
  }
  DEVICE u32 key_to_value() const { return BLOCK_TOKENS * pitch; }
  // In a pool of states, where a slot's keys and values together hold one row.
  DEVICE u16* state(u32 state_slot, u32 column) const {
    u16* start = key(state_slot / BLOCK_TOKENS, column / (2 * pitch), state_slot % BLOCK_TOKENS);
    return start + column / pitch % 2 * key_to_value() + column % pitch;
  }
};

// The same with eight bits: each head's keys and values in `pitch` bytes each, and then the scales
// of both in bfloat16.
struct Int8Pages {
  signed char* codes;
  u32 heads;
  u32 pitch;

  DEVICE Int8Pages(const Pages& pages)
      : codes((signed char*)pages.values), heads(pages.heads), pitch(pages.pitch) {}

  DEVICE signed char* start(u32 block, u32 head) const {
    return codes + ((u64)block * heads + head) * 2 * BLOCK_TOKENS * (pitch + 2);
  }
  // Values have the slots from BLOCK_TOKENS on.
  DEVICE signed char* of(u32 block, u32 head, u32 slot) const { return start(block, head) + slot * pitch; }
  DEVICE u16* scale(u32 block, u32 head, u32 slot) const { return (u16*)of(block, head, 2 * BLOCK_TOKENS) + slot; }
};
