#include "frontend/hub/catalog.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "frontend/hub/cache.h"
#include "frontend/hub/files.h"
#include "frontend/hub/shards.h"
#include "frontend/hub/variant.h"
#include "shared/log.h"
#include "shared/util.h"

enum { MAX_DEPTH = 4 }; /* of folders in a repository, which also ends cycles of links */

bool catalog_is_repo(const char *repo) {
    for (const char *c = repo; *c; c++)
        if (!isalnum((unsigned char)*c) && !strchr("-_./", *c)) return false;
    const char *slash = strchr(repo, '/');
    return slash && !strchr(slash + 1, '/') && path_is_contained(repo);
}

static bool is_wanted(const struct catalog *catalog, const char *repo) {
    return !catalog->only_repo || strcasecmp(catalog->only_repo, repo) == 0;
}

static void add_file(struct catalog *catalog, const char *repo, const char *name,
                     const char *path) {
    if (!variant_is_model(name)) return;
    struct hub_files shards = {0};
    struct err err;
    if (catalog->is_unchecked) {
        files_add(&shards, xstrdup(path));
    } else if (shards_find(path, &shards, &err) < 0) {
        log_debug("%s", err.text);
        /* Downloading it again would mend a damaged model, but not an unsupported one. */
        if (err.code != ENOTSUP) return;
        files_add(&shards, xstrdup(path));
    }
    struct catalog_entry entry = {xstrdup(repo), xstrdup(name), xstrdup(path), 0};
    for (size_t i = 0; i < shards.count; i++) entry.size_bytes += path_size(shards.paths[i]);
    catalog->entries = xrealloc(catalog->entries, catalog->count + 1, sizeof entry);
    catalog->entries[catalog->count++] = entry;
    hub_files_fini(&shards);
}

static void scan_repo(struct catalog *catalog, const char *repo, const char *root) {
    struct hub_files folders = {0};
    files_add(&folders, xstrdup(root));
    for (size_t f = 0, depth = 0, level_end = 1; f < folders.count; f++) {
        if (f == level_end) depth++, level_end = folders.count;
        struct hub_files names = files_in(folders.paths[f]);
        for (size_t i = 0; i < names.count; i++) {
            char *path = xasprintf("%s/%s", folders.paths[f], names.paths[i]);
            if (!path_is_folder(path))
                add_file(catalog, repo, path + strlen(root) + 1, path);
            else if (depth < MAX_DEPTH)
                files_add(&folders, xstrdup(path));
            free(path);
        }
        hub_files_fini(&names);
    }
    hub_files_fini(&folders);
}

/* ORG/REPO/FILE, as ntx and LM Studio keep them. */
static void scan_tree(struct catalog *catalog, const char *root) {
    struct hub_files orgs = files_in(root);
    for (size_t o = 0; o < orgs.count; o++) {
        char *org = xasprintf("%s/%s", root, orgs.paths[o]);
        struct hub_files repos = files_in(org);
        for (size_t r = 0; r < repos.count; r++) {
            char *folder = xasprintf("%s/%s", org, repos.paths[r]);
            const char *repo = folder + strlen(root) + 1;
            if (is_wanted(catalog, repo)) scan_repo(catalog, repo, folder);
            free(folder);
        }
        hub_files_fini(&repos);
        free(org);
    }
    hub_files_fini(&orgs);
}

/* The main branch comes first. Older revisions may hold files that it was never asked for. */
static void scan_snapshots(struct catalog *catalog, const char *repo, const char *folder) {
    struct err ignored;
    char *ref = xasprintf("%s/refs/main", folder), *newest = read_text(ref, &ignored);
    if (newest) newest[strcspn(newest, "\r\n")] = '\0';
    char *parent = xasprintf("%s/snapshots", folder);
    struct hub_files revisions = files_in(parent);
    for (int pass = 0; pass < 2; pass++) {
        for (size_t i = 0; i < revisions.count; i++) {
            bool is_newest = newest && strcmp(revisions.paths[i], newest) == 0;
            if (is_newest != (pass == 0)) continue;
            char *snapshot = xasprintf("%s/%s", parent, revisions.paths[i]);
            scan_repo(catalog, repo, snapshot);
            files_add(&catalog->snapshots, snapshot);
        }
    }
    hub_files_fini(&revisions);
    free(parent);
    free(newest);
    free(ref);
}

/* "ORG/REPO" from PREFIX ORG SEPARATOR REPO, which runs to the end or to another SEPARATOR. */
static char *parse_repo(const char *name, const char *prefix, const char *separator) {
    if (strncmp(name, prefix, strlen(prefix)) != 0) return NULL;
    const char *org = name + strlen(prefix), *org_end = strstr(org, separator);
    if (!org_end) return NULL;
    const char *repo = org_end + strlen(separator), *repo_end = strstr(repo, separator);
    return xasprintf("%.*s/%.*s", (int)(org_end - org), org,
                     (int)(repo_end ? (size_t)(repo_end - repo) : strlen(repo)), repo);
}

