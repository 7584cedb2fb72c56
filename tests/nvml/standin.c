/* A stand-in libnvidia-ml.so.1. Its types follow the ctypes declarations of nvidia-ml-py.
 *
 * It knows no values of its own. They come from the file named by NVML_STANDIN_STATE, which standin.py appends to:
 *
 *     DEVICE KEY VALUE PER_S SINCE_NS
 *
 * The last line for a device and key wins, and a counter grows by PER_S from SINCE_NS on the monotonic clock.
 * DEVICE is -1 for the driver, 8 * index for a GPU, and the 7 numbers after that for its MIG devices.
 * VALUE is a number, a text with ~ for each space, or !CODE for an NVML error. A key with no line is unsupported.
 */
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { OK, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND = 6, INSUFFICIENT_SIZE, DRIVER_NOT_LOADED = 9 };
enum { TIMEOUT = 10, GPU_IS_LOST = 15, VERSION_MISMATCH = 25 };
enum { DRIVER = -1, SLOTS = 8, MAX_GPUS = 16, MAX_KEYS = 48, TEXT = 512, MAX_EVENTS = 1024 };
enum { AS_UINT = 1, AS_ULL = 3 };

typedef unsigned long long ull;
typedef struct { char key[32], text[TEXT]; double per_s; ull since_ns; } Entry;
typedef struct { int keys; Entry entries[MAX_KEYS]; } Device;
typedef struct { Device *device; ull type, data; unsigned gpu_instance, compute_instance; } Event;
typedef struct { Device *device; ull types, next; } EventSet;
typedef struct { unsigned pid; ull used; unsigned gpu_instance, compute_instance; } Process;
typedef struct { unsigned id, scope; int64_t time_us, latency_us; unsigned type, result; ull value; } Field;
typedef struct { ull total, free, used; } Memory;
typedef struct { unsigned version; ull total, reserved, free, used; } MemoryV2;
typedef struct { unsigned version, sensor; int celsius; } Temperature;

static Device all[1 + MAX_GPUS * SLOTS];
static Device *const devices = all + 1;
static Event events[MAX_EVENTS];
static ull event_count;
static int state = -1, initialized;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

#define TRY(call) do { int failed = (call); if (failed) return failed; } while (0)

/* The state */

static ull now_ns(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000000000ULL + t.tv_nsec;
}

static Entry *find(Device *device, const char *key) {
    for (int i = 0; i < device->keys; i++)
        if (!strcmp(device->entries[i].key, key)) return &device->entries[i];
    return NULL;
}

static void apply(const char *line) {
    int id;
    Entry new;
    if (sscanf(line, "%d %31s %511s %lf %llu", &id, new.key, new.text, &new.per_s, &new.since_ns) != 5) abort();
    if (id < DRIVER || id >= MAX_GPUS * SLOTS) abort();
    Device *device = &devices[id];
    if (!strcmp(new.key, "event")) {
        Event *event = &events[event_count++ % MAX_EVENTS];
        *event = (Event){.device = device};
        sscanf(new.text, "%llu:%llu", &event->type, &event->data);
        return;
    }
    for (char *c = new.text; *c; c++)
        if (*c == '~') *c = ' ';
    Entry *entry = find(device, new.key);
    if (!entry && device->keys == MAX_KEYS) abort();
    *(entry ? entry : &device->entries[device->keys++]) = new;
}

static void catch_up(void) {
    static char chunk[1 << 16], line[2 * TEXT];
    static size_t length;
    pthread_mutex_lock(&lock);
    if (state < 0 && getenv("NVML_STANDIN_STATE")) state = open(getenv("NVML_STANDIN_STATE"), O_RDONLY | O_CLOEXEC);
    for (ssize_t got; (got = read(state, chunk, sizeof chunk)) > 0;)
        for (ssize_t i = 0; i < got; i++) {
            if (chunk[i] != '\n') {
                if (length < sizeof line - 1) line[length++] = chunk[i];
                continue;
            }
            line[length] = 0;
            length = 0;
            apply(line);
        }
    pthread_mutex_unlock(&lock);
}

static int lookup(Device *device, const char *key, Entry *copy) {
    pthread_mutex_lock(&lock);
    Entry *entry = find(device, key);
    if (entry) *copy = *entry;
    pthread_mutex_unlock(&lock);
    return !entry ? NOT_SUPPORTED : copy->text[0] == '!' ? atoi(copy->text + 1) : OK;
}

static int number(Device *device, const char *key, ull *out) {
    Entry entry;
    TRY(lookup(device, key, &entry));
    *out = strtoull(entry.text, NULL, 10) + (ull)(entry.per_s * (now_ns() - entry.since_ns) / 1e9);
    return OK;
}

