#include <sys/resource.h>

#include "frontend/cli/doctor/exam.h"
#include "frontend/hub/files.h"
#include "shared/memory.h"
#include "shared/util.h"

static void check_model_fits(struct exam *exam, uint64_t ram_bytes) {
    uint64_t size_bytes = 0, room_bytes = exam->vram_bytes + ram_bytes;
    for (size_t i = 0; i < exam->model->count; i++) size_bytes += path_size(exam->model->paths[i]);
    if (size_bytes <= room_bytes) return;
    exam_add(exam, LEVEL_WARNING,
             "the model's %s are more than VRAM and RAM hold, so at least %s stay on storage: a "
             "dense model reads that in each pass, and a mixture only the experts that it misses",
             format_size(size_bytes).text, format_size(size_bytes - room_bytes).text);
    exam_cure(exam, "free or add memory, or take a smaller quantization; `ntx plan` has the split");
}

/* `ulimit -l` is not among them: CUDA pins past it, and so does VFIO for root. */
static void check_limits(struct exam *exam) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
        exam_add(exam, LEVEL_WARNING,
                 "address space is limited to %s, and ntx reserves far more than it uses",
                 format_size(limit.rlim_cur).text);
        exam_cure(exam, "ulimit -v unlimited");
    }
    if (strstr(read_line(exam->root, "sys/kernel/mm/transparent_hugepage/shmem_enabled").text,
               "[deny]")) {
        exam_add(exam, LEVEL_NOTE, "shared memory is denied huge pages, which makes pinning slow");
        exam_cure(exam, "echo advise | sudo tee /sys/kernel/mm/transparent_hugepage/shmem_enabled");
    }
}

void check_memory(struct exam *exam) {
    struct memory_room room = memory_room(exam->root);
    if (room.is_set_by_cgroup) {
        exam_add(exam, LEVEL_WARNING, "a cgroup leaves %s of RAM, less than the machine has free",
                 format_size(room.size_bytes).text);
        exam_cure(exam, "raise the container's --memory, or the unit's MemoryMax and MemoryHigh");
    } else {
        exam_add(exam, LEVEL_OK, "%s of RAM is available", format_size(room.size_bytes).text);
    }
    check_limits(exam);
    if (exam->model) check_model_fits(exam, room.size_bytes);
}
