/* What the reader and the writer of /v1/responses agree on. */
#ifndef NTX_FRONTEND_SERVER_API_RESPONSES_H
#define NTX_FRONTEND_SERVER_API_RESPONSES_H

/* Some clients send back nothing of a reasoning item but its encrypted_content. The reasoning is no
 * secret here, so that is the text itself, after this. */
#define RESPONSES_REASONING_MARK "ntx:"

#endif
