/* A stand-in for NVIDIA's libnvidia-ml, for the real pynvml to call.
 *
 * Card N is the folder $STAND_IN_NVML/N, with one file for each fact. A call whose file is missing
 * is not supported. The file `holders` has a line "KIND PID BYTES" for each process on the card:
 * C computes, G draws, and L computes for as long as that pid lives. A pid's last line counts.
 */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK, NOT_SUPPORTED = 3, NO_PERMISSION, NOT_FOUND = 6, TOO_SMALL, NO_DRIVER = 9 };

typedef unsigned long long bytes;
typedef struct { bytes total, free, used; } memory;
typedef struct { char legacy_id[16]; unsigned domain, bus, device; } pci;
typedef struct { unsigned pid; bytes used; unsigned instances[2]; } process;
typedef char *handle; /* The card's index plus one, so that none is null. */

static FILE *open_fact(handle card, const char *name) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%ld/%s", getenv("STAND_IN_NVML"), (long)card - 1, name);
  return fopen(path, "r");
}

static int text(handle card, const char *name, char *into, unsigned size) {
  FILE *fact = open_fact(card, name);
  if (!fact) return NOT_SUPPORTED;
  into[fread(into, 1, size - 1, fact)] = 0;
  fclose(fact);
  return OK;
}

static bytes number(handle card, const char *name) {
  char digits[32] = "0";
  text(card, name, digits, sizeof digits);
  return strtoull(digits, NULL, 10);
}

static unsigned holders(handle card, const char *kinds, process *into) {
  FILE *fact = open_fact(card, "holders");
  unsigned count = 0;
  process one = {0};
  char kind;
  while (fscanf(fact, " %c %u %llu", &kind, &one.pid, &one.used) == 3) {
    unsigned place = 0;
    if (!strchr(kinds, kind) || (kind == 'L' && kill(one.pid, 0))) continue;
    while (place < count && into[place].pid != one.pid) place++;
    into[place] = one;
    count += place == count;
  }
  fclose(fact);
  return count;
}

static int list(handle card, const char *kinds, unsigned *count, process *into) {
  process found[64];
  unsigned room = *count;
  if (number(card, "no_process_list")) return NOT_SUPPORTED;
  *count = holders(card, kinds, found);
  if (*count > room) return TOO_SMALL;
  for (unsigned i = 0; i < *count; i++) {
    into[i] = found[i];
    into[i].pid += number(card, "pid_offset");
    if (number(card, "no_process_memory")) into[i].used = -1;
  }
  return OK;
}

int nvmlInitWithFlags(unsigned flags) { return getenv("STAND_IN_NVML") ? OK : NO_DRIVER; }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int error) { return "an error"; }

int nvmlDeviceGetCount_v2(unsigned *count) {
  for (*count = 0; number((handle)1 + *count, "bus");) ++*count;
  return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle *card) {
  *card = (handle)1 + index;
  return number(*card, "forbidden") ? NO_PERMISSION : OK;
}

int nvmlDeviceGetName(handle card, char *to, unsigned size) { return text(card, "name", to, size); }
int nvmlDeviceGetUUID(handle card, char *to, unsigned size) { return text(card, "uuid", to, size); }

/* A card's one MIG instance is the folder whose number is in its file `instance`. */
int nvmlDeviceGetMaxMigDeviceCount(handle card, unsigned *count) {
  *count = 2;
  return number(card, "instance") ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMigDeviceHandleByIndex(handle card, unsigned index, handle *instance) {
  *instance = (handle)1 + number(card, "instance");
  return index ? OK : NOT_FOUND;
}

int nvmlSystemGetDriverVersion(char *to, unsigned size) {
  return text((handle)1, "driver", to, size);
}

int nvmlDeviceGetCudaComputeCapability(handle card, int *major, int *minor) {
  *major = number(card, "capability") / 10;
  *minor = number(card, "capability") % 10;
  return *major ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetPciInfo_v3(handle card, pci *info) {
  info->bus = number(card, "bus");
  return OK;
}

int nvmlDeviceGetMemoryInfo(handle card, memory *info) {
  process found[64];
  *info = (memory){.total = number(card, "total")};
  for (unsigned i = holders(card, "CGL", found); i--;) info->used += found[i].used;
  info->free = info->total - info->used;
  return info->total ? OK : NOT_SUPPORTED;
}

#ifdef DRIVER_430
/* It has only the first version of these calls, whose entries are shorter. */
typedef struct { unsigned pid; bytes used; } old_process;

static int old_list(handle card, const char *kinds, unsigned *count, old_process *into) {
  process found[64];
  int status = list(card, kinds, count, found);
  for (unsigned i = 0; status == OK && i < *count; i++)
    into[i] = (old_process){found[i].pid, found[i].used};
  return status;
}

int nvmlDeviceGetGraphicsRunningProcesses(handle card, unsigned *count, old_process *into) {
  return old_list(card, "G", count, into);
}

int nvmlDeviceGetComputeRunningProcesses(handle card, unsigned *count, old_process *into) {
  return old_list(card, "CL", count, into);
}
#else
/* As in a driver of 2021, this call has no third version. */
int nvmlDeviceGetGraphicsRunningProcesses_v2(handle card, unsigned *count, process *into) {
  return list(card, "G", count, into);
}

int nvmlDeviceGetComputeRunningProcesses_v3(handle card, unsigned *count, process *into) {
  return list(card, "CL", count, into);
}

int nvmlDeviceGetComputeRunningProcesses_v2(handle card, unsigned *count, process *into) {
  return list(card, "CL", count, into);
}
#endif

int nvmlSystemGetProcessName(unsigned pid, char *into, unsigned size) {
  char name[32];
  snprintf(name, sizeof name, "../pid%u", pid);
  return text((handle)1, name, into, size) ? NOT_FOUND : OK;
}
