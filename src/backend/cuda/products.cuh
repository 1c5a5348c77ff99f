#pragma once

#include "backend/cuda/device.cuh"

namespace fb
{

/* fb_backend's `products`, under a name of the caller's choice. It takes no workspace. */
void run_products(Device &, const char *name, const fb_product *products, int count);

} // namespace fb
