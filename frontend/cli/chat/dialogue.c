#include "frontend/cli/chat/dialogue.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "frontend/cli/chat/conversation.h"
#include "frontend/cli/chat/editor.h"
#include "frontend/cli/chat/entry.h"
#include "frontend/cli/chat/settings.h"
#include "frontend/cli/chat/window.h"
#include "frontend/cli/output.h"
#include "frontend/cli/terminal.h"
#include "shared/util.h"

struct dialogue {
    struct answerer *answerer;
    json_t *messages;
    struct window window;
    struct editor *editor;
    struct entry entry;

    struct stat *own_files; /* as they were when this chat loaded or saved them */
    size_t n_own_files;

    bool is_over;
    struct err lost; /* how the worker was, if the code is not 0 */
};

/* Messages */

/* The conversation ends with a question. It gains an answer, unless not a word of one is said. */
static int answer(struct dialogue *dialogue, bool needs_room, struct err *err) {
    struct answerer *answerer = dialogue->answerer;
    struct window window = dialogue->window;
    struct turn_prompt prompt = {0};
    size_t n_messages = json_array_size(dialogue->messages);
    int status = window_prepare(&window, answerer, dialogue->messages, needs_room, &prompt, err) < 0
                     ? err_wrap(err, "not sent")
                     : answerer_answer(answerer, &prompt, dialogue->messages, err);
    turn_prompt_fini(&prompt);
    if (json_array_size(dialogue->messages) > n_messages) dialogue->window = window;
    return status;
}

static bool is_unanswered(const json_t *messages) {
    return conversation_is_question(messages, json_array_size(messages) - 1);
}

/* A message that gets no answer is taken back, since many templates want the roles to alternate. */
static int send_message(struct dialogue *dialogue, struct err *err) {
    conversation_add_question(dialogue->messages, dialogue->entry.text);
    int status = answer(dialogue, false, err);
    if (!is_unanswered(dialogue->messages)) return status;
    conversation_drop_last(dialogue->messages);
    if (status == 0) log_note("stopped before the answer began, so the message is taken back");
    return status;
}

/* Commands */

/* After messages have gone, the model sees as many of the rest as fit. */
static void reset_window(struct dialogue *dialogue) {
    dialogue->window = (struct window){0};
    dialogue->answerer->is_context_full = false;
}

static int run_retry(struct dialogue *dialogue, struct err *err) {
    json_t *messages = dialogue->messages, *old = conversation_take_turn(messages);
    if (!old) return err_set(err, EINVAL, "there is no message to answer again");
    json_array_append(messages, json_array_get(old, 0));
    int status = answer(dialogue, dialogue->answerer->is_context_full, err);
    if (is_unanswered(messages)) {
        conversation_drop_last(messages);
        json_array_extend(messages, old);
        if (status == 0) log_note("stopped before the answer began, so the old one stays");
    }
    json_decref(old);
    return status;
}

static int run_undo(struct dialogue *dialogue, struct err *err) {
    json_t *turn = conversation_take_turn(dialogue->messages);
    if (!turn) return err_set(err, EINVAL, "there is no message to take back");
    log_note("took back \"%s\"%s", conversation_excerpt(turn, 0).text,
             json_array_size(turn) > 1 ? " and its answer" : "");
    json_decref(turn);
    reset_window(dialogue);
    return 0;
}

static int run_set(struct dialogue *dialogue, struct err *err) {
    return dialogue->entry.text.size
               ? settings_change(dialogue->answerer, dialogue->entry.text, err)
               : settings_show(dialogue->answerer->model, err);
}

static int run_clear(struct dialogue *dialogue, struct err *err) {
    (void)err;
    conversation_clear(dialogue->messages);
    reset_window(dialogue);
    log_note("the conversation is cleared%s",
             conversation_system(dialogue->messages) ? ", but for its system message" : "");
    return 0;
}

static int show_system(const json_t *message, struct err *err) {
    const json_t *content = json_object_get(message, "content");
    if (!content) {
        log_note("there is no system message; /system TEXT sets one");
        return 0;
    }
    /* One that was loaded may be a list of parts. */
    char *parts = json_is_string(content) ? NULL : json_dumps(content, JSON_ENCODE_ANY);
    const char *text = parts ? parts : json_string_value(content);
    int status = output_text(span_of(text ? text : ""), err);
    output_end_text();
    free(parts);
    return status;
}