static ull or_zero(Device *device, const char *key) {
    ull value;
    return number(device, key, &value) ? 0 : value;
}

static void wait_while_hung(Device *device) {
    for (catch_up(); or_zero(device, "hang"); catch_up()) usleep(20000);
}

/* Each call about a device starts here. */
static int enter(Device *device) {
    if (!initialized) return UNINITIALIZED;
    Device *gpu = device == &devices[DRIVER] ? device : &devices[(device - devices) / SLOTS * SLOTS];
    wait_while_hung(gpu);
    return or_zero(gpu, "lost") ? GPU_IS_LOST : (int)or_zero(gpu, "error");
}

static int get_ull(Device *device, const char *key, ull *out) {
    TRY(enter(device));
    return number(device, key, out);
}

static int get_uint(Device *device, const char *key, unsigned *out) {
    ull value;
    TRY(get_ull(device, key, &value));
    *out = value;
    return OK;
}

static int get_text(Device *device, const char *key, char *out, unsigned size) {
    Entry entry;
    TRY(enter(device));
    TRY(lookup(device, key, &entry));
    if (strlen(entry.text) >= size) return INSUFFICIENT_SIZE;
    strcpy(out, entry.text);
    return OK;
}

/* The driver */

int nvmlInitWithFlags(unsigned flags) {
    wait_while_hung(&devices[DRIVER]);
    if (state < 0) return DRIVER_NOT_LOADED;
    TRY(or_zero(&devices[DRIVER], "error"));
    initialized = 1;
    return OK;
}

int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return get_text(&devices[DRIVER], "version", out, size); }
int nvmlDeviceGetCount_v2(unsigned *out) { return get_uint(&devices[DRIVER], "gpus", out); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **out) {
    if (index >= or_zero(&devices[DRIVER], "gpus")) return INVALID_ARGUMENT;
    *out = &devices[index * SLOTS];
    return enter(*out);
}

/* Readings */

int nvmlDeviceGetUUID(Device *d, char *out, unsigned size) { return get_text(d, "uuid", out, size); }
int nvmlDeviceGetName(Device *d, char *out, unsigned size) { return get_text(d, "name", out, size); }
int nvmlDeviceGetPowerUsage(Device *d, unsigned *out) { return get_uint(d, "mean_power_mw", out); }
int nvmlDeviceGetEnforcedPowerLimit(Device *d, unsigned *out) { return get_uint(d, "power_limit_mw", out); }
int nvmlDeviceGetCurrentClocksEventReasons(Device *d, ull *out) { return get_ull(d, "throttle_mask", out); }
int nvmlDeviceGetCurrentClocksThrottleReasons(Device *d, ull *out) { return get_ull(d, "throttle_mask", out); }
int nvmlDeviceGetTemperature(Device *d, unsigned sensor, unsigned *out) { return get_uint(d, "temperature_c", out); }

int nvmlDeviceGetTemperatureV(Device *d, Temperature *out) {
    if (out->version != (1 << 24 | sizeof *out)) return VERSION_MISMATCH;
    return get_uint(d, "temperature_c", (unsigned *)&out->celsius);
}

int nvmlDeviceGetClockInfo(Device *d, unsigned clock, unsigned *out) {
    return get_uint(d, clock == 1 ? "sm_clock_mhz" : clock == 2 ? "memory_clock_mhz" : "", out);
}

int nvmlDeviceGetMaxClockInfo(Device *d, unsigned clock, unsigned *out) {
    return get_uint(d, clock == 1 ? "max_sm_clock_mhz" : "", out);
}

