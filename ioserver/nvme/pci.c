#include "ioserver/nvme/pci.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "shared/sysfs.h"
#include "shared/util.h"

/* Takes up to `most_digits` hexadecimal digits and the character `then` off `*text`. */
static bool take_field(const char **text, size_t most_digits, char then, unsigned *value) {
    size_t n_digits = strspn(*text, "0123456789abcdefABCDEF");
    if (n_digits == 0 || n_digits > most_digits || (*text)[n_digits] != then) return false;
    *value = (unsigned)strtoul(*text, NULL, 16);
    *text += n_digits + 1;
    return true;
}

int pci_parse(const char *text, struct pci_address *address, struct err *err) {
    const char *rest = text;
    unsigned domain = 0, bus, device, function;
    bool has_domain = strchr(text, ':') != strrchr(text, ':');
    if ((has_domain && !take_field(&rest, 8, ':', &domain)) || !take_field(&rest, 2, ':', &bus) ||
        !take_field(&rest, 2, '.', &device) || !take_field(&rest, 1, '\0', &function) ||
        device > 0x1f || function > 7)
        return err_set(err, EINVAL, "'%s' is not a PCI address, such as 0000:01:00.0", text);
    snprintf(address->text, sizeof address->text, "%04x:%02x:%02x.%x", domain, bus, device,
             function);
    return 0;
}

/* The last part of what the link `name` points to, or "". */
static const char *link_name(int dir, const char *name, char buffer[PATH_MAX]) {
    ssize_t size = readlinkat(dir, name, buffer, PATH_MAX - 1);
    buffer[size < 0 ? 0 : size] = '\0';
    const char *slash = strrchr(buffer, '/');
    return slash ? slash + 1 : buffer;
}

static bool is_nvme(const char *path) {
    char *class = sysfs_read(path, "class");
    bool is_drive = strcmp(class, "0x010802\n") == 0;
    free(class);
    return is_drive;
}

static int find_group(int dir, const struct pci_address *address, struct err *err) {
    char buffer[PATH_MAX];
    int64_t group;
    if (parse_int(link_name(dir, "iommu_group", buffer), 0, INT_MAX, &group, err) < 0)
        return err_set(err, ENOTSUP, "the IOMMU is off; `ntx doctor` says how to turn it on");

    const char *driver = link_name(dir, "driver", buffer);
    if (strcmp(driver, "vfio-pci") != 0)
        return err_set(err, EBUSY, "it is bound to %s, not to vfio-pci; run `setup_nvme.sh %s`",
                       *driver ? driver : "nothing", address->text);
    return (int)group;
}

int pci_find_drive(const struct pci_address *address, struct err *err) {
    char path[64];
    snprintf(path, sizeof path, "/sys/bus/pci/devices/%s", address->text);
    int dir = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (dir < 0 && errno == ENOENT)
        return err_set(err, ENODEV, "there is no such PCI device; `lspci -D` lists them");
    if (dir < 0) return err_sys(err, "cannot open %s", path);
    /* Opening a device resets it, so its kind has to be known before. */
    int group = is_nvme(path)
                    ? find_group(dir, address, err)
                    : err_set(err, ENODEV, "it is not an NVMe drive; `lspci -D` lists them");
    close(dir);
    return group;
}