/* Takes `messages` for the conversation if another could follow them, and releases them. */
static int adopt(struct dialogue *dialogue, json_t *messages, struct err *err) {
    int status = window_check(dialogue->answerer, messages, err);
    if (status == 0) {
        json_array_clear(dialogue->messages);
        json_array_extend(dialogue->messages, messages);
    }
    json_decref(messages);
    return status;
}

static int run_system(struct dialogue *dialogue, struct err *err) {
    struct span text = dialogue->entry.text;
    if (!text.size && !dialogue->entry.is_quoted)
        return show_system(conversation_system(dialogue->messages), err);
    if (span_equals(text, span_of("\"\""))) text.size = 0;
    json_t *messages = json_copy(dialogue->messages);
    conversation_set_system(messages, text);
    if (adopt(dialogue, messages, err) < 0) return err_wrap(err, "the system message is unchanged");
    log_note("the system message is %s", text.size ? "set" : "removed");
    return 0;
}

/* As typed, or as a file manager drops it: in quotes. The caller frees the result. */
static char *path_of(const struct entry *entry, struct err *err) {
    struct span name = entry->text;
    if (name.size >= 2 && strchr("'\"", name.data[0]) && name.data[name.size - 1] == name.data[0])
        name = span_slice(name, 1, name.size - 1);
    if (name.size == 0) {
        err_format(err, EINVAL, "%.*s needs the name of a file", (int)entry->command.size,
                   entry->command.data);
        return NULL;
    }
    const char *home = span_starts_with(name, span_of("~/")) ? getenv("HOME") : NULL;
    if (home) name = span_slice(name, 1, name.size);
    return xasprintf("%s%.*s", home ? home : "", (int)name.size, name.data);
}

static void remember(struct dialogue *dialogue, const char *path, const char *verb) {
    dialogue->own_files =
        xrealloc(dialogue->own_files, dialogue->n_own_files + 1, sizeof *dialogue->own_files);
    dialogue->n_own_files += stat(path, &dialogue->own_files[dialogue->n_own_files]) == 0;
    size_t count = json_array_size(dialogue->messages);
    log_note("%s %zu message%s", verb, count, count == 1 ? "" : "s");
}

/* Not if another chat or an editor has written it since. */
static bool is_own_file(const struct dialogue *dialogue, const char *path) {
    struct stat now;
    if (stat(path, &now) < 0) return false;
    for (size_t i = 0; i < dialogue->n_own_files; i++) {
        const struct stat *own = &dialogue->own_files[i];
        if (own->st_dev == now.st_dev && own->st_ino == now.st_ino && own->st_size == now.st_size &&
            timespec_ns(own->st_mtim) == timespec_ns(now.st_mtim))
            return true;
    }
    return false;
}

static int save(struct dialogue *dialogue, bool is_confirmed, struct err *err) {
    char *path = path_of(&dialogue->entry, err);
    if (!path) return -1;
    bool may_replace = is_confirmed || is_own_file(dialogue, path);
    int status = conversation_save(dialogue->messages, path, may_replace, err);
    if (status == 0) remember(dialogue, path, "saved");
    free(path);
    return status;
}

static int run_save(struct dialogue *dialogue, struct err *err) {
    return save(dialogue, false, err);
}

static int run_save_over(struct dialogue *dialogue, struct err *err) {
    return save(dialogue, true, err);
}

static int run_load(struct dialogue *dialogue, struct err *err) {
    char *path = path_of(&dialogue->entry, err);
    json_t *messages = path ? conversation_load(path, err) : NULL;
    int status = messages ? 0 : -1;
    if (messages && adopt(dialogue, messages, err) < 0) status = err_wrap(err, "%s", path);
    if (status == 0) {
        reset_window(dialogue);
        remember(dialogue, path, "loaded");
    }
    free(path);
    return status;
}

static int run_exit(struct dialogue *dialogue, struct err *err) {
    (void)err;
    dialogue->is_over = true;
    return 0;
}

static int run_help(struct dialogue *dialogue, struct err *err);

