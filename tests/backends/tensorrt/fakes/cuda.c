/* A CUDA driver whose device memory is host memory. The file "gpu" in the Python environment holds
   "major minor GiB name". */
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, NO_DEVICE = 100, INVALID_CONTEXT = 201 };
typedef unsigned long long Address;
static int major, minor, gibibytes, has_context;
static char name[64];
static struct { Address start; size_t size; } blocks[256];

int cuInit(unsigned flags) {
    char python[4096] = "", path[4200];
    FILE *command = fopen("/proc/self/cmdline", "r");
    fgets(python, sizeof python, command);
    fclose(command);
    snprintf(path, sizeof path, "%s/../gpu", dirname(python));
    FILE *file = fopen(path, "r");
    int fields = file ? fscanf(file, "%d %d %d %63[^\n]", &major, &minor, &gibibytes, name) : 0;
    if (file) fclose(file);
    return fields == 4 ? SUCCESS : NO_DEVICE;
}
int cuGetErrorName(int error, const char **text) {
    *text = error == NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : "CUDA_ERROR_INVALID_VALUE";
    return SUCCESS;
}
int cuDriverGetVersion(int *version) { *version = 12080; return SUCCESS; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return SUCCESS; }
int cuDeviceGetName(char *out, int length, int device) { snprintf(out, length, "%s", name); return SUCCESS; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = (size_t)gibibytes << 30; return SUCCESS; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 75 ? major : minor;
    return attribute == 75 || attribute == 76 ? SUCCESS : INVALID_VALUE;
}
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = &has_context; return SUCCESS; }
int cuCtxSetCurrent(void *context) { has_context = context == &has_context; return SUCCESS; }
int cuStreamCreate(void **stream, unsigned flags) { *stream = blocks; return has_context ? SUCCESS : INVALID_CONTEXT; }
int cuStreamSynchronize(void *stream) { return stream == blocks ? SUCCESS : INVALID_VALUE; }

int fakeIsDeviceMemory(Address address, size_t size) {
    for (int i = 0; i < 256; i++)
        if (blocks[i].start && blocks[i].start <= address && address + size <= blocks[i].start + blocks[i].size) return 1;
    return 0;
}
int cuMemAlloc_v2(Address *address, size_t size) {
    for (int i = 0; has_context && size && i < 256; i++)
        if (!blocks[i].start) {
            *address = blocks[i].start = (Address)memset(malloc(size), 0xff, size);
            blocks[i].size = size;
            return SUCCESS;
        }
    return INVALID_VALUE;
}
int cuMemFree_v2(Address address) {
    for (int i = 0; i < 256; i++)
        if (blocks[i].start == address) blocks[i].start = 0;
    free((void *)address);
    return SUCCESS;
}
int cuMemcpyHtoD_v2(Address device, const void *host, size_t size) {
    return fakeIsDeviceMemory(device, size) && memcpy((void *)device, host, size) ? SUCCESS : INVALID_VALUE;
}
int cuMemcpyDtoH_v2(void *host, Address device, size_t size) {
    return fakeIsDeviceMemory(device, size) && memcpy(host, (void *)device, size) ? SUCCESS : INVALID_VALUE;
}
