// Reads a table file at random. Advice that a system lacks or refuses changes only the speed.
#include "tables/file.h"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <stdexcept>
#include <system_error>

namespace tensorsmith::tables {

static_assert(sizeof(off_t) == 8, "a table file may be of any size");

File::File(int descriptor, std::string path)
    : descriptor_(fcntl(descriptor, F_DUPFD_CLOEXEC, 0)), path_(std::move(path)) {
  if (descriptor_ < 0) throw std::system_error(errno, std::generic_category(), path_);
#ifdef O_NOATIME
  // Or each read would look at the clock. Only the file's owner may ask.
  fcntl(descriptor_, F_SETFL, O_NOATIME);
#endif
#ifdef POSIX_FADV_RANDOM
  posix_fadvise(descriptor_, 0, 0, POSIX_FADV_RANDOM);
#elif defined(F_RDAHEAD)
  fcntl(descriptor_, F_RDAHEAD, 0);
#endif
  uint8_t first;
  errno = 0;
  can_try_ = try_read(&first, 1, 0) || errno == EAGAIN;
}

File::~File() { close(descriptor_); }

bool File::try_read([[maybe_unused]] uint8_t* to, [[maybe_unused]] int64_t size,
                    [[maybe_unused]] int64_t offset) const {
#ifdef RWF_NOWAIT
  const iovec part{to, static_cast<size_t>(size)};
  return preadv2(descriptor_, &part, 1, offset, RWF_NOWAIT) == size;
#else
  return false;
#endif
}

void File::announce([[maybe_unused]] int64_t size, [[maybe_unused]] int64_t offset) const {
#ifdef POSIX_FADV_WILLNEED
  posix_fadvise(descriptor_, offset, size, POSIX_FADV_WILLNEED);
#elif defined(F_RDADVISE)
  radvisory range{offset, static_cast<int>(size)};
  fcntl(descriptor_, F_RDADVISE, &range);
#endif
}

void File::read(uint8_t* to, int64_t size, int64_t offset) const {
  for (int64_t done = 0; done < size;) {
    const ssize_t count = pread(descriptor_, to + done, size - done, offset + done);
    if (count == 0) refuse("was cut short: it ends before byte " + std::to_string(offset + size));
    if (count > 0) {
      done += count;
    } else if (errno != EINTR) {
      refuse("cannot be read (" + std::generic_category().message(errno) + ")");
    }
  }
}

void File::refuse(const std::string& problem) const {
  throw std::runtime_error("tensorsmith artifact: " + path_ + " " + problem);
}

}  // namespace tensorsmith::tables
