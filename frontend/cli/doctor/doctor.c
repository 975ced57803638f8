#include "frontend/cli/doctor/doctor.h"

#include <stdio.h>
#include <stdlib.h>

#include "frontend/cli/doctor/exam.h"
#include "frontend/cli/output.h"
#include "shared/sysfs.h"
#include "shared/util.h"

static const char *const level_names[] = {[LEVEL_OK] = "ok",
                                          [LEVEL_NOTE] = "note",
                                          [LEVEL_WARNING] = "warning",
                                          [LEVEL_PROBLEM] = "problem"};

static bool is_virtual(const char *root) {
    char *cpuinfo = sysfs_read(root, "proc/cpuinfo");
    bool is_found = strstr(cpuinfo, " hypervisor");
    free(cpuinfo);
    return is_found;
}

static void check_system(struct exam *exam) {
    struct line release = read_line(exam->root, "proc/sys/kernel/osrelease");
    exam->is_wsl = strcasestr(release.text, "microsoft");
    exam->is_virtual = is_virtual(exam->root);
    if (!exam->is_wsl) {
        exam_add(exam, LEVEL_OK, "Linux %s%s", release.text,
                 exam->is_virtual ? ", in a virtual machine" : "");
        return;
    }
    exam_add(exam, LEVEL_WARNING,
             "this is WSL2, which gets half of the RAM by default and can pin only a part of that");
    exam_cure(exam, "raise memory= in %%UserProfile%%\\.wslconfig; a model that does not fit the "
                    "GPU runs faster on Linux itself");
}

static int print_json(const struct exam *exam, bool is_fit, struct err *err) {
    json_t *list = json_array();
    for (const struct finding *f = exam->findings; f < exam->findings + exam->n_findings; f++)
        json_array_append_new(list,
                              json_pack("{s:s,s:s,s:o,s:o}", "topic", f->topic, "level",
                                        level_names[f->level], "text", output_json_text(f->text),
                                        "cure", f->cure ? output_json_text(f->cure) : json_null()));
    return output_json(json_pack("{s:b,s:o}", "ok", is_fit, "findings", list), err);
}

static void print_row(const char *level, const char *topic, const char *text) {
    printf("%-8s %-8s ", level, topic);
    output_name(text);
    putchar('\n');
}

static int print_table(const struct exam *exam, struct err *err) {
    for (const struct finding *f = exam->findings; f < exam->findings + exam->n_findings; f++) {
        print_row(level_names[f->level], f->topic, f->text);
        if (f->cure) print_row("", "  cure:", f->cure);
    }
    return output_flush(err);
}

int doctor_run(const struct hub_files *model, const char *drive, bool as_json, struct err *err) {
    static const struct {
        const char *topic;
        void (*run)(struct exam *exam);
    } checks[] = {{"system", check_system},
                  {"gpu", check_gpu},
                  {"memory", check_memory},
                  {"storage", check_storage},
                  {"vfio", check_vfio}};
    const char *root = getenv("NTX_SYSROOT");
    struct exam exam = {.root = root ? root : "", .model = model, .drive = drive};
    for (size_t i = 0; i < ARRAY_SIZE(checks); i++) {
        exam.topic = checks[i].topic;
        checks[i].run(&exam);
    }

    bool is_fit = true;
    for (size_t i = 0; i < exam.n_findings; i++) is_fit &= exam.findings[i].level != LEVEL_PROBLEM;
    int status = as_json ? print_json(&exam, is_fit, err) : print_table(&exam, err);
    for (size_t i = 0; i < exam.n_findings; i++) {
        free(exam.findings[i].text);
        free(exam.findings[i].cure);
    }
    free(exam.findings);
    return status < 0 ? -1 : !is_fit;
}
