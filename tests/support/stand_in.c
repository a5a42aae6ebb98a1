/* A libcuda.so.1 with no behaviour of its own. cuda-bindings looks every function up through
   cuGetProcAddress_v2, which here hands out the Python callbacks of stand_in_driver.py. */

void *(*stand_in_resolve)(const char *symbol);

int cuGetProcAddress_v2(const char *symbol, void **function, int version, unsigned long long flags,
                        int *status) {
  *function = stand_in_resolve(symbol);
  if (status)
    *status = 0;
  return 0;
}
