/* Temporary folders for tests. As cmocka's set-up and tear-down, the state is the folder's path. */
#pragma once

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/path.h"
#include "base/write.h"
#include "check.h"

#define scratch_test(test) cmocka_unit_test_setup_teardown(test, scratch_create, scratch_remove)

static inline int scratch_create(void **state)
{
    char *folder = strdup("/tmp/finback-test-XXXXXX");

    *state = folder;
    return folder && mkdtemp(folder) ? 0 : -1;
}

static inline int scratch_remove_one(const char *path, const struct stat *info, int kind,
                                     struct FTW *walk)
{
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

static inline int scratch_remove_tree(const char *folder)
{
    return nftw(folder, scratch_remove_one, 16, FTW_DEPTH | FTW_PHYS);
}

static inline int scratch_remove(void **state)
{
    int result = scratch_remove_tree(*state);

    free(*state);
    return result;
}

static inline fb_path scratch_path(const char *folder, const char *name)
{
    fb_path path;

    assert_ok(fb_path_format(&path, &err, "%s/%s", folder, name));
    return path;
}

static inline void scratch_write(const char *folder, const char *name, const char *text)
{
    assert_ok(fb_file_replace(scratch_path(folder, name).text, text, strlen(text), &err));
}
