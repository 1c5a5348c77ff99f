#include "backend/cuda/tuning.cuh"
int fb_tuning_epoch;