static const struct slash_command {
    const char *name, *argument;
    const char *help; /* NULL for other programs' spellings */
    int (*run)(struct dialogue *dialogue, struct err *err);
} commands[] = {
    {"/retry", "", "answer the last message again", run_retry},
    {"/undo", "", "take back the last message and its answer", run_undo},
    {"/set", "[NAME X]", "show the settings, or change one, as in /set temp 0.2", run_set},
    {"/clear", "", "start again, with the same system message", run_clear},
    {"/system", "[TEXT]", "show or set the system message; /system \"\" removes it", run_system},
    {"/save", "FILE", "write the conversation as JSON", run_save},
    {"/save!", "FILE", "the same, in place of another saved conversation", run_save_over},
    {"/load", "FILE", "go on with a saved conversation", run_load},
    {"/help", "", "show this", run_help},
    {"/exit", "", "end, as Ctrl-D does", run_exit},
    {"/?", "", NULL, run_help},
    {"/regen", "", NULL, run_retry},
    {"/quit", "", NULL, run_exit},
    {"/bye", "", NULL, run_exit},
};

static int run_help(struct dialogue *dialogue, struct err *err) {
    (void)dialogue;
    for (size_t i = 0; i < ARRAY_SIZE(commands) && commands[i].help; i++)
        printf("  %-7s %-8s %s\n", commands[i].name, commands[i].argument, commands[i].help);
    puts("For several lines, paste them, end each but the last with \\, or put them between "
         "\"\"\".\n"
         "Start with // to send a message that starts with a slash. Ctrl-C stops an answer.");
    return output_flush(err);
}

static int run_command(struct dialogue *dialogue, struct err *err) {
    const struct entry *entry = &dialogue->entry;
    for (size_t i = 0; i < ARRAY_SIZE(commands); i++) {
        const struct slash_command *command = &commands[i];
        if (!span_equals(entry->command, span_of(command->name))) continue;
        if (entry->text.size && !*command->argument)
            return err_set(err, EINVAL, "%s takes nothing after it", command->name);
        return command->run(dialogue, err);
    }
    return err_set(err, EINVAL,
                   "unknown command %.*s; /help lists them, and // starts a message with a slash",
                   (int)entry->command.size, entry->command.data);
}

/* The loop */

static void on_signal(void *context, int number) {
    struct dialogue *dialogue = context;
    if (number != SIGINT) terminal_restore_and_die(number);
    dialogue->answerer->is_interrupted = true;
    editor_abort(dialogue->editor);
}

static void on_lost(void *context, const struct err *why) {
    struct dialogue *dialogue = context;
    dialogue->lost = *why;
    editor_abort(dialogue->editor);
}

static int take_turn(struct dialogue *dialogue, struct err *err) {
    switch (entry_read(&dialogue->entry, dialogue->editor)) {
    case ENTRY_MESSAGE: return send_message(dialogue, err);
    case ENTRY_COMMAND: return run_command(dialogue, err);
    case ENTRY_END_OF_INPUT: return run_exit(dialogue, err);
    case ENTRY_ABORTED:
        if (!dialogue->entry.typed.size && !dialogue->lost.code) log_note("Ctrl-D or /exit ends");
        return 0;
    default: return 0;
    }
}

/* Without the worker the prompt stays, so that the conversation can still be saved. */
static int converse(struct dialogue *dialogue, struct err *err) {
    log_note("talking to %s; /help lists the commands, and Ctrl-D ends",
             dialogue->answerer->model->name);
    for (bool is_loss_told = false; !dialogue->is_over;) {
        int status = take_turn(dialogue, err);
        if (dialogue->answerer->has_lost_output) return -1;
        if (dialogue->lost.code && json_array_size(dialogue->messages) < 2) break;
        if (dialogue->lost.code && !is_loss_told) {
            log_error("%s; /save FILE keeps the conversation, and /exit ends", dialogue->lost.text);
            is_loss_told = true;
        } else if (status < 0) {
            log_error("%s", err->text);
        }
    }
    return dialogue->lost.code ? err_adopt(err, &dialogue->lost) : 0;
}

int dialogue_run(struct answerer *answerer, json_t *messages, struct err *err) {
    struct session *session = answerer->session;
    struct dialogue dialogue = {.answerer = answerer, .messages = messages};
    dialogue.editor = editor_new(session_loop(session), err);
    if (!dialogue.editor) return -1;
    session_take_signals(session, on_signal, &dialogue);
    session_on_lost(session, on_lost, &dialogue);
    int status = converse(&dialogue, err);
    session_on_lost(session, NULL, NULL);
    session_take_signals(session, NULL, NULL);
    free(dialogue.own_files);
    entry_fini(&dialogue.entry);
    editor_free(dialogue.editor);
    return status;
}
