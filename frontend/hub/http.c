#include "frontend/hub/http.h"

#include <ctype.h>
#include <curl/curl.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "frontend/hub/files.h"
#include "shared/log.h"
#include "shared/util.h"

enum {
    CONNECT_TIMEOUT_S = 15,
    STALL_TIMEOUT_S = 30,
    MAX_REDIRECTS = 10,
    RECEIVE_BUFFER_BYTES = 512 << 10,
    FIRST_PAUSE_MS = 250, /* doubles with each attempt that gains nothing */
    ATTEMPTS_AT_FIRST = 3,
    ATTEMPTS_UNDER_WAY = 8, /* half a minute of pauses: a long download is worth waiting for */
    ATTEMPTS_WHEN_LIMITED = 6,
    LONGEST_WAIT_S = 600, /* Hugging Face counts requests over five minutes */
};

/* Its storage refuses a file of over 50 GB unless it is asked for in ranges. */
#define MAX_RANGE_BYTES (16 * GIB)

struct http {
    CURL *curl;
    char *endpoint;
    struct curl_slist *authorization;
    char detail[CURL_ERROR_SIZE];
};

struct attempt {
    struct http *http;
    struct http_request *request;
    uint64_t offset;      /* in the whole body, of the next byte to arrive */
    bool stopped;         /* by a callback, which has set `err` */
    bool worth_repeating; /* after a failure */
    bool is_limited;      /* by HTTP 429 */
    uint64_t wait_s;      /* that the server asks for, or 0 */
    struct err *err;
};

static const char *env_or(const char *variable, const char *otherwise) {
    const char *value = getenv(variable);
    return value && *value ? value : otherwise;
}

static int set_endpoint(struct http *http, struct err *err) {
    char *url = http->endpoint = xstrdup(env_or("HF_ENDPOINT", "https://huggingface.co"));
    for (size_t end = strlen(url); end > 0 && url[end - 1] == '/';) url[--end] = '\0';
    bool secure = strncasecmp(url, "https://", 8) == 0;
    if (!secure && strncasecmp(url, "http://", 7) != 0)
        return err_set(err, EINVAL, "HF_ENDPOINT must start with https:// or http://");
#if CURL_AT_LEAST_VERSION(7, 85, 0)
    curl_easy_setopt(http->curl, CURLOPT_REDIR_PROTOCOLS_STR, secure ? "https" : "http,https");
#else
    curl_easy_setopt(http->curl, CURLOPT_REDIR_PROTOCOLS,
                     (long)(CURLPROTO_HTTPS | (secure ? 0 : CURLPROTO_HTTP)));
#endif
    return 0;
}

/* The file that `hf auth login` writes, or NULL. The caller frees the path. */
static char *token_file(void) {
    char *path = path_from_env("HF_TOKEN_PATH", "");
    if (!path) path = path_from_env("HF_HOME", "token");
    return path ? path : path_in_user_cache("huggingface/token");
}

/* libcurl drops this header when a redirect changes the host, the port or the scheme. */
static int use_token(struct http *http, const char *token, const char *origin, struct err *err) {
    token += strspn(token, " \t\r\n");
    size_t size = 0;
    while (isgraph((unsigned char)token[size])) size++;
    if (token[size + strspn(token + size, " \t\r\n")])
        return err_set(err, EINVAL, "%s holds a space or a character that no token has", origin);
    if (size == 0) return 0;
    char *header = xasprintf("Authorization: Bearer %.*s", (int)size, token);
    http->authorization = curl_slist_append(NULL, header);
    curl_easy_setopt(http->curl, CURLOPT_HTTPHEADER, http->authorization);
    free(header);
    return 0;
}

