#include <glob.h>
#include <stdlib.h>

#include "backend/backend.h"

/* The driver's device files tell, even to a build without CUDA or with a driver too old for it. */
bool fb_gpu_present(void)
{
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    glob_t devices;
    bool found;

    if (visible && (visible[0] == '\0' || visible[0] == '-'))
        return false;
    found = glob("/dev/nvidia[0-9]*", 0, NULL, &devices) == 0;
    globfree(&devices);
    return found;
}
