#include "frontend/server/http/access.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <strings.h>
#include <sys/utsname.h>

#include "frontend/server/api/salt.h"
#include "frontend/server/http/peer.h"
#include "shared/util.h"

/* Takes the next item off a list that is joined by commas; the list becomes NULL after its last. */
static struct span next_item(const char **list) {
    const char *start = *list + strspn(*list, " "), *end = strchrnul(start, ',');
    *list = *end ? end + 1 : NULL;
    while (end > start && (end[-1] == ' ' || end[-1] == '/')) end--;
    return (struct span){start, (size_t)(end - start)};
}

int access_vet_origins(const char *list, struct err *err) {
    while (list) {
        struct span item = next_item(&list);
        const char *mark = memmem(item.data, item.size, "://", 3);
        size_t host_at = mark ? (size_t)(mark - item.data) + 3 : 0;
        bool is_origin = mark && strcspn(item.data + host_at, "/*") >= item.size - host_at;
        if (!is_origin && !span_equals(item, span_of("*")))
            return err_set(err, EINVAL,
                           "--cors-origin: \"%.*s\" is neither * nor an origin such as "
                           "http://localhost:3000",
                           (int)item.size, item.data);
    }
    return 0;
}

int access_vet_key(const char *key, const char *source, struct err *err) {
    const char *end = key;
    while (*end > ' ' && *end <= '~') end++;
    if (end > key && !*end) return 0;
    return err_set(err, EINVAL, "%s must be printable ASCII without spaces, and not empty", source);
}

/* All who come through one proxy are its user, unless it says whom it speaks for. A client may
 * write those headers too, but can only set itself further apart. */
uint64_t access_salt(const struct access *access, const struct exchange *exchange) {
    static const char *const headers[] = {"Forwarded", "X-Forwarded-For", "X-Real-IP"};
    uint64_t salt = peer_salt(exchange_fd(exchange));
    for (size_t i = 0; i < ARRAY_SIZE(headers); i++) {
        const char *client = exchange_header(exchange, headers[i]);
        if (client) salt = salt_add(salt, headers[i], span_of(client));
    }
    /* Two servers with different keys may be attached to one worker. */
    return salt && access->key ? salt_add(salt, "key", span_of(access->key)) : salt;
}

static bool is_in_domain(const char *name, const char *domain) {
    const char *dot = strrchr(name, '.');
    return strcasecmp(dot ? dot + 1 : name, domain) == 0;
}

/* As other machines of a home network call this one: box, or by mDNS box.local. They could forge
 * that name, so it counts only if they may call the server anyway. */
static bool is_machine_name(const char *name) {
    struct utsname machine;
    uname(&machine);
    size_t size = strlen(machine.nodename);
    return strncasecmp(name, machine.nodename, size) == 0 &&
           (!name[size] || strcasecmp(name + size, ".local") == 0);
}

/* A page can point its own name at 127.0.0.1, and is then no foreign origin to the browser. It
 * cannot do that with an address, or with a name that the public DNS will never hold, such as
 * host.docker.internal. */
static bool is_own_host(const struct access *access, const char *host) {
    if (host[0] == '[') return true;
    char name[NI_MAXHOST];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(host, ":"), host);
    return inet_pton(AF_INET, name, &(struct in_addr){0}) == 1 || is_in_domain(name, "localhost") ||
           is_in_domain(name, "internal") || (!access->is_loopback && is_machine_name(name)) ||
           (access->host && strcasecmp(name, access->host) == 0);
}

/* Whether the request comes from this server's own page. To localhost and over HTTPS the browser
 * says so itself, which holds even if a proxy changes Host. A foreign page that has pointed its
 * name here looks the same, but lacks the key. */
static bool is_own_origin(const struct access *access, const struct exchange *exchange,
                          const char *origin, const char *host) {
    if (!host || !(access->key || is_own_host(access, host))) return false;
    const char *site = exchange_header(exchange, "Sec-Fetch-Site"), *mark = strstr(origin, "://");
    return (site && strcmp(site, "same-origin") == 0) || (mark && strcasecmp(mark + 3, host) == 0);
}

static bool is_allowed_origin(const char *list, const char *origin) {
    while (list) {
        struct span item = next_item(&list);
        if (span_equals(item, span_of("*"))) return true;
        if (item.size == strlen(origin) && strncasecmp(item.data, origin, item.size) == 0)
            return true;
    }
    return false;
}

int access_check_source(const struct access *access, struct exchange *exchange,
                        struct api_error *error) {
    const char *host = exchange_header(exchange, "Host");
    if (host && access->is_loopback && !access->key && !is_own_host(access, host))
        return api_fail(error, HTTP_FORBIDDEN, "host_not_allowed", NULL,
                        "the Host \"%.100s\" is not this machine; have the proxy send \"Host: "
                        "localhost\", or start the server with --api-key",
                        host);
    if (access->origins) exchange_add_header(exchange, "Vary", "Origin");
    const char *origin = exchange_header(exchange, "Origin");
    if (!origin || is_own_origin(access, exchange, origin, host)) return 0;
    if (!is_allowed_origin(access->origins, origin))
        return api_fail(error, HTTP_FORBIDDEN, "origin_not_allowed", NULL,
                        "pages from \"%.100s\" may not call this server; --cors-origin allows it",
                        origin);
    exchange_add_header(exchange, "Access-Control-Allow-Origin", origin);
    return 0;
}

/* Takes a time that does not depend on how much of the guess is right. */
static bool is_key(struct span key, struct span guess) {
    volatile unsigned difference = key.size != guess.size;
    for (size_t i = 0; i < guess.size; i++)
        difference |= (unsigned char)(guess.data[i] ^ key.data[i % key.size]);
    return difference == 0;
}

static const char *bearer_token(const struct exchange *exchange) {
    static const char scheme[] = "Bearer ";
    const char *value = exchange_header(exchange, "Authorization");
    if (!value || strncasecmp(value, scheme, strlen(scheme)) != 0) return NULL;
    value += strlen(scheme);
    return value + strspn(value, " ");
}

/* Anthropic's clients may send both headers, of which only one is meant for us. */
int access_check_key(const struct access *access, struct exchange *exchange,
                     struct api_error *error) {
    const char *token = bearer_token(exchange), *other = exchange_header(exchange, "x-api-key");
    if (!access->key || (token && is_key(span_of(access->key), span_of(token))) ||
        (other && is_key(span_of(access->key), span_of(other))))
        return 0;
    exchange_add_header(exchange, "WWW-Authenticate", "Bearer");
    return api_fail(error, HTTP_UNAUTHORIZED, "invalid_api_key", NULL, "%s",
                    token || other
                        ? "the API key is wrong"
                        : "this server needs an API key, as \"Authorization: Bearer KEY\" "
                          "or \"x-api-key: KEY\"");
}

void access_answer_preflight(struct exchange *exchange) {
    const char *headers = exchange_header(exchange, "Access-Control-Request-Headers");
    if (headers) exchange_add_header(exchange, "Access-Control-Allow-Headers", headers);
    exchange_add_header(exchange, "Access-Control-Allow-Methods", "GET, POST");
    exchange_add_header(exchange, "Access-Control-Max-Age", "600");
    exchange_respond(exchange, HTTP_NO_CONTENT, NULL, span_of(""));
}
