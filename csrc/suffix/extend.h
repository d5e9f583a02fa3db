// One step of a batch of automata, with sa_spec's arrays. A GPU gives each request a thread.
#pragma once

#include "automaton.h"

namespace forerun::suffix {

// Every pointer is to memory of the device that takes the step.
struct ExtendArgs {
  Automaton* const* automata;      // [requests]; null in a row that pads the batch
  int32_t* match_lengths;          // [requests]; kFailed if an automaton is full, or its count is out of range
  int32_t* drafts;                 // [requests, draft_width], padded with zeros
  int32_t* draft_lengths;          // [requests]
  const int32_t* accepted;         // [requests, accepted_width]
  const int32_t* accepted_counts;  // [requests]
  int32_t requests, draft_width, accepted_width;
};

constexpr int32_t kFailed = -1;

FORERUN_HOST_DEVICE inline void extend_request(const ExtendArgs& args, int32_t row) {
  Automaton* automaton = args.automata[row];
  int32_t* draft = args.drafts + size_t(row) * args.draft_width;
  const int32_t count = args.accepted_counts[row];
  bool fits = automaton && count >= 0 && count <= args.accepted_width;
  for (int32_t i = 0; fits && i < count; ++i)
    fits = automaton->append(args.accepted[size_t(row) * args.accepted_width + i]);
  args.match_lengths[row] = fits ? automaton->match().length : automaton ? kFailed : 0;
  args.draft_lengths[row] = fits ? automaton->draft(draft, args.draft_width) : 0;
  for (int32_t i = 0; !fits && i < args.draft_width; ++i) draft[i] = 0;
}

// Queues the step on a CUDA stream, and so can be captured in a graph. Returns null, or why it could not.
const char* extend_on_gpu(const ExtendArgs& args, int device, void* stream);

}  // namespace forerun::suffix
