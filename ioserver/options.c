#include "ioserver/options.h"

#include <errno.h>
#include <getopt.h>
#include <limits.h>
#include <string.h>

#include "shared/ipc/io_proto.h"
#include "shared/util.h"

const char options_help[] =
    "Usage: ntx-ioserver [OPTION]... [--] SOURCE...\n"
    "       ntx-ioserver [OPTION]... --nvme BDF [--] [SOURCE]...\n"
    "Reads a model's bytes into shared memory for ntx-gpuworker. `ntx` starts it for you.\n"
    "Each SOURCE is a file or a block device: the model's shards in order, at most 256.\n"
    "\n"
    "  --listen ADDRESS  a socket's path, or @NAME for an abstract one (default: ioserver.sock\n"
    "                    in $NTX_RUN_DIR, else $XDG_RUNTIME_DIR/ntx, else /tmp/ntx-UID)\n"
    "  --user NAME       admit this user too, beside root and the ioserver's own\n"
    "  --group NAME      admit the members of this group too\n"
    "  --io METHOD       direct    O_DIRECT through io_uring\n"
    "                    buffered  through the page cache\n"
    "                    mmap      through the page cache, by a mapping\n"
    "                    auto      buffered for a file that is mostly cached, else direct "
    "(default)\n"
    "  --nvme BDF        read the NVMe drive at this PCI address through VFIO, as the first "
    "source\n"
    "  --nvme-lba N      the block of the drive at which the model starts (default: 0)\n"
    "  --nvme-timeout MS reset the drive when a command takes longer (default: 30000)\n"
    "  --launcher-fd N   report the start on socket N, and stop when it closes\n"
    "  -q                print errors only\n"
    "  -v                also print what was decided\n"
    "  --help, --version\n";

/* The default is Linux's, and so what drives are built to meet. */
enum { DEFAULT_TIMEOUT_MS = 30000, MIN_TIMEOUT_MS = 100, MAX_TIMEOUT_MS = 3600000 };

enum {
    OPTION_LISTEN = UCHAR_MAX + 1,
    OPTION_USER,
    OPTION_GROUP,
    OPTION_IO,
    OPTION_NVME,
    OPTION_NVME_LBA,
    OPTION_NVME_TIMEOUT,
    OPTION_LAUNCHER_FD,
    OPTION_HELP,
    OPTION_VERSION
};

static const struct option long_options[] = {
    {"listen", required_argument, NULL, OPTION_LISTEN},
    {"user", required_argument, NULL, OPTION_USER},
    {"group", required_argument, NULL, OPTION_GROUP},
    {"io", required_argument, NULL, OPTION_IO},
    {"nvme", required_argument, NULL, OPTION_NVME},
    {"nvme-lba", required_argument, NULL, OPTION_NVME_LBA},
    {"nvme-timeout", required_argument, NULL, OPTION_NVME_TIMEOUT},
    {"launcher-fd", required_argument, NULL, OPTION_LAUNCHER_FD},
    {"help", no_argument, NULL, OPTION_HELP},
    {"version", no_argument, NULL, OPTION_VERSION},
    {0},
};

static int parse_method(const char *text, enum file_method *method, struct err *err) {
    for (*method = 0; *method < FILE_N_METHODS; ++*method)
        if (strcmp(text, file_method_names[*method]) == 0) return 0;
    return err_set(err, EINVAL, "--io: '%s' is not auto, direct, buffered or mmap", text);
}

static int parse_launcher_fd(const char *text, int *fd, struct err *err) {
    int64_t number;
    if (parse_int(text, 0, INT_MAX, &number, err) < 0) return err_wrap(err, "--launcher-fd");
    struct stat status;
    if (fstat((int)number, &status) < 0 || !S_ISSOCK(status.st_mode))
        return err_set(err, EINVAL, "--launcher-fd: %s is not an open socket", text);
    *fd = (int)number;
    return 0;
}

static int apply_to_drive(struct options *options, int option, struct err *err) {
    struct drive_options *drive = &options->drive;
    int64_t number;
    switch (option) {
    case OPTION_NVME:
        if (options->has_drive) return err_set(err, EINVAL, "--nvme: only one drive can be read");
        options->has_drive = true;
        return pci_parse(optarg, &drive->address, err) < 0 ? err_wrap(err, "--nvme") : 0;
    case OPTION_NVME_LBA:
        if (parse_int(optarg, 0, INT64_MAX, &number, err) < 0) return err_wrap(err, "--nvme-lba");
        drive->first_block = (uint64_t)number;
        break;
    default:
        if (parse_int(optarg, MIN_TIMEOUT_MS, MAX_TIMEOUT_MS, &number, err) < 0)
            return err_wrap(err, "--nvme-timeout");
        drive->timeout_ms = (uint32_t)number;
    }
    options->has_drive_detail = true;
    return 0;
}

/* `word` is the last argument that getopt has finished with. */
static int apply(struct options *options, int option, const char *word, struct err *err) {
    switch (option) {
    case OPTION_LISTEN:
        options->address = optarg;
        return *optarg ? 0 : err_set(err, EINVAL, "--listen needs a value");
    case OPTION_USER: options->user = optarg; return 0;
    case OPTION_GROUP: options->group = optarg; return 0;
    case OPTION_IO: return parse_method(optarg, &options->files.method, err);
    case OPTION_NVME:
    case OPTION_NVME_LBA:
    case OPTION_NVME_TIMEOUT: return apply_to_drive(options, option, err);
    case OPTION_LAUNCHER_FD: return parse_launcher_fd(optarg, &options->launcher_fd, err);
    case OPTION_HELP: options->wants_help = true; return 0;
    case OPTION_VERSION: options->wants_version = true; return 0;
    case 'q': options->log_level = LOG_QUIET; return 0;
    case 'v': options->log_level = LOG_VERBOSE; return 0;
    case ':': return err_set(err, EINVAL, "%s needs a value", word);
    default:
        if (optopt && optopt <= UCHAR_MAX)
            return err_set(err, EINVAL, "unknown option -%c; see --help", optopt);
        return err_set(err, EINVAL, "unknown option %s; see --help", word);
    }
}

int options_parse(struct options *options, int argc, char **argv, struct err *err) {
    *options = (struct options){.launcher_fd = -1,
                                .log_level = LOG_NORMAL,
                                .drive.timeout_ms = DEFAULT_TIMEOUT_MS,
                                .files.method = FILE_AUTO};
    for (int option; (option = getopt_long(argc, argv, ":qv", long_options, NULL)) != -1;)
        if (apply(options, option, argv[optind - 1], err) < 0) return -1;
    options->files.paths = argv + optind;
    options->files.n_paths = argc - optind;
    options->files.must_be_gguf = options->user || options->group;

    if (options->wants_help || options->wants_version) return 0;
    if (options->has_drive_detail && !options->has_drive)
        return err_set(err, EINVAL, "--nvme-lba and --nvme-timeout need --nvme");
    int n_sources = options->has_drive + options->files.n_paths;
    if (n_sources == 0) return err_set(err, EINVAL, "no source was given; see --help");
    if (n_sources > IO_MAX_SOURCES)
        return err_set(err, EINVAL, "%d sources were given, and the limit is %d", n_sources,
                       IO_MAX_SOURCES);
    return 0;
}
