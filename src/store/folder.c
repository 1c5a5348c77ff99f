/* Entries as files, <first two digits>/<key in hex>, whose modification time is their last use.
 *
 * Readers take no lock. A writer locks the ledger, adds the entry's size to the sum kept there,
 * writes the draft and renames it. A crash can only leave the sum too high, and the sweep that a
 * high sum starts counts the files afresh. So there is no index to repair.
 */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/numbers.h"
#include "base/path.h"
#include "base/system.h"
#include "base/write.h"
#include "store/medium.h"

#define LEDGER_NAME "finback-store"
#define DRAFT_NAME "draft"
#define BLOCK_BYTES 4096
#define SWEEP_SHARE 10 /* A sweep frees a tenth, so that many writes share its cost. */
#define LOCK_POLL_US 500
#define LOCK_TIMEOUT_SECONDS 10

typedef struct {
    fb_path path; /* Opened for each call, so that the folder may be deleted while in use. */
    uint64_t capacity_bytes;
} folder;

/* A turn at writing. */
typedef struct {
    const folder *place;
    int root, ledger;
    uint64_t used_bytes;
} turn;

typedef struct {
    char text[3 + sizeof(fb_digest_hex)];
} entry_name;

typedef struct {
    fb_digest key;
    int64_t used_ns;
    uint64_t size_bytes;
} candidate;

typedef struct {
    candidate *items;
    size_t count, capacity;
} census;

static entry_name name_of(const fb_digest *key)
{
    entry_name name;

    snprintf(name.text, sizeof name.text, "%02x/%s", key->bytes[0], fb_digest_to_hex(key).text);
    return name;
}

static uint64_t disk_size(uint64_t file_bytes)
{
    return FB_ROUND_UP(file_bytes, BLOCK_BYTES);
}

static fb_status refuse(const folder *place, fb_error *err)
{
    return fb_fail(err, FB_INVALID, "%s: %s", place->path.text, strerror(errno));
}

