#include "speculate.h"

#include "../runtime/require.h"

namespace forerun::suffix {
namespace {

// An occurrence among the pending suffixes: what follows it, and how far back it matches the context.
struct Pending {
  const Token *next, *end;
  int matched;
};

// All occurrences of one run of tokens: those under a place in the tree, and a range of pending ones.
struct Place {
  const Node* node;  // null if the tree has none
  int depth;
  size_t first_pending, pending;

  int count() const { return (node ? node->count : 0) + int(pending); }
};

struct Candidate {
  float chance;
  Token token;
  int32_t parent;
  Place place;

  bool operator<(const Candidate& other) const { return chance < other.chance; }
};

// Its vectors are kept between searches, which then allocate only their result.
class Search {
 public:
  Guess run(const Tree& tree, const Token* context, size_t length, const Limits& limits) {
    tree_ = &tree, end_ = context + length, limits_ = limits;
    longest_ = int(std::min<size_t>(length, tree.max_depth())) - 1;
    Guess best;
    if (longest_ < 1) return best;
    find_pending();
    matches_.assign(longest_ + 1, Place{nullptr, 0, 0, 0});
    absent_from_ = longest_ + 1;

    // A longer match has some of a shorter one's occurrences. If it has them all, its draft is the same
    // or longer, so only the last length of each such stretch is tried, unless the tree's depth cuts it short.
    lengths_.clear();
    for (int first = 1; first <= longest_ && match(first).count() > 0;) {
      const int last = end_of_stretch(first);
      int lowest = last;
      while (lowest > first && (limits.factor < 0 || tree.max_depth() - lowest < budget(lowest))) --lowest;
      for (int length = lowest; length <= last; ++length) lengths_.push_back(length);
      first = last + 1;
    }
    for (auto length = lengths_.rbegin(); length != lengths_.rend(); ++length) {
      if (best.match_length && float(budget(*length)) <= best.score) continue;
      draft(*length);
      if (!best.match_length || guess_.score > best.score) best = guess_;
    }
    return best;
  }

 private:
  int budget(int length) const {
    return int(std::clamp(double(float(length) * limits_.factor + limits_.offset) + 1e-6, 0.0, double(std::max(limits_.max_tokens, 0))));
  }

  // Longest match first, so that those of any one length are a prefix of the list.
  void find_pending() {
    pending_.clear();
    enters_tree_at_ = 0;
    for (int number : tree_->open_texts()) {
      const Tree::Text& text = tree_->text(number);
      const Token *first = text.tokens.data() + text.indexed, *end = text.tokens.data() + text.tokens.size();
      for (const Token* at = first; (at = std::find(at, end, end_[-1])) != end; ++at) {
        const int most = std::min(longest_, int(at - first) + 1);
        int matched = 1;
        while (matched < most && at[-matched] == end_[-1 - matched]) ++matched;
        pending_.push_back({at + 1, end, matched});
        // A match that reaches back to the first pending token may go on, and its longer runs are in the tree.
        if (matched < longest_ && matched > at - first && text.indexed > 0) enters_tree_at_ = std::max(enters_tree_at_, matched + 1);
      }
    }
    std::sort(pending_.begin(), pending_.end(), [](const Pending& a, const Pending& b) { return a.matched > b.matched; });
    found_ = pending_.size();
  }

  // The occurrences of the context's last `length` tokens.
  const Place& match(int length) {
    Place& place = matches_[length];
    if (place.depth == 0) {
      const auto reaches = [&](const Pending& occurrence) { return occurrence.matched >= length; };
      const size_t pending = std::partition_point(pending_.begin(), pending_.begin() + found_, reaches) - pending_.begin();
      place = {length < absent_from_ ? tree_->locate(end_ - length, length) : nullptr, length, 0, pending};
      if (!place.node && length >= enters_tree_at_) absent_from_ = std::min(absent_from_, length);
    }
    return place;
  }

