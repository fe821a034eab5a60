// What the engine asks of the CPU and of Linux.
#pragma once

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "doccc/cpu/model.h"

#if defined(__x86_64__)
#include <cpuid.h>
#else
#include <sys/auxv.h>
#endif

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)
#endif

namespace doccc {

#if defined(__x86_64__)

inline bool supports(Level level) {
  auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_FMA | bit_F16C | bit_MOVBE)) return false;
  if (!__get_cpuid(0x80000001, &a, &b, &c, &d) || !has(c, bit_LZCNT)) return false;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(b, bit_AVX2 | bit_BMI | bit_BMI2)) return false;

  unsigned saved;  // the registers that the system keeps across a switch of threads
  asm("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  const unsigned parts = bit_AVX512F | bit_AVX512CD | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL;
  const bool avx2 = has(saved, 0x06), avx512 = has(saved, 0xe6) && has(b, parts);
  const bool avx512_vnni = avx512 && has(c, bit_AVX512VNNI);
  const unsigned newer = __get_cpuid_count(7, 1, &a, &b, &c, &d) ? a : 0;
  switch (level) {
    case Level::avx2: return avx2;
    case Level::avx2_vnni: return avx2 && has(newer, bit_AVXVNNI);
    case Level::avx512: return avx512;
    case Level::avx512_vnni: return avx512_vnni;
    case Level::avx512_bf16: return avx512_vnni && has(newer, bit_AVX512BF16);
    default: return false;
  }
}

inline void relax() { asm volatile("pause"); }

// The rounding mode and the treatment of denormals, which each thread has for itself.
inline uint64_t float_mode() { return __builtin_ia32_stmxcsr(); }
inline void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
constexpr uint64_t kStandardFloatMode = 0x1f80;

#else

inline bool supports(Level level) { return level == Level::neon || (getauxval(AT_HWCAP) & HWCAP_ASIMDDP); }

inline void relax() { asm volatile("yield"); }

inline uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
inline void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
constexpr uint64_t kStandardFloatMode = 0;

#endif

inline double now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

// Sleeps if `word` still holds `seen`. It may return for no reason.
inline void sleep_on(int* word, int seen, const timespec* longest = nullptr) {
  syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, seen, longest);
}

inline void wake_all(int* word) { syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT32_MAX); }

// The number at `position` in a file of numbers; zero if there is none.
inline long number_in(const char* folder, const char* name, int position = 0) {
  char path[4200];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  char line[128] = "";
  if (FILE* file = fopen(path, "re")) {
    if (!fgets(line, sizeof line, file)) line[0] = 0;
    fclose(file);
  }
  // fscanf and strtol would tie the library to a recent glibc.
  char* rest = line;
  for (int skipped = 0; skipped < position; ++skipped) strtod(rest, &rest);
  return long(strtod(rest, nullptr));
}

// `cores`, or fewer if the control group in `folder` or one above it has a smaller quota.
inline int within_quota(int cores, char* folder, size_t root_length) {
  for (char* end = folder + strlen(folder); end && end >= folder + root_length; end = strrchr(folder, '/')) {
    *end = 0;
    long quota = number_in(folder, "cpu.max"), period = number_in(folder, "cpu.max", 1);
    if (quota <= 0)
      quota = number_in(folder, "cpu.cfs_quota_us"), period = number_in(folder, "cpu.cfs_period_us");
    if (quota > 0 && period > 0 && quota / period < cores) cores = quota < period ? 1 : quota / period;
  }
  return cores;
}

// `groups` lists the process's control groups, of either version, and `mount` is where they are mounted.
inline int within_quotas(int cores, const char* groups, const char* mount) {
  FILE* file = fopen(groups, "re");
  if (!file) return cores;
  for (char line[2048], folder[4096]; fgets(line, sizeof line, file);) {
    line[strcspn(line, "\n")] = 0;
    char* controllers = strchr(line, ':');
    char* path = controllers ? strchr(++controllers, ':') : nullptr;
    if (!path) continue;
    *path++ = 0;
    if (*controllers && !strstr(controllers, "cpu")) continue;
    const int root_length = snprintf(folder, 2048, *controllers ? "%s/%s" : "%s", mount, controllers);
    if (root_length >= 2048) continue;
    strcpy(folder + root_length, path);
    cores = within_quota(cores, folder, root_length);
  }
  fclose(file);
  return cores;
}

struct Cores {
  cpu_set_t sets[4];

  // Those that this thread may run on.
  static Cores allowed() {
    Cores cores{};
    sched_getaffinity(0, sizeof sets, cores.sets);
    return cores;
  }

  int count() const { return CPU_COUNT_S(sizeof sets, sets); }

  // One of `parts` equal shares of all these but `taken`.
  Cores share(int part, int parts, int taken) const {
    Cores result{};
    for (int core = 0, seen = 0, total = count(); total > 0; ++core) {
      if (!CPU_ISSET_S(core, sizeof sets, sets)) continue;
      --total;
      if (core != taken && seen++ % parts == part) CPU_SET_S(core, sizeof sets, result.sets);
    }
    return result;
  }

  void confine(pthread_t thread) const { pthread_setaffinity_np(thread, sizeof sets, sets); }
};

inline int usable_cores() {
  const int cores = Cores::allowed().count();
  return within_quotas(cores > 0 ? cores : 1, "/proc/self/cgroup", "/sys/fs/cgroup");
}

// Zeroed memory that costs nothing until it is touched. Large blocks ask for huge pages.
struct Pages {
  char* start;
  void* mapping;
  size_t mapped_bytes;

  bool allocate(size_t bytes) {
    constexpr size_t huge = 2 << 20;
    const bool is_large = bytes >= huge / 4;
    const size_t length = is_large ? (bytes + 2 * huge - 1) / huge * huge : bytes + 1;
    void* pages = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return false;
    *this = {static_cast<char*>(pages), pages, length};
    if (is_large) {
      start += -reinterpret_cast<uintptr_t>(start) % huge;
      madvise(start, length - huge, MADV_HUGEPAGE);
    }
    ASAN_POISON_MEMORY_REGION(mapping, mapped_bytes);
    ASAN_UNPOISON_MEMORY_REGION(start, bytes);
    return true;
  }

  void release() {
    ASAN_UNPOISON_MEMORY_REGION(mapping, mapped_bytes);
    if (mapping) munmap(mapping, mapped_bytes);
    *this = {};
  }
};

}  // namespace doccc