int nvmlDeviceGetUtilizationRates(Device *d, unsigned out[2]) {
    TRY(get_uint(d, "utilization_percent", &out[0]));
    if (or_zero(d, "mig_count")) return NOT_SUPPORTED;
    out[1] = or_zero(d, "memory_utilization_percent");
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(Device *d, MemoryV2 *out) {
    if (out->version != (2 << 24 | sizeof *out)) return VERSION_MISMATCH;
    TRY(get_ull(d, "memory_used_bytes", &out->used));
    out->total = or_zero(d, "memory_total_bytes");
    out->reserved = or_zero(d, "memory_reserved_bytes");
    out->free = out->total - out->reserved - out->used;
    return OK;
}

int nvmlDeviceGetMemoryInfo(Device *d, Memory *out) {
    TRY(get_ull(d, "memory_used_bytes", &out->used));
    out->total = or_zero(d, "memory_total_bytes");
    out->used += or_zero(d, "memory_reserved_bytes");
    out->free = out->total - out->used;
    return OK;
}

int nvmlDeviceGetTotalEccErrors(Device *d, unsigned uncorrected, unsigned aggregate, ull *out) {
    return get_ull(d, aggregate ? "" : uncorrected ? "ecc_uncorrected_total" : "ecc_corrected_total", out);
}

/* Numbered fields */

static int driver_release(void) {
    Entry entry;
    int major = 0, minor = 0;
    if (!lookup(&devices[DRIVER], "version", &entry)) sscanf(entry.text, "%d.%d", &major, &minor);
    return major * 1000 + minor;
}

static int read_field(Device *d, Field *field) {
    static const char *const moved[] = {"sw_thermal_ns_total", "hw_thermal_ns_total", "power_brake_ns_total"};
    const char *key;
    unsigned id = field->id;
    field->type = AS_ULL;
    switch (id) {
    case 74: key = "power_cap_ns_total"; break;
    case 75: key = "sw_thermal_ns_total"; break;
    case 76: key = "sync_boost_ns_total"; break;
    case 82: key = "memory_temperature_c"; field->type = AS_UINT; break;
    case 186: key = "power_mw"; field->type = AS_UINT; break;
    case 251: case 252: case 253: case 269: case 270: case 271: {
        int release = driver_release();
        unsigned first = release >= 580082 ? 269 : release >= 575000 ? 251 : 0;
        if (first && id - first < 3) {
            key = moved[id - first];
            break;
        }
        if (release < 570000) return INVALID_ARGUMENT;
        field->value = 1; /* The trap: under another driver's id lies a power-smoothing setting. */
        return OK;
    }
    default: return INVALID_ARGUMENT;
    }
    TRY(number(d, key, &field->value));
    if (field->type == AS_UINT) field->value |= 0xDEADBEEFULL << 32; /* Catches a read of the wrong member. */
    return OK;
}

int nvmlDeviceGetFieldValues(Device *d, int count, Field *fields) {
    TRY(enter(d));
    for (int i = 0; i < count; i++) fields[i].result = read_field(d, &fields[i]);
    return OK;
}

/* Processes and MIG */

static int list_processes(Device *d, unsigned *count, Process *out) {
    char list[TEXT];
    TRY(get_text(d, "pids", list, sizeof list));
    if (or_zero(d, "mig_count")) return 4; /* No permission, as for an unprivileged user. */
    unsigned room = *count;
    Process process = {0};
    int used;
    *count = 0;
    for (char *rest = list; sscanf(rest, "%u,%n", &process.pid, &used) == 1; rest += used)
        if (++*count <= room) out[*count - 1] = process;
    return *count > room ? INSUFFICIENT_SIZE : OK;
}

int nvmlDeviceGetComputeRunningProcesses_v2(Device *d, unsigned *n, Process *out) { return list_processes(d, n, out); }
int nvmlDeviceGetComputeRunningProcesses_v3(Device *d, unsigned *n, Process *out) { return list_processes(d, n, out); }

int nvmlDeviceGetMigMode(Device *d, unsigned *current, unsigned *pending) {
    TRY(get_uint(d, "mig_count", current));
    *pending = *current = *current > 0;
    return OK;
}

int nvmlDeviceGetMaxMigDeviceCount(Device *d, unsigned *out) {
    *out = SLOTS - 1;
    return enter(d);
}

int nvmlDeviceGetMigDeviceHandleByIndex(Device *d, unsigned slot, Device **out) {
    TRY(enter(d));
    if (slot >= or_zero(d, "mig_count")) return NOT_FOUND;
    *out = d + 1 + slot;
    return OK;
}

/* Events. A set holds one device here. */

int nvmlDeviceGetSupportedEventTypes(Device *d, ull *out) { return get_ull(d, "event_types", out); }
int nvmlEventSetCreate(EventSet **out) { return (*out = calloc(1, sizeof **out)) ? OK : 20; }
int nvmlEventSetFree(EventSet *set) { free(set); return OK; }

int nvmlDeviceRegisterEvents(Device *d, ull types, EventSet *set) {
    ull supported;
    TRY(get_ull(d, "event_types", &supported));
    if (types & ~supported) return NOT_SUPPORTED;
    pthread_mutex_lock(&lock);
    *set = (EventSet){d, types, event_count}; /* Nothing earlier is replayed. */
    pthread_mutex_unlock(&lock);
    return OK;
}

int nvmlEventSetWait_v2(EventSet *set, Event *out, unsigned timeout_ms) {
    for (ull deadline = now_ns() + timeout_ms * 1000000ULL;; usleep(200000)) {
        int found = 0;
        catch_up();
        pthread_mutex_lock(&lock);
        while (!found && set->next < event_count) {
            *out = events[set->next++ % MAX_EVENTS];
            found = out->device == set->device && out->type & set->types;
        }
        pthread_mutex_unlock(&lock);
        if (found) return OK;
        if (now_ns() >= deadline) return TIMEOUT;
    }
}
