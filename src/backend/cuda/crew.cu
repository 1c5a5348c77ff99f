#include "backend/cuda/crew.cuh"

#include <utility>

#include "base/workers.h"

namespace fb
{

namespace
{

constexpr int WORKERS = 4, THREADS_EACH = 4;

struct Job : fb_task {
    Device *const *workers;
    std::function<void(Device &)> work;
};

void run_job(fb_task *task, int index)
{
    auto *job = static_cast<Job *>(task);
    Device &worker = *job->workers[index];

    check(worker, cudaSetDevice(worker.index), "loading weights");
    job->work(worker);
    delete job;
}

} // namespace

void load_later(Device &d, std::function<void(Device &)> job)
{
    while (d.status == FB_OK && d.workers.size() < WORKERS) {
        fb_backend *opened;

        if ((d.status = open_device(d, std::min(d.threads, THREADS_EACH), &opened, &d.error)) ==
            FB_OK)
            d.workers.push_back(&device(opened));
    }
    if (d.status == FB_OK && !d.crew)
        d.status = fb_workers_open(WORKERS, &d.crew, &d.error);
    if (d.status == FB_OK)
        fb_workers_add(d.crew, new Job{{run_job, 0, {}}, d.workers.data(), std::move(job)});
}

void finish_loading(Device &d)
{
    if (!d.crew)
        return;
    fb_workers_close(std::exchange(d.crew, nullptr));
    for (Device *worker : d.workers)
        if (worker->finish(worker, nullptr) != FB_OK)
            fail(d, worker->status, "%s", worker->error.message);
}

} // namespace fb
