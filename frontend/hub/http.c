#include "frontend/hub/http.h"

#include <ctype.h>
#include <curl/curl.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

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
};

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

/* libcurl drops this header when a redirect changes the host, the port or the scheme. */
static int set_token(struct http *http, struct err *err) {
    const char *token = env_or("HF_TOKEN", "");
    token += strspn(token, " \t\r\n");
    size_t size = 0;
    while (isgraph((unsigned char)token[size])) size++;
    if (token[size + strspn(token + size, " \t\r\n")])
        return err_set(err, EINVAL, "HF_TOKEN holds a space or a character that no token has");
    if (size == 0) return 0;
    char *header = xasprintf("Authorization: Bearer %.*s", (int)size, token);
    http->authorization = curl_slist_append(NULL, header);
    curl_easy_setopt(http->curl, CURLOPT_HTTPHEADER, http->authorization);
    free(header);
    return 0;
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
    static const char range[] = "content-range: bytes ", link[] = "link:";
    struct attempt *a = context;
    char *line = xasprintf("%.*s", (int)(one * size), data);
    if (strncmp(line, "HTTP/", 5) == 0) {
        a->offset = 0; /* which stands if the server ignores Range */
    } else if (strncasecmp(line, range, strlen(range)) == 0) {
        a->offset = strtoull(line + strlen(range), NULL, 10);
    } else if (strncasecmp(line, link, strlen(link)) == 0 && !a->request->next_query) {
        a->request->next_query = parse_next_query(line);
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
    return a->stopped ? 0 : size;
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
        cure = "check the name, and that HF_TOKEN is valid";
    } else if (status == 401) { /* also the answer for a repository that does not exist */
        cure = "check the name; a private or gated repository needs a token in HF_TOKEN";
    } else if (status == 403) {
        cure = "access is denied; accept the model's terms on its page, and put a token that may "
               "read it in HF_TOKEN";
    } else if (status == 404) {
        cure = "not found; check the name, and HF_TOKEN if the repository is private";
        code = ENOENT;
    } else {
        a->worth_repeating = status == 408 || status == 429 || status >= 500;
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

static int perform(struct attempt *a) {
    struct http_request *r = a->request;
    CURL *curl = a->http->curl;
    char range[24];
    snprintf(range, sizeof range, "%" PRIu64 "-", r->have_bytes);
    curl_easy_setopt(curl, CURLOPT_RANGE, shown_bytes(r) ? range : NULL);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, a);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, a);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, a);
    CURLcode code = curl_easy_perform(curl);

    long status = response_status(a->http);
    if (a->stopped) return -1;
    if (r->progress.total_bytes && r->have_bytes == r->progress.total_bytes) return 0;
    if (code != CURLE_OK && code != CURLE_WRITE_ERROR) return explain_failure(a, code);
    if (status != 200 && status != 206) return explain_status(a, status);
    if (code == CURLE_OK && r->progress.total_bytes == 0) return 0;
    a->worth_repeating = true;
    return err_set(a->err, EPROTO, "the server stopped after %" PRIu64 " bytes", r->have_bytes);
}

int http_get(struct http *http, struct http_request *request, struct err *err) {
    char *url = xasprintf("%s/%s", http->endpoint, request->path);
    curl_easy_setopt(http->curl, CURLOPT_URL, url);
    free(url);

    uint64_t most_bytes = shown_bytes(request);
    for (unsigned failures = 1;; failures++) {
        struct attempt attempt = {.http = http, .request = request, .err = err};
        if (perform(&attempt) == 0) return 0;
        if (shown_bytes(request) > most_bytes) {
            most_bytes = shown_bytes(request);
            failures = 1;
        }
        if (!attempt.worth_repeating ||
            failures == (most_bytes ? ATTEMPTS_UNDER_WAY : ATTEMPTS_AT_FIRST))
            return -1;
        log_debug("%s; trying again", err->text);
        unsigned pause_ms = (unsigned)FIRST_PAUSE_MS << (failures - 1);
        if (progress_wait(&request->progress, shown_bytes(request), pause_ms, err) < 0) return -1;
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
