#include "frontend/hub/remote.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "frontend/hub/files.h"
#include "shared/log.h"
#include "shared/util.h"

enum { MAX_PAGE_BYTES = 16 << 20, MAX_PAGES = 100, MAX_FILES = 1 << 16 };
#define MAX_FILE_BYTES (UINT64_C(1) << 46) /* so that the sum of all sizes fits */

struct page {
    char *text;
    size_t size;
};

static int write_page(void *context, uint64_t offset, const void *data, size_t size,
                      struct err *err) {
    struct page *page = context;
    if (offset + size > MAX_PAGE_BYTES)
        return err_set(err, EFBIG, "a page of the list of files exceeds the limit of %s",
                       format_size(MAX_PAGE_BYTES).text);
    page->size = offset + size;
    page->text = xrealloc(page->text, page->size, 1);
    memcpy(page->text + offset, data, size);
    return 0;
}

static struct sha256_hex make_key(const char *name, const char *version) {
    struct sha256_ctx hash;
    sha256_init(&hash);
    sha256_update(&hash, strlen(name) + 1, (const uint8_t *)name);
    sha256_update(&hash, strlen(version), (const uint8_t *)version);
    return sha256_finish(&hash);
}

static int add_entry(struct remote *remote, const json_t *entry, struct err *err) {
    const char *name = json_text(entry, "path");
    if (!json_text_is(entry, "type", "file") || !path_is_contained(name)) return 0;
    if (remote->count == MAX_FILES)
        return err_set(err, EFBIG, "it has more files than the limit of %d", MAX_FILES);
    struct remote_file file = {0};
    if (!json_whole(json_object_get(entry, "size"), MAX_FILE_BYTES, &file.size_bytes))
        return err_set(err, EPROTO, "the server lists no valid size for %s", name);
    /* A gated repository shows asterisks here to those whom it will refuse the file. */
    const char *sha256 = json_text(json_object_get(entry, "lfs"), "oid");
    if (sha256_is_hex(sha256)) memcpy(file.sha256.text, sha256, sizeof file.sha256.text);
    file.key = make_key(name, *file.sha256.text ? sha256 : json_text(entry, "oid"));
    file.name = xstrdup(name);
    remote->files = xrealloc(remote->files, remote->count + 1, sizeof file);
    remote->files[remote->count++] = file;
    return 0;
}

static int add_page(struct remote *remote, const struct page *page, struct err *err) {
    json_t *entries = json_loadb(page->text, page->size, 0, NULL);
    int result = 0;
    if (!json_is_array(entries))
        result =
            err_set(err, EPROTO,
                    "the server's answer is not a list of files; check HF_ENDPOINT and any proxy");
    for (size_t i = 0; result == 0 && i < json_array_size(entries); i++)
        result = add_entry(remote, json_array_get(entries, i), err);
    json_decref(entries);
    return result;
}

/* Replaces *query with that of the next page, or with NULL. */
static int fetch_page(struct remote *remote, char **query, struct err *err) {
    struct page page = {0};
    char *path = xasprintf("api/models/%s/tree/main%s", remote->repo, *query);
    struct http_request request = {
        .path = path,
        .progress = {remote->options, "listing files", 0},
        .write = write_page,
        .context = &page,
    };
    int result = http_get(remote->http, &request, err) < 0 ? -1 : add_page(remote, &page, err);
    free(*query);
    *query = request.next_query;
    free(path);
    free(page.text);
    return result;
}

int remote_open(struct remote *remote, const char *repo, const struct hub_options *options,
                struct err *err) {
    *remote = (struct remote){.repo = repo, .options = options, .http = http_open(err)};
    if (!remote->http) return -1;
    char *query = xstrdup("?recursive=true");
    int result = 0;
    for (int pages = 0; result == 0 && query; pages++)
        result = pages < MAX_PAGES
                     ? fetch_page(remote, &query, err)
                     : err_set(err, EFBIG, "its list of files has more than %d pages", MAX_PAGES);
    free(query);
    if (result < 0) remote_close(remote);
    return result;
}

void remote_close(struct remote *remote) {
    for (size_t i = 0; i < remote->count; i++) free(remote->files[i].name);
    free(remote->files);
    http_close(remote->http);
}

const struct remote_file *remote_find(const struct remote *remote, const char *name) {
    for (size_t i = 0; i < remote->count; i++)
        if (strcmp(remote->files[i].name, name) == 0) return &remote->files[i];
    return NULL;
}

int remote_get(const struct remote *remote, const struct remote_file *file,
               struct http_request *request, struct err *err) {
    char *name = http_escape(file->name),
         *path = xasprintf("%s/resolve/main/%s", remote->repo, name);
    request->path = path;
    int result = http_get(remote->http, request, err);
    free(request->next_query);
    request->path = request->next_query = NULL;
    free(path);
    free(name);
    return result;
}