static int set_token(struct http *http, struct err *err) {
    const char *token = env_or("HF_TOKEN", env_or("HUGGING_FACE_HUB_TOKEN", NULL));
    if (token) return use_token(http, token, "HF_TOKEN", err);
    if (env_is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return 0;
    char *path = token_file(), *stored = path ? read_text(path, err) : NULL;
    int result = stored ? use_token(http, stored, path, err) : 0;
    free(stored);
    free(path);
    return result;
}

/* The curl program reads these variables; the library does not. */
static void set_certificates(CURL *curl) {
    const char *file = env_or("CURL_CA_BUNDLE", env_or("SSL_CERT_FILE", NULL));
    const char *folder = env_or("SSL_CERT_DIR", NULL);
    if (file) curl_easy_setopt(curl, CURLOPT_CAINFO, file);
    if (folder) curl_easy_setopt(curl, CURLOPT_CAPATH, folder);
}

static long response_status(const struct http *http) {
    long status = 0;
    curl_easy_getinfo(http->curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

/* Only the query is kept, so that a link cannot lead the token to another host. */
static char *parse_next_query(const char *links) {
    const char *end = strstr(links, ">; rel=\"next\"");
    const char *start = end ? memrchr(links, '<', (size_t)(end - links)) : NULL;
    const char *query = start ? memchr(start, '?', (size_t)(end - start)) : NULL;
    return query ? xasprintf("%.*s", (int)(end - query), query) : NULL;
}

static size_t on_header(char *data, size_t one, size_t size, void *context) {
    static const char range[] = "content-range: bytes ", link[] = "link:", limit[] = "ratelimit:";
    struct attempt *a = context;
    char *line = xasprintf("%.*s", (int)(one * size), data);
    if (strncmp(line, "HTTP/", 5) == 0) {
        a->offset = 0; /* which stands if the server ignores Range */
    } else if (strncasecmp(line, range, strlen(range)) == 0) {
        a->offset = strtoull(line + strlen(range), NULL, 10);
    } else if (strncasecmp(line, link, strlen(link)) == 0 && !a->request->next_query) {
        a->request->next_query = parse_next_query(line);
    } else if (strncasecmp(line, limit, strlen(limit)) == 0 && strstr(line, ";t=")) {
        a->wait_s = strtoull(strstr(line, ";t=") + strlen(";t="), NULL, 10);
    }
    free(line);
    return size;
}

static int deliver(struct attempt *a, const char *data, size_t size) {
    struct http_request *r = a->request;
    if (a->offset != 0 && a->offset != r->have_bytes)
        return err_set(a->err, EPROTO, "the server sent another range than was asked for");
    if (r->progress.total_bytes && a->offset + size > r->progress.total_bytes)
        return err_set(a->err, EPROTO, "the server sent more than the %" PRIu64 " bytes it listed",
                       r->progress.total_bytes);
    if (r->write(r->context, a->offset, data, size, a->err) < 0) return -1;
    a->offset += size;
    r->have_bytes = a->offset;
    return 0;
}

static size_t on_body(char *data, size_t one, size_t size, void *context) {
    struct attempt *a = context;
    long status = response_status(a->http);
    if (status != 200 && status != 206) return 0;
    if (size > 0 && deliver(a, data, one * size) < 0) a->stopped = true;
    uint64_t stop_bytes = a->request->stop_bytes;
    bool has_too_much = stop_bytes && a->offset > stop_bytes; /* the server ignores Range */
    return a->stopped || has_too_much ? 0 : size;
}

static uint64_t shown_bytes(const struct http_request *request) {
    return min_u64(request->have_bytes, request->progress.total_bytes);
}

static int on_tick(void *context, curl_off_t down_total, curl_off_t down, curl_off_t up_total,
                   curl_off_t up) {
    (void)down_total, (void)down, (void)up_total, (void)up;
    struct attempt *a = context;
    if (!a->stopped && progress_report(&a->request->progress, shown_bytes(a->request), a->err) < 0)
        a->stopped = true;
    return a->stopped;
}

struct http *http_open(struct err *err) {
    struct http *http = xcalloc(1, sizeof *http);
    CURL *curl = http->curl = curl_easy_init();
    if (!curl) err_format(err, ENOMEM, "cannot start libcurl");
    if (!curl || set_endpoint(http, err) < 0 || set_token(http, err) < 0) {
        http_close(http);
        return NULL;
    }
    set_certificates(curl);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "ntx");
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, http->detail);
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, (long)MAX_REDIRECTS);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_TIMEOUT_S);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, (long)STALL_TIMEOUT_S);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)RECEIVE_BUFFER_BYTES);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_tick);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    return http;
}

void http_close(struct http *http) {
    if (!http) return;
    curl_easy_cleanup(http->curl);
    curl_slist_free_all(http->authorization);
    free(http->endpoint);
    free(http);
}

static int explain_status(struct attempt *a, long status) {
    const char *cure;
    int code = EACCES;
    if (status == 401 && a->http->authorization) {
        cure = "check the name, and that the token of HF_TOKEN or `hf auth login` is valid";
    } else if (status == 401) { /* also the answer for a repository that does not exist */
        cure = "check the name; a private or gated repository needs a token in HF_TOKEN, or `hf "
               "auth login`";
    } else if (status == 403) {
        cure = "access is denied; accept the model's terms on its page, and put a token that may "
               "read it in HF_TOKEN";
    } else if (status == 404) {
        cure = "not found; check the name, and HF_TOKEN if the repository is private";
        code = ENOENT;
    } else {
        a->worth_repeating = status == 408 || status == 429 || status >= 500;
        a->is_limited = status == 429;
        curl_off_t retry_after_s = 0;
        curl_easy_getinfo(a->http->curl, CURLINFO_RETRY_AFTER, &retry_after_s);
        if (!a->is_limited) a->wait_s = 0; /* every answer says when the count starts again */
        if (retry_after_s > 0) a->wait_s = (uint64_t)retry_after_s;
        cure = a->worth_repeating ? "try again later" : "is HF_ENDPOINT a Hugging Face server?";
        code = EPROTO;
    }
    return err_set(a->err, code, "the server answered HTTP %ld: %s", status, cure);
}

