/* without_uring COMMAND...: runs it with io_uring forbidden, or exits 77 where that cannot be done.
 */
#include <stdio.h>
#include <unistd.h>

#include "tests/io/forbid.h"

int main(int argc, char **argv) {
    if (argc < 2) {
        fputs("usage: without_uring COMMAND...\n", stderr);
        return 2;
    }
    if (!forbid_io_uring()) {
        perror("cannot install a seccomp filter");
        return 77;
    }
    execvp(argv[1], argv + 1);
    perror(argv[1]);
    return 127;
}
