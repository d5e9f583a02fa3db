#include "speculate.h"

#include "../runtime/require.h"

namespace forerun::suffix {
namespace {

// An occurrence among the pending suffixes: what follows it, and how far back it matches the context.
struct Pending {
  const Token *next, *end;
  int matched;
};

// All occurrences of one run of tokens: those under a position in the tree, and a range of pending ones.
struct Locus {
  const Node* node;  // null if the tree has none
  int depth;
  size_t first_pending, pending;

  int count() const { return (node ? node->count : 0) + int(pending); }
};

struct Candidate {
  float prob;
  Token token;
  int32_t parent;
  Locus locus;

  bool operator<(const Candidate& other) const { return prob < other.prob; }
};

// Its vectors are kept between searches, which then allocate only their result.
class Search {
 public:
  Draft run(const Tree& tree, const Token* context, size_t length, const SpeculationParams& params) {
    tree_ = &tree;
    end_ = context + length;
    params_ = params;
    longest_ = int(std::min<size_t>(length, tree.max_depth())) - 1;
    Draft best;
    if (longest_ < 1) return best;
    find_pending();
    matches_.assign(longest_ + 1, Locus{nullptr, 0, 0, 0});
    absent_from_ = longest_ + 1;

    // A longer match has some of a shorter one's occurrences. If it has them all, its draft is the same
    // or longer, so only the last length of each such range is tried, unless the tree's depth cuts it short.
    lengths_.clear();
    for (int first = 1; first <= longest_ && match(first).count() > 0;) {
      const int last = last_with_same_count(first);
      int lowest = last;
      while (lowest > first && (params.factor < 0 || tree.max_depth() - lowest < budget(lowest))) --lowest;
      for (int length = lowest; length <= last; ++length) lengths_.push_back(length);
      first = last + 1;
    }
    for (auto length = lengths_.rbegin(); length != lengths_.rend(); ++length) {
      if (best.match_length && float(budget(*length)) <= best.score) continue;
      build_draft(*length);
      if (!best.match_length || draft_.score > best.score) best = draft_;
    }
    return best;
  }

 private:
  int budget(int length) const {
    return int(std::clamp(double(float(length) * params_.factor + params_.offset) + 1e-6, 0.0,
                          double(std::max(params_.max_tokens, 0))));
  }

  // Longest match first, so that those of any one length are a prefix of the list.
  void find_pending() {
    pending_.clear();
    monotonic_from_ = 0;
    for (int id : tree_->open_texts()) {
      const Tree::Text& text = tree_->text(id);
      const Token *first = text.tokens.data() + text.indexed, *end = text.tokens.data() + text.tokens.size();
      for (const Token* at = first; (at = std::find(at, end, end_[-1])) != end; ++at) {
        const int max_count = std::min(longest_, int(at - first) + 1);
        int matched = 1;
        while (matched < max_count && at[-matched] == end_[-1 - matched]) ++matched;
        pending_.push_back({at + 1, end, matched});
        // A match that reaches back to the first pending token may go on, and its longer runs are in the tree.
        if (matched < longest_ && matched > at - first && text.indexed > 0)
          monotonic_from_ = std::max(monotonic_from_, matched + 1);
      }
    }
    std::sort(pending_.begin(), pending_.end(),
              [](const Pending& a, const Pending& b) { return a.matched > b.matched; });
    found_ = pending_.size();
  }

  // The occurrences of the context's last `length` tokens.
  const Locus& match(int length) {
    Locus& locus = matches_[length];
    if (locus.depth == 0) {
      const auto reaches = [&](const Pending& occurrence) { return occurrence.matched >= length; };
      const size_t pending =
          std::partition_point(pending_.begin(), pending_.begin() + found_, reaches) - pending_.begin();
      locus = {length < absent_from_ ? tree_->locate(end_ - length, length) : nullptr, length, 0, pending};
      if (!locus.node && length >= monotonic_from_) absent_from_ = std::min(absent_from_, length);
    }
    return locus;
  }

  int last_with_same_count(int first) {
    const int count = match(first).count();
    int same = first, other = longest_ + 1;
    for (int64_t stride = 1; same + stride < other; stride *= 2) {
      const int length = int(same + stride);
      (match(length).count() == count ? same : other) = length;
    }
    while (other - same > 1) {
      const int length = same + (other - same) / 2;
      (match(length).count() == count ? same : other) = length;
    }
    return same;
  }