static int explain_failure(struct attempt *a, CURLcode code) {
    const char *detail = a->http->detail[0] ? a->http->detail : curl_easy_strerror(code);
    switch (code) {
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
        return err_set(a->err, EPROTO, "%s; CURL_CA_BUNDLE names the certificates to trust",
                       detail);
    case CURLE_UNSUPPORTED_PROTOCOL:
    case CURLE_URL_MALFORMAT:
    case CURLE_TOO_MANY_REDIRECTS: return err_set(a->err, EPROTO, "%s", detail);
    default:
        a->worth_repeating = true;
        return err_set(a->err, EHOSTUNREACH, "the connection failed: %s", detail);
    }
}

static uint64_t wanted_bytes(const struct http_request *request) {
    return request->stop_bytes ? request->stop_bytes : request->progress.total_bytes;
}

/* Returns where the range ends, or UINT64_MAX if it goes to the end of the body. */
static uint64_t set_range(CURL *curl, const struct http_request *r) {
    uint64_t end = min_u64(wanted_bytes(r), r->have_bytes + MAX_RANGE_BYTES);
    bool is_bounded = r->stop_bytes || r->progress.total_bytes > MAX_RANGE_BYTES;
    char *range = is_bounded ? xasprintf("%" PRIu64 "-%" PRIu64, r->have_bytes, end - 1)
                             : xasprintf("%" PRIu64 "-", r->have_bytes);
    curl_easy_setopt(curl, CURLOPT_RANGE, is_bounded || shown_bytes(r) ? range : NULL);
    free(range);
    return is_bounded ? end : UINT64_MAX;
}

/* Returns 0 when all has come, 1 when a range has and there is more, or -1. */
static int perform(struct attempt *a) {
    struct http_request *r = a->request;
    CURL *curl = a->http->curl;
    uint64_t range_end = set_range(curl, r);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, a);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, a);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, a);
    CURLcode code = curl_easy_perform(curl);

    long status = response_status(a->http);
    if (a->stopped) return -1;
    if (wanted_bytes(r) && r->have_bytes >= wanted_bytes(r)) return 0;
    if (r->have_bytes == range_end) return 1;
    if (code != CURLE_OK && code != CURLE_WRITE_ERROR) return explain_failure(a, code);
    if (status != 200 && status != 206) return explain_status(a, status);
    if (code == CURLE_OK && r->progress.total_bytes == 0) return 0;
    a->worth_repeating = true;
    return err_set(a->err, EPROTO, "the server stopped after %" PRIu64 " bytes", r->have_bytes);
}

/* Fails if the attempt is not to be repeated. */
static int pause_after(const struct attempt *a, unsigned n_failures, bool is_under_way) {
    unsigned most = is_under_way    ? ATTEMPTS_UNDER_WAY
                    : a->is_limited ? ATTEMPTS_WHEN_LIMITED
                                    : ATTEMPTS_AT_FIRST;
    if (!a->worth_repeating || n_failures >= most) return -1;
    if (a->wait_s > LONGEST_WAIT_S)
        return err_set(a->err, a->err->code, "%s, in %" PRIu64 " minutes", a->err->text,
                       a->wait_s / 60);
    if (a->wait_s)
        log_note("the server is busy, and asks us to wait %" PRIu64 " s", a->wait_s);
    else
        log_debug("%s; trying again", a->err->text);
    uint64_t pause_ms = max_u64((uint64_t)FIRST_PAUSE_MS << (n_failures - 1), a->wait_s * 1000);
    return progress_wait(&a->request->progress, shown_bytes(a->request), (unsigned)pause_ms,
                         a->err);
}

int http_get(struct http *http, struct http_request *request, struct err *err) {
    char *url = xasprintf("%s/%s", http->endpoint, request->path);
    curl_easy_setopt(http->curl, CURLOPT_URL, url);
    free(url);

    uint64_t most_bytes = shown_bytes(request);
    for (unsigned n_failures = 0;;) {
        struct attempt attempt = {.http = http, .request = request, .err = err};
        int status = perform(&attempt);
        if (status == 0) return 0;
        if (shown_bytes(request) > most_bytes) {
            most_bytes = shown_bytes(request);
            n_failures = 0;
        }
        if (status < 0 && pause_after(&attempt, ++n_failures, most_bytes > 0) < 0) return -1;
    }
}

char *http_escape(const char *path) {
    char *escaped = xcalloc(3 * strlen(path) + 1, 1), *end = escaped;
    for (const unsigned char *c = (const unsigned char *)path; *c; c++) {
        if (*c < 0x80 && (isalnum(*c) || strchr("/-_.~", *c)))
            *end++ = (char)*c;
        else
            end += snprintf(end, sizeof "%00", "%%%02X", *c);
    }
    return escaped;
}