/* models--ORG--REPO/snapshots/REVISION/FILE, as huggingface_hub and newer llama.cpp keep them. */
static void scan_hub(struct catalog *catalog, const char *root) {
    struct hub_files names = files_in(root);
    for (size_t i = 0; i < names.count; i++) {
        char *repo = parse_repo(names.paths[i], "models--", "--");
        char *folder = xasprintf("%s/%s", root, names.paths[i]);
        if (repo && is_wanted(catalog, repo)) scan_snapshots(catalog, repo, folder);
        free(folder);
        free(repo);
    }
    hub_files_fini(&names);
}

static bool flat_name_is_in(const char *name, const char *repo) {
    for (; *repo; repo++, name++)
        if (*name != (*repo == '/' ? '_' : *repo)) return false;
    return *name == '_';
}

/* Underscores may also be part of ORG and REPO. A file manifest=ORG=REPO=TAG.json settles that;
 * without one, REPO ends with "GGUF" if it can, and else at the first underscore. */
static char *repo_of_flat_name(const char *name, const struct hub_files *neighbours) {
    char *best = NULL;
    for (size_t i = 0; i < neighbours->count; i++) {
        char *repo = parse_repo(neighbours->paths[i], "manifest=", "=");
        if (repo && flat_name_is_in(name, repo) && (!best || strlen(repo) > strlen(best))) {
            free(best);
            best = repo;
        } else {
            free(repo);
        }
    }
    const char *org_end = strchr(name, '_');
    if (best || !org_end) return best;
    const char *suffix = strcasestr(org_end, "GGUF_"),
               *end = strchr(suffix ? suffix : org_end + 1, '_');
    if (!end) return NULL;
    best = xasprintf("%.*s", (int)(end - name), name);
    best[org_end - name] = '/';
    return best;
}

/* ORG_REPO_FILE, as older llama.cpp keeps them. */
static void scan_flat(struct catalog *catalog, const char *root) {
    struct hub_files names = files_in(root);
    for (size_t i = 0; i < names.count; i++) {
        if (!path_has_suffix(names.paths[i], ".gguf")) continue;
        char *repo = repo_of_flat_name(names.paths[i], &names);
        char *path = xasprintf("%s/%s", root, names.paths[i]);
        if (repo && is_wanted(catalog, repo))
            add_file(catalog, repo, names.paths[i] + strlen(repo) + 1, path);
        free(path);
        free(repo);
    }
    hub_files_fini(&names);
}

static char *hugging_face_folder(void) {
    char *folder = path_from_env("HF_HUB_CACHE", "");
    if (!folder) folder = path_from_env("HUGGINGFACE_HUB_CACHE", "");
    if (!folder) folder = path_from_env("HF_HOME", "hub");
    return folder ? folder : path_in_user_cache("huggingface/hub");
}

static char *llama_cpp_folder(void) {
    char *folder = path_from_env("LLAMA_CACHE", "");
    return folder ? folder : path_in_user_cache("llama.cpp");
}

static void scan_caches(struct catalog *catalog) {
    struct {
        void (*scan)(struct catalog *, const char *);
        char *root;
    } caches[] = {
        {scan_tree, cache_models_folder()},
        {scan_hub, hugging_face_folder()},
        {scan_hub, llama_cpp_folder()},
        {scan_flat, llama_cpp_folder()},
        {scan_tree, path_from_env("HOME", ".lmstudio/models")},
        {scan_tree, path_from_env("HOME", ".cache/lm-studio/models")},
    };
    for (size_t i = 0; i < ARRAY_SIZE(caches); i++) {
        if (caches[i].root) caches[i].scan(catalog, caches[i].root);
        free(caches[i].root);
    }
}

void catalog_init(struct catalog *catalog, const char *repo) {
    *catalog = (struct catalog){.only_repo = repo};
    scan_caches(catalog);
}

void catalog_init_unchecked(struct catalog *catalog) {
    *catalog = (struct catalog){.is_unchecked = true};
    scan_caches(catalog);
}

void catalog_fini(struct catalog *catalog) {
    for (size_t i = 0; i < catalog->count; i++) {
        free(catalog->entries[i].path);
        free(catalog->entries[i].name);
        free(catalog->entries[i].repo);
    }
    free(catalog->entries);
    hub_files_fini(&catalog->snapshots);
}

const struct catalog_entry *catalog_choose(const struct catalog *catalog, const char *repo,
                                           const char *wanted) {
    struct hub_files names = {.paths = xcalloc(catalog->count, sizeof *names.paths)};
    for (size_t i = 0; i < catalog->count; i++)
        if (strcasecmp(catalog->entries[i].repo, repo) == 0)
            names.paths[names.count++] = catalog->entries[i].name;
    const char *chosen = variant_choose(&names, wanted);
    free(names.paths);
    for (size_t i = 0; i < catalog->count; i++)
        if (catalog->entries[i].name == chosen) return &catalog->entries[i];
    return NULL;
}
