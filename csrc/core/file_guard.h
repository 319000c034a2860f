// Weights are read from mapped files, which another program may overwrite or cut short at any moment.
#pragma once

#include <sys/stat.h>

#include <csignal>
#include <cstdint>
#include <string>

namespace pflash {

// While it lives, a page that the file has lost reads as zeros, and does not end the process with SIGBUS. So whoever
// has read from a mapping must then call `require_unchanged`.
class FileGuard {
 public:
  FileGuard(const void* mapping, size_t bytes, int descriptor, std::string path);
  ~FileGuard();
  FileGuard(const FileGuard&) = delete;
  FileGuard& operator=(const FileGuard&) = delete;

  // Both do nothing for an address that is in no guarded file.
  static void require_unchanged(const void* address);
  // Takes pages that have been copied off this process's account. They stay in the system's cache.
  static void release(const void* address, size_t bytes);

 private:
  static FileGuard* guarding(const void* address);
  static void on_bus_error(int, siginfo_t* fault, void*);
  bool was_written();

  uintptr_t begin_;
  size_t bytes_;
  int descriptor_;
  std::string path_;
  struct stat seen_;
  bool is_changed_ = false;
};

}  // namespace pflash
