/* A libcuda.so.1 that claims one H100 and does nothing, so that only the host's share of a launch is timed. */
#include <string.h>

static int nothing(void) { return 0; }
static int not_supported(void) { return 801; }
static int one(int *result) { return *result = 1, 0; }
static int zero(int *result) { return *result = 0, 0; }
static int handle(void **result) { return *result = (void *)8, 0; }
/* 75 is CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR. */
static int attribute(int *result, int which) { return *result = which == 75 ? 9 : 0, 0; }

static void *resolve(const char *name);

static int lookup(const char *name, void **function, int version, unsigned long long flags, int *status) {
  *function = resolve(name);
  if (status)
    *status = 0;
  return 0;
}

static void *resolve(const char *name) {
  static const struct { const char *name; void *function; } special[] = {
      {"cuGetProcAddress", lookup},       {"cuDeviceGetCount", one},   {"cuDeviceGet", zero},
      {"cuDeviceGetAttribute", attribute}, {"cuFuncGetAttribute", zero}, {"cuDevicePrimaryCtxRetain", handle},
      {"cuCtxGetCurrent", handle},        {"cuModuleLoadDataEx", handle}, {"cuModuleGetFunction", handle},
      /* A CUDA build of torch finds this library too. These two make its runtime conclude that there is no driver. */
      {"cuDriverGetVersion", zero},       {"cuGetExportTable", not_supported},
  };
  for (unsigned i = 0; i < sizeof special / sizeof *special; i++)
    if (!strcmp(name, special[i].name))
      return special[i].function;
  return nothing;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *status) {
  return lookup(name, function, version, flags, status);
}
