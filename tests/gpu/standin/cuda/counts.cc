// Counts what a process does on its cards, and writes that as JSON.
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <fstream>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "standin.h"

namespace standin {
namespace {

using Tally = std::map<std::string, long>;

struct Counts {
  std::mutex lock;
  std::set<int> cards_used;
  long copies[3] = {}, bytes[3] = {};  // indexed by Direction
  long waits = 0;
  Tally operations, uncomputed;
};

// Never destroyed, since other threads still count while the process exits.
Counts& counts = *new Counts;
pid_t reporting_process;

std::string json(const Tally& tally) {
  std::string text;
  for (const auto& [name, count] : tally) {
    text += (text.empty() ? "\"" : ", \"") + name + "\": " + std::to_string(count);
  }
  return "{" + text + "}";
}

std::string json(const long (&by_direction)[3]) {
  return json(Tally{{"to_device", by_direction[kToDevice]},
                    {"to_host", by_direction[kToHost]},
                    {"on_device", by_direction[kOnDevice]}});
}

std::string json(const std::set<int>& cards) {
  std::string text;
  for (int card : cards) text += (text.empty() ? "" : ", ") + std::to_string(card);
  return "[" + text + "]";
}

std::string report() {
  std::lock_guard<std::mutex> held(counts.lock);
  return "{\n  \"cards_used\": " + json(counts.cards_used) +
         ",\n  \"copies\": " + json(counts.copies) +
         ",\n  \"bytes\": " + json(counts.bytes) +
         ",\n  \"waits\": " + std::to_string(counts.waits) +
         ",\n  \"operations\": " + json(counts.operations) +
         ",\n  \"uncomputed\": " + json(counts.uncomputed) + "\n}\n";
}

void write_report() {
  if (getpid() != reporting_process) return;  // a forked child inherits the exit handler
  static const auto& path = *new std::string(setting("STANDIN_REPORTS") + "/" + std::to_string(getpid()));
  static auto& written = *new std::string;
  static std::mutex writing;
  std::lock_guard<std::mutex> held(writing);
  std::string text = report();
  if (text == written) return;
  std::ofstream(path + ".partial") << text;
  rename((path + ".partial").c_str(), (path + ".json").c_str());
  written = text;
}

// Ray kills its workers, so a report that is only written at exit would be lost.
void keep_writing_reports() {
  while (true) {
    write_report();
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
}

}  // namespace

void start_reports() {
  static std::once_flag once;
  if (setting("STANDIN_REPORTS").empty()) return;
  std::call_once(once, [] {
    reporting_process = getpid();
    atexit(write_report);
    std::thread(keep_writing_reports).detach();
  });
}

void count_copy(Direction direction, size_t bytes) {
  std::lock_guard<std::mutex> held(counts.lock);
  counts.copies[direction]++;
  counts.bytes[direction] += bytes;
}

void count_wait() {
  std::lock_guard<std::mutex> held(counts.lock);
  counts.waits++;
}

void count_uncomputed(const char* name) {
  std::lock_guard<std::mutex> held(counts.lock);
  if (counts.uncomputed.empty()) {
    fprintf(stderr, "stand-in GPU: %.80s computed nothing, so values may be wrong from here on.\n", name);
  }
  counts.uncomputed[name]++;
  counts.cards_used.insert(visible_cards().at(current_device));
}

// Called by each twin.
extern "C" void standin_count_operation(int device, const char* name) {
  std::lock_guard<std::mutex> held(counts.lock);
  counts.operations[name]++;
  counts.cards_used.insert(visible_cards().at(device));
}

// The body of each generated stub: it succeeds and does nothing.
extern "C" int standin_stub(const char* name, int computes) {
  static const bool is_logged = !setting("STANDIN_LOG").empty();
  if (is_logged) fprintf(stderr, "stand-in GPU: stub %s\n", name);
  if (computes) count_uncomputed(name);
  return 0;
}

extern "C" const char* standin_report() {
  static thread_local std::string text;
  text = report();
  return text.c_str();
}

}  // namespace standin
