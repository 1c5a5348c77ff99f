#include "base/error.h"
#include "cluster/machines.h"

fb_status fb_machines_join(fb_error *err)
{
    return fb_fail(err, FB_INVALID,
                   "started by mpirun, but this build has no MPI: install Open MPI's headers, and "
                   "build again with -DFINBACK_MPI=ON");
}

void fb_machines_leave(void)
{
}

fb_wire *fb_machines_rank_wire(int32_t rank, int32_t per_machine)
{
    (void)rank, (void)per_machine;
    return NULL;
}

fb_wire *fb_machines_front_wire(void)
{
    return NULL;
}
