// An open table file. It is read and never mapped, so it adds nothing resident and cannot raise SIGBUS.
#pragma once

#include <cstdint>
#include <string>

namespace tensorsmith::tables {

class File {
 public:
  // Keeps a descriptor of its own, so it goes on reading the same file whatever becomes of `path`.
  File(int descriptor, std::string path);
  File(const File&) = delete;
  ~File();

  // Whether the system can be asked for bytes only if it has them in memory.
  bool can_try() const { return can_try_; }
  bool try_read(uint8_t* to, int64_t size, int64_t offset) const;
  // Starts the disk on these bytes, and does not wait.
  void announce(int64_t size, int64_t offset) const;
  void read(uint8_t* to, int64_t size, int64_t offset) const;

  // Throws the error that the runtime knows as the artifact's fault.
  [[noreturn]] void refuse(const std::string& problem) const;

 private:
  int descriptor_;
  std::string path_;
  bool can_try_ = false;
};

}  // namespace tensorsmith::tables
