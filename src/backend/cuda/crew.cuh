/* Loads several weights at once, so that the host link stays busy while one is allocated or
 * repacked. Each worker is a thread with a Device of its own, which keeps what it allocates. */
#pragma once

#include <functional>

#include "backend/cuda/device.cuh"

namespace fb
{

/* Queues a job, which is given its worker's Device. */
void load_later(Device &, std::function<void(Device &)> job);

/* Waits for the jobs, and takes over their first failure. Call it before reading what they make. */
void finish_loading(Device &);

} // namespace fb