static int open_root(const folder *place)
{
    return open(place->path.text, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

static int open_ledger(int root)
{
    return openat(root, LEDGER_NAME, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
}

static bool is_empty(const char *path)
{
    DIR *listing = opendir(path);
    const struct dirent *entry;
    bool empty = listing != NULL;

    while (empty && (entry = readdir(listing)))
        empty = strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0 ||
                strcmp(entry->d_name, "lost+found") == 0;
    if (listing)
        closedir(listing);
    return empty;
}

/* Creates the folder and its ledger as needed. Entries reveal prompts and steer answers, so the
 * folder must be ours alone. One that holds other things is not ours to close to others. */
static fb_status claim(turn *self, fb_error *err)
{
    const char *path = self->place->path.text;
    struct stat info;

    if (access(path, F_OK) != 0) {
        if (fb_path_make_parents(path, 0700, err) != FB_OK)
            return FB_INVALID;
        if (mkdir(path, 0700) != 0 && errno != EEXIST)
            return refuse(self->place, err);
    }
    self->root = open_root(self->place);
    if (self->root < 0 || fstat(self->root, &info) != 0)
        return refuse(self->place, err);
    if (info.st_uid != geteuid())
        return fb_fail(err, FB_INVALID, "%s: belongs to another user; name a new folder", path);
    /* Asks twice, because another process may make the ledger, then entries, in between. */
    if (faccessat(self->root, LEDGER_NAME, F_OK, 0) != 0 && !is_empty(path) &&
        faccessat(self->root, LEDGER_NAME, F_OK, 0) != 0)
        return fb_fail(err, FB_INVALID, "%s: holds other files; name a new or empty folder", path);
    if ((info.st_mode & 077) && fchmod(self->root, 0700) != 0)
        return refuse(self->place, err);
    self->ledger = open_ledger(self->root);
    return self->ledger < 0 ? refuse(self->place, err) : FB_OK;
}

static void end_turn(const turn *self)
{
    if (self->ledger >= 0)
        close(self->ledger);
    if (self->root >= 0)
        close(self->root);
}

static fb_status lock_ledger(turn *self, fb_error *err)
{
    double deadline = fb_system_seconds() + LOCK_TIMEOUT_SECONDS;
    uint64_t record[2];

    while (flock(self->ledger, LOCK_EX | LOCK_NB) != 0) {
        if (errno != EWOULDBLOCK)
            return refuse(self->place, err);
        if (fb_system_seconds() > deadline)
            return fb_fail(err, FB_IO, "%s: another process keeps it locked",
                           self->place->path.text);
        usleep(LOCK_POLL_US);
    }
    /* A new or damaged ledger reads as full, which starts a sweep. */
    if (pread(self->ledger, record, sizeof record, 0) == sizeof record && record[0] == ~record[1])
        self->used_bytes = record[0];
    else
        self->used_bytes = self->place->capacity_bytes;
    return FB_OK;
}

static bool save_ledger(const turn *self)
{
    const uint64_t record[2] = {self->used_bytes, ~self->used_bytes};

    return pwrite(self->ledger, record, sizeof record, 0) == sizeof record;
}

static bool list_entries(int root, unsigned first_byte, census *found)
{
    const struct dirent *entry;
    bool complete = true;
    DIR *listing;
    char name[3];
    int fd;

    snprintf(name, sizeof name, "%02x", first_byte & 0xFF);
    fd = openat(root, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return errno == ENOENT;
    listing = fdopendir(fd);
    if (!listing) {
        close(fd);
        return false;
    }
    while (complete && (entry = readdir(listing))) {
        struct stat info;
        fb_digest key;

        if (!fb_digest_from_hex(entry->d_name, &key) || fstatat(fd, entry->d_name, &info, 0) != 0)
            continue;
        complete = FB_GROW(found->items, found->capacity, found->count + 1);
        if (complete)
            found->items[found->count++] =
                (candidate){.key = key,
                            .used_ns = info.st_mtim.tv_sec * 1000000000 + info.st_mtim.tv_nsec,
                            .size_bytes = disk_size(info.st_size)};
    }
    closedir(listing);
    return complete;
}

static int by_last_use(const void *left, const void *right)
{
    const candidate *a = left, *b = right;

    return (a->used_ns > b->used_ns) - (a->used_ns < b->used_ns);
}

/* Counts the entries, and removes the least recently used until a share of the room is free, or
 * `needed_bytes` if that is more. On a full disk, the room is what the entries take now. */
static bool sweep(turn *self, uint64_t needed_bytes, bool disk_full)
{
    uint64_t used = 0, room, target;
    bool complete = true;
    census found = {0};

    for (unsigned byte = 0; complete && byte < 256; byte++)
        complete = list_entries(self->root, byte, &found);
    for (size_t i = 0; i < found.count; i++)
        used += found.items[i].size_bytes;
    room = disk_full ? used : self->place->capacity_bytes;
    target = room - FB_MIN(room, FB_MAX(room / SWEEP_SHARE, needed_bytes));
    if (found.count)
        qsort(found.items, found.count, sizeof *found.items, by_last_use);
    for (size_t i = 0; complete && i < found.count && used > target; i++)
        if (unlinkat(self->root, name_of(&found.items[i].key).text, 0) == 0)
            used -= found.items[i].size_bytes;
    free(found.items);
    if (complete)
        self->used_bytes = used;
    return complete;
}

/* The kernel's own stamps are too coarse to order the entries of one prompt. */
static void mark_used(int root, const char *name)
{
    struct timespec times[2] = {{.tv_nsec = UTIME_OMIT}};

    clock_gettime(CLOCK_REALTIME, &times[1]);
    utimensat(root, name, times, 0);
}

static bool holds(int root, const char *name, size_t value_bytes)
{
    struct stat info;

    if (fstatat(root, name, &info, 0) != 0 ||
        (size_t)info.st_size != sizeof(fb_entry) + value_bytes)
        return false;
    mark_used(root, name);
    return true;
}

/* There is no fsync: after a power cut, the checksum turns a torn entry into a miss. */
static bool write_entry(turn *self, const fb_entry *entry, const char *name)
{
    const char subfolder[] = {name[0], name[1], '\0'};
    size_t file_bytes = sizeof *entry + entry->header.size_bytes;
    int fd, cause;
    bool written;

    self->used_bytes += disk_size(file_bytes);
    if (!save_ledger(self) || (mkdirat(self->root, subfolder, 0700) != 0 && errno != EEXIST))
        return false;
    fd =
        openat(self->root, DRAFT_NAME, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (fd < 0)
        return false;
    written = fb_write_all(fd, entry, file_bytes);
    if (close(fd) == 0 && written && renameat(self->root, DRAFT_NAME, self->root, name) == 0) {
        mark_used(self->root, name);
        return true;
    }
    cause = errno;
    unlinkat(self->root, DRAFT_NAME, 0);
    errno = cause;
    return false;
}

static fb_status put_entry(turn *self, const fb_entry *entry, fb_error *err)
{
    uint64_t size = disk_size(sizeof *entry + entry->header.size_bytes);
    uint64_t capacity = self->place->capacity_bytes;
    entry_name name = name_of(&entry->header.key);

    if (holds(self->root, name.text, entry->header.size_bytes))
        return FB_OK;
    if (size > capacity)
        return fb_fail(err, FB_INVALID, "%s: an entry of %zu bytes exceeds the store's capacity",
                       self->place->path.text, (size_t)size);
    if (self->used_bytes > capacity - size && !sweep(self, size, false))
        return refuse(self->place, err);
    if (write_entry(self, entry, name.text))
        return FB_OK;
    if ((errno == ENOSPC || errno == EDQUOT) && sweep(self, size, true) &&
        write_entry(self, entry, name.text))
        return FB_OK;
    return refuse(self->place, err);
}

static fb_status folder_put(void *handle, const fb_entry *const *entries, size_t count,
                            bool *written, fb_error *err)
{
    turn self = {.place = handle, .root = -1, .ledger = -1};
    fb_status status = claim(&self, err);
    bool locked;

    if (status == FB_OK)
        status = lock_ledger(&self, err);
    locked = status == FB_OK;
    for (size_t i = 0; locked && i < count; i++) {
        written[i] = put_entry(&self, entries[i], err) == FB_OK;
        status = written[i] ? status : FB_INVALID;
    }
    end_turn(&self);
    return status;
}

static bool read_entry(int root, const char *name, const fb_store_item *item,
                       fb_entry_header *header)
{
    struct iovec parts[] = {{header, sizeof *header}, {item->buffer, item->size_bytes}};
    int fd = openat(root, name, O_RDONLY | O_NOATIME | O_CLOEXEC);
    bool whole;

    if (fd < 0)
        return false;
    whole = readv(fd, parts, FB_COUNT(parts)) == (ssize_t)(sizeof *header + item->size_bytes);
    close(fd);
    return whole;
}

static fb_status folder_get(void *handle, fb_store_item *items, fb_entry_header *headers,
                            size_t count, fb_error *err)
{
    int root = open_root(handle);

    if (root < 0)
        return refuse(handle, err);
    for (size_t i = 0; i < count; i++) {
        entry_name name = name_of(&items[i].key);

        items[i].found = holds(root, name.text, items[i].size_bytes) &&
                         (!items[i].buffer || read_entry(root, name.text, &items[i], &headers[i]));
    }
    close(root);
    return FB_OK;
}

static void folder_remove(void *handle, const fb_digest *key)
{
    int root = open_root(handle);

    if (root >= 0) {
        unlinkat(root, name_of(key).text, 0);
        close(root);
    }
}

static fb_status folder_connect(void *handle, fb_error *err)
{
    turn self = {.place = handle, .root = -1, .ledger = -1};
    fb_status status = claim(&self, err);

    end_turn(&self);
    return status;
}

static fb_status folder_open(const fb_store_options *options, void **out, fb_error *err)
{
    const char *location = options->location;
    fb_path here = {""};
    folder *place;

    if (!*location)
        return fb_fail(err, FB_INVALID, "the store's location is empty");
    *out = place = malloc(sizeof *place);
    if (!place)
        return fb_fail(err, FB_NO_MEMORY, "%s: no memory for the store", location);
    place->capacity_bytes = options->capacity_bytes;
    /* Made absolute, because the process may change its folder later. */
    if (*location != '/' && !getcwd(here.text, sizeof here.text))
        return fb_fail(err, FB_IO, "%s: %s", location, strerror(errno));
    return fb_path_format(&place->path, err, "%s%s%s", here.text, *here.text ? "/" : "", location);
}

const fb_medium fb_medium_folder = {.open = folder_open,
                                    .close = free,
                                    .connect = folder_connect,
                                    .get = folder_get,
                                    .put = folder_put,
                                    .remove = folder_remove};
