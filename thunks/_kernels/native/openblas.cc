// Finds routines in this library's own copy of OpenBLAS.
#include <dlfcn.h>

#include <string>
#include <unordered_map>

#include "kernel.h"

extern "C" const char* OPENBLAS(openblas_get_config)();

namespace thunks {
namespace {

#define QUOTE(text) #text
#define QUOTE_EXPANDED(text) QUOTE(text)

// Asked by its handle, it gives its own BLAS rather than the functions of that name in blas.cc.
void* openblas() {
  Dl_info info;
  dladdr(reinterpret_cast<void*>(OPENBLAS(openblas_get_config)), &info);
  return dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
}
void* const handle = openblas();

}  // namespace

void* routine(char prefix, const char* name) {
  thread_local std::unordered_map<std::uint64_t, void*> known;
  void*& address = known[std::uint64_t(reinterpret_cast<std::uintptr_t>(name)) << 8 | prefix];
  if (!address)
    address = dlsym(handle, (QUOTE_EXPANDED(OPENBLAS()) + (prefix + std::string(name)) + '_').c_str());
  if (!address) raise("OpenBLAS does not have", name);
  return address;
}

}  // namespace thunks
