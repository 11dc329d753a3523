// Which of the compiled instruction sets this CPU can run, and each thread's scratch memory.
#include <algorithm>
#include <vector>

#include "kernels.h"

namespace moe_jax {

namespace paths {
extern const Path portable, avx2, avx512, avx512_vnni, avx512_bf16, neon;
}

namespace {

struct NamedPath {
  const char* name;
  const Path* path;
};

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
  if (avx2) found.push_back({"avx2", &paths::avx2});
#endif
#if defined(__aarch64__)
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
