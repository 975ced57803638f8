/* Seccomp filters that make this process and its children meet the refusals of other machines.
 * Each returns false where filters are not allowed. */
#ifndef NTX_TESTS_IO_FORBID_H
#define NTX_TESTS_IO_FORBID_H

#include <stdbool.h>

bool forbid_call(int number, int code); /* the system call fails with that errno */
bool forbid_io_uring(void);             /* as Docker does */
bool forbid_o_direct(void);             /* as many FUSE file systems do */

#endif
