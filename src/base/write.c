#include "base/write.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/path.h"
#include "base/system.h"

bool fb_write_all(int fd, const void *bytes, size_t length)
{
    for (size_t done = 0; done < length;) {
        ssize_t wrote = write(fd, (const char *)bytes + done, length - done);

        if (wrote < 0 && errno != EINTR)
            return false;
        done += wrote < 0 ? 0 : (size_t)wrote;
    }
    return true;
}

fb_status fb_file_replace(const char *path, const void *bytes, size_t length, fb_error *err)
{
    fb_status status = FB_OK;
    fb_path draft;
    int fd;

    FB_TRY(fb_path_make_parents(path, 0777, err));
    FB_TRY(fb_path_format(&draft, err, "%s.%016" PRIx64, path, fb_system_random()));
    fd = open(draft.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd < 0)
        return fb_fail(err, FB_IO, "%s: %s", path, strerror(errno));
    if (!fb_write_all(fd, bytes, length) || fsync(fd) != 0 || rename(draft.text, path) != 0) {
        status = fb_fail(err, FB_IO, "%s: %s", path, strerror(errno));
        unlink(draft.text);
    }
    close(fd);
    return status;
}
