// kernel_twins avx2|avx512|amx|neon|gpu|gpu_common|gpu_portable [short|full [PART OF A NAME [SEED]]]. Exits with 77
// if this machine cannot run those kernels.
#include <cstdio>

#include "backends.h"
#include "self_test/self_test.h"

using namespace pflash;

int main(int count, char** arguments) {
  std::shared_ptr<Backend> fast;
  try {
    fast = test::open_backend(count > 1 ? arguments[1] : "gpu");
  } catch (const Error& error) {
    std::printf("skipped: %s\n", error.what());
    return test::kSkipped;
  }
  const test::Verdict verdict =
      test::self_test(*fast, count > 2 && std::string(arguments[2]) == "short", {}, count > 3 ? arguments[3] : "",
                      count > 4 ? std::stoul(arguments[4]) : test::kUsualSeed);
  for (const std::string& pass : verdict.narrow_passes) std::printf("narrow %s\n", pass.c_str());
  for (const std::string& failure : verdict.failures) std::printf("FAILED %s\n", failure.c_str());
  std::printf("%s\n%d passed, %zu failed\n", fast->description().c_str(), verdict.passed, verdict.failures.size());
  return !verdict.failures.empty() || verdict.passed == 0;
}
