/* What several ranks need of the CUDA back end. */
#pragma once

#include "backend/cuda/device.cuh"

namespace fb
{

void prepare_exchange(Device &);

/* In moe.cu, serve.cu and experts_pack.cu. */
void route_alone(fb_backend *, const fb_moe_op *, int32_t experts, uint32_t *load);
void serve(fb_backend *, const fb_serve_op *);
int32_t expert_regions(const fb_experts *, int32_t slot, fb_region out[FB_EXPERT_REGIONS]);

/* Fails the device if a kernel gave up waiting for a peer. The queue is empty. */
void check_peers(Device &);

__device__ inline const fb_envelope &envelope_of(const fb_serve_op &op, int letter)
{
    return *reinterpret_cast<const fb_envelope *>(op.letters +
                                                  letter * (sizeof(fb_envelope) + op.terms.cols));
}

} // namespace fb
