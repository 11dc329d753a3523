// Which of the compiled instruction sets this CPU can run, and each thread's scratch memory.
#include <algorithm>
#include <vector>

#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

namespace moe_jax {

namespace paths {
extern const Path portable, avx2, avx2_vnni, avx512, avx512_vnni, avx512_bf16, neon, neon_dot;
}

namespace {

struct NamedPath {
  const char* name;
  const Path* path;
};

#if defined(__x86_64__)
// Clang 17's `__builtin_cpu_supports` does not know it.
bool has_avx_vnni() {
  unsigned features, other;
  return __get_cpuid_count(7, 1, &features, &other, &other, &other) && features & bit_AVXVNNI;
}
#elif defined(__aarch64__) && defined(__linux__)
bool has_dot_product() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(__aarch64__) && defined(__APPLE__)
bool has_dot_product() { return true; }  // Every Arm Mac has it.
#elif defined(__aarch64__)
bool has_dot_product() { return false; }
#endif

// The fastest comes first.
std::vector<NamedPath> detect() {
  std::vector<NamedPath> found;
#if defined(__x86_64__)
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                __builtin_cpu_supports("avx512vl");
  bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  if (vnni && __builtin_cpu_supports("avx512bf16")) found.push_back({"avx512_bf16", &paths::avx512_bf16});
  if (vnni) found.push_back({"avx512_vnni", &paths::avx512_vnni});
  if (avx512) found.push_back({"avx512", &paths::avx512});
  if (avx2 && has_avx_vnni()) found.push_back({"avx2_vnni", &paths::avx2_vnni});
  if (avx2) found.push_back({"avx2", &paths::avx2});
#endif
#if defined(__aarch64__)
  if (has_dot_product()) found.push_back({"neon_dot", &paths::neon_dot});
  found.push_back({"neon", &paths::neon});
#else
  found.push_back({"portable", &paths::portable});
#endif
  return found;
}

const std::vector<NamedPath>& runnable() {
  static const std::vector<NamedPath> found = detect();
  return found;
}

}  // namespace

#if defined(__x86_64__)
const bool kStreamsPastCaches = (__builtin_cpu_init(), __builtin_cpu_is("amd"));
#else
const bool kStreamsPastCaches = false;
#endif

const Path& find_path(Size rank) { return *runnable()[std::clamp<Size>(rank, 0, runnable().size() - 1)].path; }

void* scratch(Buffer buffer, Size bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> buffers[int(Buffer::count)];
  std::vector<Line>& lines = buffers[int(buffer)];
  if (Size needed = ceil_div(bytes, sizeof(Line)); needed > Size(lines.size())) lines.resize(needed);
  return lines.data();
}

// Null after the last.
extern "C" __attribute__((visibility("default"))) const char* moe_jax_path_name(unsigned rank) {
  return rank < runnable().size() ? runnable()[rank].name : nullptr;
}

}  // namespace moe_jax
