// What is wrong with a checkpoint, collected so that one fault does not hide the next.
#pragma once

#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

#include "base/error.h"

namespace blockscale {

// Sentences in the order of their first report.
class Sentences {
 public:
  void add(std::string sentence) {
    if (seen_.insert(sentence).second) all_.push_back(std::move(sentence));
  }
  const std::vector<std::string>& all() const { return all_; }

 private:
  std::vector<std::string> all_;
  std::unordered_set<std::string> seen_;
};

struct Findings {
  Sentences faults;
  Sentences warnings;   // What is odd but may be meant, and what could not be checked in one way but was in another.
  Sentences unchecked;  // Weights that may be sound, but that could not be checked at all.

  // Whether the step came to its end. A damaged file is a fault, and what is sound but beyond us is a warning.
  template <class Step>
  bool attempt(const Step& step) {
    return attempt(step, warnings);
  }

  template <class Step>
  bool attempt(const Step& step, Sentences& unsupported) {
    try {
      step();
      return true;
    } catch (const Error& error) {
      if (error.status() == Status::kBadFile) {
        faults.add(error.what());
      } else if (error.status() == Status::kUnsupported) {
        unsupported.add(fmt::format("not checked: {}", error.what()));
      } else {
        throw;
      }
      return false;
    }
  }
};

}  // namespace blockscale
