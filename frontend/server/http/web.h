/* The page at /. The files in ../web are built into the program as they are. */
#ifndef NTX_FRONTEND_SERVER_HTTP_WEB_H
#define NTX_FRONTEND_SERVER_HTTP_WEB_H

#include "frontend/server/http/exchange.h"

struct web_file;

const struct web_file *web_find(const char *path); /* or NULL */
void web_respond(const struct web_file *file, struct exchange *exchange);

#endif
