#include "cluster/machines.h"

#include <stdlib.h>

static int32_t number_in(const char *variable, int32_t otherwise)
{
    const char *text = getenv(variable);

    return text ? (int32_t)strtol(text, NULL, 10) : otherwise;
}

fb_machine fb_this_machine(void)
{
    int32_t count = number_in("OMPI_COMM_WORLD_SIZE", 1);

    return count > 1 ? (fb_machine){number_in("OMPI_COMM_WORLD_RANK", 0), count}
                     : (fb_machine){0, 1};
}
