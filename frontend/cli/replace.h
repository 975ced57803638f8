/* Writes a file so that, whatever happens, it holds either all of the old text or all of the new.
 */
#ifndef NTX_FRONTEND_CLI_REPLACE_H
#define NTX_FRONTEND_CLI_REPLACE_H

#include <stdio.h>

#include "shared/err.h"

/* `fill` returns a negative number if it fails. A new file is private to the user, an old one keeps
 * its permissions, and a symbolic link stays one. Only a writable, regular file is replaced. */
int replace_file(const char *path, int (*fill)(FILE *file, void *context), void *context,
                 struct err *err);

#endif
