// Shared libraries, as Linux and Windows open them.
#include "launcher.h"

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

void *system_open_driver(char *why_not, size_t size) {
  // The driver installs it in System32. A file of that name in the current folder is not the driver.
  void *library = LoadLibraryExW(L"nvcuda.dll", NULL, LOAD_LIBRARY_SEARCH_SYSTEM32);
  if (!library) snprintf(why_not, size, "(nvcuda.dll: Windows error %lu). Install it", GetLastError());
  return library;
}

void *system_symbol(void *library, const char *name) { return (void *)GetProcAddress(library, name); }

bool system_is_loaded(const char *name) { return GetModuleHandleA(name) != NULL; }

#else
#include <dlfcn.h>

void *system_open_driver(char *why_not, size_t size) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) snprintf(why_not, size, "(%.400s). Install it, or give the container its GPUs (--gpus all)", dlerror());
  return library;
}

void *system_symbol(void *library, const char *name) { return dlsym(library, name); }

bool system_is_loaded(const char *name) {
  void *library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
  if (library) dlclose(library);
  return library != NULL;
}
#endif
