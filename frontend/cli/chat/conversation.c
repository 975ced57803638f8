#include "frontend/cli/chat/conversation.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "frontend/cli/replace.h"
#include "frontend/text/input.h"
#include "frontend/text/utf8.h"
#include "shared/util.h"

#define FORMAT_NAME "ntx-chat"
enum { FORMAT_VERSION = 1 };

static json_t *new_message(const char *role, struct span text) {
    return json_pack("{s:s,s:s%}", "role", role, "content", text.data, text.size);
}

void conversation_add_question(json_t *messages, struct span text) {
    json_array_append_new(messages, new_message("user", text));
}

void conversation_add_answer(json_t *messages, struct span text, struct span reasoning) {
    json_t *message = new_message("assistant", text);
    if (reasoning.size)
        json_object_set_new(message, "reasoning_content",
                            json_stringn(reasoning.data, reasoning.size));
    json_array_append_new(messages, message);
}

void conversation_drop_last(json_t *messages) {
    json_array_remove(messages, json_array_size(messages) - 1);
}

static bool has_text(const json_t *object, const char *key, const char *text) {
    const char *value = json_string_value(json_object_get(object, key));
    return value && strcmp(value, text) == 0;
}

bool conversation_is_question(const json_t *messages, size_t index) {
    return has_text(json_array_get(messages, index), "role", "user");
}

json_t *conversation_take_turn(json_t *messages) {
    size_t start = json_array_size(messages);
    while (start > 0 && !conversation_is_question(messages, start - 1)) start--;
    if (start-- == 0) return NULL;
    json_t *turn = json_array();
    for (size_t i = start; i < json_array_size(messages); i++)
        json_array_append(turn, json_array_get(messages, i));
    while (json_array_size(messages) > start) conversation_drop_last(messages);
    return turn;
}

struct excerpt conversation_excerpt(const json_t *messages, size_t index) {
    const json_t *content = json_object_get(json_array_get(messages, index), "content");
    if (json_is_array(content)) content = json_object_get(json_array_get(content, 0), "text");
    const char *text = json_is_string(content) ? json_string_value(content) : "";
    text += strspn(text, " \t\n");
    struct excerpt excerpt;
    size_t size = min_u64(strcspn(text, "\n"), sizeof excerpt.text - sizeof "...");
    while (size > 0 && utf8_is_continuation(text[size])) size--;
    snprintf(excerpt.text, sizeof excerpt.text, "%.*s%s", (int)size, text, text[size] ? "..." : "");
    return excerpt;
}

const json_t *conversation_system(const json_t *messages) {
    const json_t *first = json_array_get(messages, 0);
    return has_text(first, "role", "system") || has_text(first, "role", "developer") ? first : NULL;
}

void conversation_set_system(json_t *messages, struct span text) {
    if (conversation_system(messages)) json_array_remove(messages, 0);
    if (text.size) json_array_insert_new(messages, 0, new_message("system", text));
}

void conversation_clear(json_t *messages) {
    size_t n_kept = conversation_system(messages) ? 1 : 0;
    while (json_array_size(messages) > n_kept) conversation_drop_last(messages);
}

/* The file */

static json_t *read_document(const char *path, struct err *err) {
    /* Reading a terminal or a named pipe might never end. */
    struct stat file;
    if (stat(path, &file) == 0 && !S_ISREG(file.st_mode) && !S_ISDIR(file.st_mode)) {
        err_format(err, EINVAL, "%s: it is not a regular file", path);
        return NULL;
    }
    size_t size;
    char *text = prompt_read(strcmp(path, "-") == 0 ? "./-" : path, &size, err);
    if (!text) return NULL;
    json_error_t fault;
    json_t *document = json_loadb(text, size, JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, &fault);
    free(text);
    if (!document)
        err_format(err, EINVAL, "%s: it is not JSON: line %d: %s", path, fault.line, fault.text);
    return document;
}

/* Other programs' lists of messages have neither a format nor a version. */
static int check_version(const json_t *document, struct err *err) {
    if (json_object_get(document, "format") && !has_text(document, "format", FORMAT_NAME))
        return err_set(err, EINVAL, "its \"format\" is not \"" FORMAT_NAME "\"");
    const json_t *version = json_object_get(document, "version");
    double number = version ? json_number_value(version) : FORMAT_VERSION;
    if (number == FORMAT_VERSION) return 0;
    if (number < FORMAT_VERSION)
        return err_set(err, EINVAL, "its \"version\" is not a number from 1 up");
    return err_set(err, ENOTSUP, "it has version %g, and this ntx reads version %d; upgrade ntx",
                   number, FORMAT_VERSION);
}

static json_t *find_messages(json_t *document, struct err *err) {
    if (check_version(document, err) < 0) return NULL;
    json_t *messages = json_is_array(document) ? document : json_object_get(document, "messages");
    if (json_is_array(messages)) return json_incref(messages);
    err_format(err, EINVAL, "it is not a conversation: it has no list of \"messages\"");
    return NULL;
}

json_t *conversation_load(const char *path, struct err *err) {
    json_t *document = read_document(path, err);
    if (!document) return NULL;
    json_t *messages = find_messages(document, err);
    if (!messages) err_prefix(err, "%s", path);
    json_decref(document);
    return messages;
}

static int check_replaceable(const char *path, bool may_replace, struct err *err) {
    struct stat file;
    if (stat(path, &file) < 0 || !S_ISREG(file.st_mode) || file.st_size == 0) return 0;
    json_t *document = read_document(path, err);
    bool is_ours = has_text(document, "format", FORMAT_NAME) && check_version(document, err) == 0;
    json_decref(document);
    if (is_ours && may_replace) return 0;
    if (is_ours)
        return err_set(err, EEXIST,
                       "%s holds another conversation; /load goes on with that one, and /save! "
                       "replaces it",
                       path);
    return err_set(err, EEXIST,
                   "%s exists, and is not a conversation that this ntx saved; choose another name",
                   path);
}

static int write_document(FILE *file, void *document) {
    return json_dumpf(document, file, JSON_INDENT(2)) < 0 ? -1 : fputc('\n', file);
}

int conversation_save(const json_t *messages, const char *path, bool may_replace, struct err *err) {
    if (check_replaceable(path, may_replace, err) < 0) return -1;
    json_t *document = json_pack("{s:s,s:i,s:O}", "format", FORMAT_NAME, "version", FORMAT_VERSION,
                                 "messages", messages);
    int status = replace_file(path, write_document, document, err);
    json_decref(document);
    return status;
}
