#include <errno.h>
#include <mntent.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "frontend/cli/doctor/pcie.h"
#include "frontend/hub/files.h"
#include "shared/util.h"

struct mount {
    struct line source, point, type;
};

static const char to_nvme[] = "copy it to an NVMe drive with ext4 or XFS; this matters to loading, "
                              "and to every token if the model does not fit VRAM and RAM";

/* What is wrong with a type of file system, or NULL. */
static const char *fault_of(const char *type) {
    static const struct {
        const char *types, *fault;
    } faults[] = {
        {" nfs nfs4 cifs smb3 ceph afs ", "a network file system"},
        {" 9p drvfs virtiofs vboxsf prl_fs ", "a folder shared by the host"},
        {" fuse fuseblk ", "a FUSE file system"},
        {" ecryptfs squashfs ", "a file system that has no direct reads"},
        {" tmpfs ramfs ", "a file system in RAM, where it takes the room of its own weights"},
    };
    struct line word = line_of(" %.*s ", (int)strcspn(type, "."), type); /* fuse.sshfs */
    for (size_t i = 0; i < ARRAY_SIZE(faults); i++)
        if (strstr(faults[i].types, word.text)) return faults[i].fault;
    return NULL;
}

/* The deepest mount that covers the file, and of those the last. */
static struct mount find_mount(const struct exam *exam, const char *file) {
    struct line path = real_path(*file == '/' ? "" : ".", file);
    struct mount found = {.source = {""}};
    FILE *table = setmntent(line_of("%s/proc/self/mounts", exam->root).text, "re");
    for (const struct mntent *each; table && (each = getmntent(table));) {
        size_t size = strlen(each->mnt_dir);
        bool covers = strncmp(path.text, each->mnt_dir, size) == 0 &&
                      (size == 1 || path.text[size] == '/' || path.text[size] == '\0');
        if (covers && size >= strlen(found.point.text))
            found = (struct mount){line_of("%s", each->mnt_fsname), line_of("%s", each->mnt_dir),
                                   line_of("%s", each->mnt_type)};
    }
    if (table) endmntent(table);
    return found;
}

/* The sysfs folder of the block device. Its number is no help on btrfs, nor its name on /dev/root.
 */
static struct line find_block(const struct exam *exam, const struct mount *mount,
                              const struct stat *file) {
    struct line node = real_path(exam->root, mount->source.text);
    struct line name = line_of("sys/class/block/%s", path_base(node.text));
    dev_t number = S_ISBLK(file->st_mode) ? file->st_rdev : file->st_dev;
    if (!*node.text || !is_there(exam->root, name.text))
        name = line_of("sys/dev/block/%u:%u", major(number), minor(number));
    return real_path(exam->root, name.text);
}

static void check_disk(struct exam *exam, const char *subject, const char *disk) {
    const char *kind = NULL;
    if (strstr(disk, "/usb"))
        kind = "a USB drive";
    else if (!exam->is_virtual && line_is(read_line(disk, "queue/rotational"), "1"))
        kind = "a spinning disk";
    else if (!exam->is_virtual && strstr(disk, "/ata"))
        kind = "a SATA drive, which gives at most 0.6 GB/s";
    exam_add(exam, kind ? LEVEL_WARNING : LEVEL_OK, "%s is on %s%s%s", subject, path_base(disk),
             kind ? ", " : "", kind ? kind : "");
    if (kind) exam_cure(exam, "%s", to_nvme);
    struct line controller = real_path(disk, "device/device");
    if (*controller.text) pcie_check_link(exam, controller.text, path_base(disk), false);
}

/* Goes down through partitions, LVM, RAID and dm-crypt. */
static void check_block(struct exam *exam, const char *subject, const char *block) {
    if (strncmp(read_line(block, "dm/uuid").text, "CRYPT-", 6) == 0) {
        exam_add(exam, LEVEL_NOTE, "%s is under dm-crypt, so the CPU decrypts every read", subject);
        exam_cure(exam, "if `ntx top` names storage, keep models on a plain partition");
    }
    struct line folder = line_of("%s/slaves", block);
    struct hub_files lower = files_in(folder.text);
    for (size_t i = 0; i < lower.count; i++)
        check_block(exam, subject, real_path(folder.text, lower.paths[i]).text);
    if (is_there(block, "partition"))
        check_block(exam, subject, real_path(block, "..").text);
    else if (lower.count == 0)
        check_disk(exam, subject, block);
    hub_files_fini(&lower);
}

static void check_file(struct exam *exam, const char *path, const struct stat *status) {
    struct mount mount = find_mount(exam, path);
    struct line block = find_block(exam, &mount, status);
    const char *fault = S_ISBLK(status->st_mode) ? NULL : fault_of(mount.type.text);
    if (fault) {
        exam_add(exam, LEVEL_WARNING, "%s is on %s (%s), %s", path, mount.point.text,
                 mount.type.text, fault);
        exam_cure(exam, "%s",
                  exam->is_wsl ? "copy it into WSL2's own file system, as under ~" : to_nvme);
    } else if (*block.text) {
        check_block(exam, path, block.text);
    } else {
        exam_add(exam, LEVEL_OK, "%s is on %s (%s)", path, mount.point.text, mount.type.text);
    }
}

/* One file on each file system stands for the others. */
static void check_files(struct exam *exam, const struct hub_files *files) {
    struct stat *seen = xcalloc(files->count, sizeof *seen);
    for (size_t i = 0; i < files->count; i++) {
        bool is_new = stat(files->paths[i], &seen[i]) == 0;
        for (size_t k = 0; k < i; k++) is_new &= seen[k].st_dev != seen[i].st_dev;
        if (is_new) check_file(exam, files->paths[i], &seen[i]);
    }
    free(seen);
}

static void check_known_models(struct exam *exam) {
    struct hub_models models;
    struct hub_files files = {0};
    hub_list(&models);
    for (size_t i = 0; i < models.count; i++) files_add(&files, xstrdup(models.items[i].path));
    check_files(exam, &files);
    hub_files_fini(&files);
    hub_models_fini(&models);
}

void check_storage(struct exam *exam) {
    /* Where it is allowed, the call gets as far as finding that it has no parameters. */
    if (syscall(SYS_io_uring_setup, 1, NULL) < 0 && errno != EFAULT) {
        exam_add(exam, LEVEL_NOTE, "io_uring is not allowed here, so threads do the reading");
        exam_cure(exam, "allow it in the container's seccomp profile, or in the sysctl "
                        "kernel.io_uring_disabled");
    } else {
        exam_add(exam, LEVEL_OK, "io_uring is allowed");
    }
    if (exam->model)
        check_files(exam, exam->model);
    else if (!exam->drive)
        check_known_models(exam);
}
