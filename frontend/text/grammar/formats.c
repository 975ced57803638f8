#include "frontend/text/grammar/formats.h"

#include <stdbool.h>
#include <string.h>

#include "shared/util.h"

/* RFC 3339, without the year 0 and leap seconds, which many parsers refuse. */
#define YEAR "([1-9]\\d{3}|0[1-9]\\d\\d|00[1-9]\\d|000[1-9])"
#define FOURTH "(0[48]|[2468][048]|[13579][26])"
#define MONTH_DAY                                                                                  \
    "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(" YEAR "-" MONTH_DAY "|(\\d\\d" FOURTH "|" FOURTH "00)-02-29)"
#define CLOCK "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME CLOCK ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" CLOCK ")"
#define N "\\d{1,6}"
#define HOURS "T(" N "H(" N "M(" N "S)?)?|" N "M(" N "S)?|" N "S)"
#define DAYS "(" N "Y(" N "M(" N "D)?)?|" N "M(" N "D)?|" N "D)"

#define HEX "[0-9a-fA-F]"
#define UUID(version, variant)                                                                     \
    HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"

#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define H HEX "{1,4}"
#define GROUPS(more) "(" H "(:" H "){0," #more "})?"
#define IPV6                                                                                       \
    H "(:" H                                                                                       \
      "){7}|::" GROUPS(6) "|" H "::" GROUPS(5) "|(" H ":){2}:" GROUPS(4) "|(" H ":){3}:" GROUPS(   \
          3) "|(" H ":){4}:" GROUPS(2) "|(" H ":){5}:" GROUPS(1) "|(" H                            \
                                                                 ":){6}:" GROUPS(0) "|(" H         \
                                                                                    ":){7}:"

/* Six labels of 40 keep a name within the 253 characters of RFC 1035. */
#define LABEL "[a-zA-Z0-9]([a-zA-Z0-9-]{0,38}[a-zA-Z0-9])?"
#define DOMAIN "(" LABEL "\\.){1,5}[a-zA-Z]{2,24}"
#define HOST "(localhost|" DOMAIN "|" IPV4 ")"
#define URI_CHAR "([\\w.~!$&'()*+,;=:@/-]|%" HEX HEX ")"
#define URI_TAIL "(" URI_CHAR "|\\?)*"

#define URI_END "(#" URI_TAIL ")?"
#define URI                                                                                        \
    "[a-z][a-z0-9+.-]{0,15}://" HOST "(:([1-5]\\d{4}|[1-9]\\d{0,3}))?([/?]" URI_TAIL ")?" URI_END
#define SEGMENT "([\\w.~!$&'()*+,;=@-]|%" HEX HEX ")+"
#define RELATIVE "(/|/?" SEGMENT "(/" URI_CHAR "*)?)?(\\?" URI_TAIL ")?" URI_END
#define EMAIL "[\\w+-]{1,20}(\\.[\\w+-]{1,20}){0,2}@" DOMAIN
#define IPV4 OCTET "(\\." OCTET "){3}"
#define POINTER "(/([^~/]|~[01])*)*"
#define BASE64(letter) "(" letter "{4})*(" letter "[AQgw]==|" letter "{2}[AEIMQUYcgkosw048]=)?"

/* Regular expressions of characters and classes, with groups one deep. */
#define ATOM "([\\w ,:;@=/.-]|\\\\[dwsDWS.()+*?]|\\[\\^?(a-z|A-Z|0-9|\\\\[dws]|[\\w .,])+-?\\])"
#define TIMES "([*+?]|\\{\\d{1,3},?\\})?"
#define CHOICE(atom) "(" atom TIMES "|[|^$])*"

/* The standard's, and those of pydantic and zod that come without a pattern. */
static const struct {
    const char *names, *expression;
} FORMATS[] = {
    {"date", "^" DATE "$"},
    {"time", "^" TIME "$"},
    {"date-time", "^" DATE "T" TIME "$"},
    {"duration", "^P(" DAYS "(" HOURS ")?|" HOURS "|" N "W)$"},
    {"uuid", "^" UUID(HEX, HEX) "$"},
    {"uuid1", "^" UUID("1", "[89abAB]") "$"},
    {"uuid3", "^" UUID("3", "[89abAB]") "$"},
    {"uuid4", "^" UUID("4", "[89abAB]") "$"},
    {"uuid5", "^" UUID("5", "[89abAB]") "$"},
    {"uuid6", "^" UUID("6", "[89abAB]") "$"},
    {"uuid7", "^" UUID("7", "[89abAB]") "$"},
    {"uuid8", "^" UUID("8", "[89abAB]") "$"},
    {"ipv4", "^" IPV4 "$"},
    {"ipv6", "^(" IPV6 ")$"},
    {"ipvanyaddress", "^(" IPV4 "|" IPV6 ")$"},
    {"hostname idn-hostname", "^" LABEL "(\\." LABEL "){0,5}$"},
    {"email idn-email", "^" EMAIL "$"},
    {"uri iri url", "^" URI "$"},
    {"uri-reference iri-reference", "^(" URI "|" RELATIVE ")$"},
    {"uri-template", "^([\\w.~!$&()*+,;=:@/?#-]|\\{[+#./;?&]?\\w+\\*?(,\\w+\\*?)*\\})*$"},
    {"json-pointer", "^" POINTER "$"},
    {"relative-json-pointer", "^(0|[1-9]\\d*)(#|" POINTER ")$"},
    {"regex", "^" CHOICE("(" ATOM "|\\(" CHOICE(ATOM) "\\))") "$"},
    {"base64", "^" BASE64("[A-Za-z0-9+/]") "$"},
};

static bool is_among(const char *name, const char *names) {
    for (size_t size; *names; names += size + (names[size] == ' ')) {
        size = strcspn(names, " ");
        if (strlen(name) == size && memcmp(name, names, size) == 0) return true;
    }
    return false;
}

const char *format_expression(const char *name) {
    for (size_t i = 0; i < ARRAY_SIZE(FORMATS); i++)
        if (is_among(name, FORMATS[i].names)) return FORMATS[i].expression;
    return "";
}
