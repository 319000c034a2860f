#include "core/file_guard.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <mutex>

#include "core/error.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

namespace pflash {
namespace {

// The handler may lock it: a fault comes from reading a mapping, which no holder of the lock does.
std::mutex lock;
std::map<uintptr_t, FileGuard*> guards;  // by their ends
struct sigaction earlier_handler;

bool differ(timespec a, timespec b) { return a.tv_sec != b.tv_sec || a.tv_nsec != b.tv_nsec; }

}  // namespace

FileGuard::FileGuard(const void* mapping, size_t bytes, int descriptor, std::string path)
    : begin_(reinterpret_cast<uintptr_t>(mapping)), bytes_(bytes), path_(std::move(path)) {
  require(fstat(descriptor, &seen_) == 0, "the file cannot be examined");
  descriptor_ = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
  require(descriptor_ >= 0, "too many files are open");
  static std::once_flag once;
  std::call_once(once, [] {
    struct sigaction handler = {};
    handler.sa_sigaction = on_bus_error;
    handler.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &handler, &earlier_handler);
  });
  const std::lock_guard held(lock);
  guards[begin_ + bytes_] = this;
}

FileGuard::~FileGuard() {
  const std::lock_guard held(lock);
  guards.erase(begin_ + bytes_);
  close(descriptor_);
}

void FileGuard::require_unchanged(const void* address) {
  const std::lock_guard held(lock);
  FileGuard* guard = guarding(address);
  if (guard && (guard->is_changed_ = guard->is_changed_ || guard->was_written())) {
    throw Error(guard->path_ +
                " was overwritten or became unreadable while it was in use; start again to load it anew");
  }
}

void FileGuard::release(const void* address, size_t bytes) {
  const std::lock_guard held(lock);
  const uintptr_t start = reinterpret_cast<uintptr_t>(address), in_page = start % sysconf(_SC_PAGESIZE);
  if (guarding(address)) madvise(reinterpret_cast<void*>(start - in_page), in_page + bytes, MADV_DONTNEED);
}

FileGuard* FileGuard::guarding(const void* address) {
  const auto at = reinterpret_cast<uintptr_t>(address);
  const auto found = guards.upper_bound(at);
  return found != guards.end() && found->second->begin_ <= at ? found->second : nullptr;
}

void FileGuard::on_bus_error(int, siginfo_t* fault, void*) {
  if (fault->si_code == BUS_ADRERR) {
    const std::lock_guard held(lock);
    if (FileGuard* guard = guarding(fault->si_addr)) {
      guard->is_changed_ = true;
      void* begin = reinterpret_cast<void*>(guard->begin_);
      if (mmap(begin, guard->bytes_, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == begin) return;
    }
  }
  sigaction(SIGBUS, &earlier_handler, nullptr);
  raise(SIGBUS);
}

// A writer can put the modification time back, but not the change time. A new name, link, owner or mode moves that too.
bool FileGuard::was_written() {
  struct stat now, named;
  if (fstat(descriptor_, &now) != 0 || now.st_size != seen_.st_size || differ(now.st_mtim, seen_.st_mtim)) return true;
  if (!differ(now.st_ctim, seen_.st_ctim)) return false;
  const bool is_explained = now.st_nlink != seen_.st_nlink || now.st_mode != seen_.st_mode ||
                            now.st_uid != seen_.st_uid || now.st_gid != seen_.st_gid ||
                            stat(path_.c_str(), &named) != 0 || named.st_ino != now.st_ino;
  seen_ = now;
  return !is_explained;
}

}  // namespace pflash