  void build_draft(int length) {
    draft_.tokens.clear();
    draft_.parents.clear();
    draft_.probs.clear();
    draft_.score = 0;
    draft_.match_length = length;
    pending_.resize(found_);
    frontier_.clear();
    Candidate taken{1, 0, -1, match(length)};
    for (int left = budget(length); left > 0; --left) {
      expand(taken, int32_t(draft_.tokens.size()) - 1, params_.branch ? left : 1);
      if (frontier_.empty()) return;
      std::pop_heap(frontier_.begin(), frontier_.end());
      taken = frontier_.back();
      frontier_.pop_back();
      if (!params_.branch) frontier_.clear();
      draft_.tokens.push_back(taken.token);
      draft_.parents.push_back(taken.parent);
      draft_.probs.push_back(taken.prob);
      draft_.score += taken.prob;
    }
  }

  // Pushes the tokens that follow `from`: all the pending ones, and the tree's `max_count` most frequent others.
  void expand(const Candidate& from, int32_t id, int max_count) {
    const Locus& locus = from.locus;
    const int total = locus.count();
    auto push_candidate = [&](Token token, const Locus& next) {
      // Rounded as Arctic Inference rounds, so that a probability right at the limit falls on the same side.
      const float count = float(next.count());
      const float prob = next.count() == total ? from.prob
                         : params_.branch      ? from.prob * count / float(total)
                                               : from.prob * (count / float(total));
      if (prob < params_.min_token_prob) return false;
      frontier_.push_back({prob, token, id, next});
      std::push_heap(frontier_.begin(), frontier_.end());
      return true;
    };
    const Node* node = locus.node;
    const bool in_edge = node && locus.depth < node->depth;
    const Token edge_token = in_edge ? tree_->tokens_of(*node)[locus.depth] : 0;

    const size_t first = pending_.size();
    for (size_t i = locus.first_pending; i < locus.first_pending + locus.pending; ++i)
      if (const Pending occurrence = pending_[i]; occurrence.next != occurrence.end)
        pending_.push_back({occurrence.next + 1, occurrence.end, 0});
    const auto token_of = [](const Pending& occurrence) { return occurrence.next[-1]; };
    std::sort(pending_.begin() + first, pending_.end(),
              [&](const Pending& a, const Pending& b) { return token_of(a) < token_of(b); });
    for (size_t begin = first, end = first; begin < pending_.size(); begin = end) {
      const Token token = token_of(pending_[begin]);
      while (end < pending_.size() && token_of(pending_[end]) == token) ++end;
      const Node* below = in_edge ? (token == edge_token ? node : nullptr)
                          : node  ? ChildLists::find(*node, token)
                                  : nullptr;
      push_candidate(token, {below, locus.depth + 1, begin, end - begin});
    }

    const auto is_pushed = [&](Token token) {
      return std::any_of(pending_.begin() + first, pending_.end(),
                         [&](const Pending& occurrence) { return token_of(occurrence) == token; });
    };
    if (in_edge) {
      if (!is_pushed(edge_token)) push_candidate(edge_token, {node, locus.depth + 1, 0, 0});
    } else if (node) {
      for (const Node* child = node->children;
           child != node->children + node->size && !child->is_end_marker() && max_count > 0; ++child, --max_count)
        if (!is_pushed(child->token) && !push_candidate(child->token, {child, locus.depth + 1, 0, 0})) break;
    }
  }

  const Tree* tree_ = nullptr;
  const Token* end_ = nullptr;  // of the context
  SpeculationParams params_{};
  int longest_ = 0;
  // The tree has no match as long as `absent_from_`. That follows from any miss at `monotonic_from_` or longer.
  int absent_from_ = 0, monotonic_from_ = 0;
  size_t found_ = 0;  // the first of `pending_` match the context; the rest belong to the current draft
  std::vector<Pending> pending_;
  std::vector<Locus> matches_;  // by length; a depth of 0 marks one not yet looked up
  std::vector<int> lengths_;
  std::vector<Candidate> frontier_;
  Draft draft_;
};

}  // namespace

Draft speculate(const Tree& tree, const Token* context, size_t length, const SpeculationParams& params) {
  const auto is_in_range = [](float x) { return x >= -1e18f && x <= 1e18f; };
  require(is_in_range(params.factor) && is_in_range(params.offset) && params.min_token_prob == params.min_token_prob,
          "max_spec_factor, max_spec_offset and min_token_prob must be finite numbers");
  static thread_local Search search;
  return search.run(tree, context, length, params);
}

}  // namespace forerun::suffix