  int end_of_stretch(int first) {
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

  void draft(int length) {
    guess_.tokens.clear(), guess_.parents.clear(), guess_.chances.clear();
    guess_.score = 0, guess_.match_length = length;
    pending_.resize(found_);
    frontier_.clear();
    Candidate taken{1, 0, -1, match(length)};
    for (int left = budget(length); left > 0; --left) {
      expand(taken, int32_t(guess_.tokens.size()) - 1, limits_.branch ? left : 1);
      if (frontier_.empty()) return;
      std::pop_heap(frontier_.begin(), frontier_.end());
      taken = frontier_.back();
      frontier_.pop_back();
      if (!limits_.branch) frontier_.clear();
      guess_.tokens.push_back(taken.token), guess_.parents.push_back(taken.parent), guess_.chances.push_back(taken.chance);
      guess_.score += taken.chance;
    }
  }

  // Offers the tokens that follow `from`: all that a pending occurrence has, and the tree's `most` commonest others.
  void expand(const Candidate& from, int32_t number, int most) {
    const Place& place = from.place;
    const int total = place.count();
    auto offer = [&](Token token, const Place& next) {
      // Rounded as Arctic Inference rounds, so that a chance right at the limit falls on the same side.
      const float count = float(next.count());
      const float chance = next.count() == total ? from.chance : limits_.branch ? from.chance * count / float(total) : from.chance * (count / float(total));
      if (chance < limits_.min_chance) return false;
      frontier_.push_back({chance, token, number, next});
      std::push_heap(frontier_.begin(), frontier_.end());
      return true;
    };
    const Node* node = place.node;
    const bool in_edge = node && place.depth < node->depth;
    const Token edge_token = in_edge ? tree_->tokens_of(*node)[place.depth] : 0;

    const size_t first = pending_.size();
    for (size_t i = place.first_pending; i < place.first_pending + place.pending; ++i)
      if (const Pending occurrence = pending_[i]; occurrence.next != occurrence.end) pending_.push_back({occurrence.next + 1, occurrence.end, 0});
    const auto token_of = [](const Pending& occurrence) { return occurrence.next[-1]; };
    std::sort(pending_.begin() + first, pending_.end(), [&](const Pending& a, const Pending& b) { return token_of(a) < token_of(b); });
    for (size_t begin = first, end = first; begin < pending_.size(); begin = end) {
      const Token token = token_of(pending_[begin]);
      while (end < pending_.size() && token_of(pending_[end]) == token) ++end;
      const Node* below = in_edge ? (token == edge_token ? node : nullptr) : node ? Children::find(*node, token) : nullptr;
      offer(token, {below, place.depth + 1, begin, end - begin});
    }

    const auto is_offered = [&](Token token) {
      return std::any_of(pending_.begin() + first, pending_.end(), [&](const Pending& occurrence) { return token_of(occurrence) == token; });
    };
    if (in_edge) {
      if (!is_offered(edge_token)) offer(edge_token, {node, place.depth + 1, 0, 0});
    } else if (node) {
      for (const Node* child = node->children; child != node->children + node->size && !child->is_ending() && most > 0; ++child, --most)
        if (!is_offered(child->token) && !offer(child->token, {child, place.depth + 1, 0, 0})) break;
    }
  }

  const Tree* tree_ = nullptr;
  const Token* end_ = nullptr;  // of the context
  Limits limits_{};
  int longest_ = 0;
  // The tree has no match as long as `absent_from_`. That follows from any miss at `enters_tree_at_` or longer.
  int absent_from_ = 0, enters_tree_at_ = 0;
  size_t found_ = 0;  // the first of `pending_` match the context; the rest belong to the draft in hand
  std::vector<Pending> pending_;
  std::vector<Place> matches_;  // by length; a depth of 0 marks one not yet looked up
  std::vector<int> lengths_;
  std::vector<Candidate> frontier_;
  Guess guess_;
};

}  // namespace

Guess speculate(const Tree& tree, const Token* context, size_t length, const Limits& limits) {
  const auto is_moderate = [](float x) { return x >= -1e18f && x <= 1e18f; };
  require(is_moderate(limits.factor) && is_moderate(limits.offset) && limits.min_chance == limits.min_chance,
          "max_spec_factor, max_spec_offset and min_token_prob must be finite numbers");
  static thread_local Search search;
  return search.run(tree, context, length, limits);
}

}  // namespace forerun::suffix
