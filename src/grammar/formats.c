#include "grammar/formats.h"

#include <pthread.h>

#include "base/error.h"
#include "base/numbers.h"

/* RFC 3339, without leap seconds and the year 0, which many readers refuse. */
#define BY_FOUR "(0[48]|[2468][048]|[13579][26])"
#define DATE                                                                                       \
    "(?!0000)(\\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|"              \
    "(0[13578]|1[02])-31)|(\\d\\d" BY_FOUR "|" BY_FOUR "00)-02-29)"
#define HOUR_MINUTE "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME HOUR_MINUTE ":[0-5]\\d(\\.\\d+)?([Zz]|[+-]" HOUR_MINUTE ")"
#define CLOCK_SPAN "T(\\d+H(\\d+M(\\d+S)?)?|\\d+M(\\d+S)?|\\d+S)"
#define DURATION                                                                                   \
    "P((\\d+Y(\\d+M(\\d+D)?)?|\\d+M(\\d+D)?|\\d+D)(" CLOCK_SPAN ")?|" CLOCK_SPAN "|\\d+W)"

/* RFC 3986 and 3987. `more` holds the characters that an IRI adds. */
#define HEX "[0-9A-Fa-f]"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define H16 HEX "{1,4}"
#define BEFORE_GAP(most) "((" H16 ":){0," #most "}" H16 ")?::"
#define IPV6                                                                                       \
    "(((" H16 ":){6}|::(" H16 ":){5}|" BEFORE_GAP(0) "(" H16 ":){4}|" BEFORE_GAP(                  \
        1) "(" H16 ":){3}|" BEFORE_GAP(2) "(" H16 ":){2}|" BEFORE_GAP(3) H16                       \
        ":|" BEFORE_GAP(4) ")(" H16 ":" H16 "|" IPV4 ")|" BEFORE_GAP(5) H16 "|" BEFORE_GAP(6) ")"
#define URI_CHAR(more) "([\\w.~!$&'()*+,;=" more "-]|%" HEX HEX ")"
#define AUTHORITY(more) "//(" URI_CHAR(more ":") "*@)?(\\[" IPV6 "\\]|" URI_CHAR(more) "*)(:\\d*)?"
#define SEGMENTS(more) "(/" URI_CHAR(more ":@") "*)*"
#define HIERARCHY(more, first)                                                                     \
    "(" AUTHORITY(more) SEGMENTS(more) "|/(" URI_CHAR(more ":@") "+" SEGMENTS(                     \
        more) ")?|" URI_CHAR(more first) "+" SEGMENTS(more) ")?"
#define SUFFIXES(more) "(\\?" URI_CHAR(more ":@/?") "*)?(#" URI_CHAR(more ":@/?") "*)?"
#define SCHEME "[A-Za-z][A-Za-z0-9+.-]*:"
#define URI(more) SCHEME HIERARCHY(more, ":@") SUFFIXES(more)
#define URI_REFERENCE(more)                                                                        \
    "(" SCHEME HIERARCHY(more, ":@") "|" HIERARCHY(more, "@") ")" SUFFIXES(more)
#define IRI_CHARS "\\xA0-\\uD7FF\\uF900-\\uFDCF\\uFDF0-\\uFFEF"

/* RFC 6570 */
#define VARIABLE "(\\w|%" HEX HEX ")(\\.?(\\w|%" HEX HEX "))*(:[1-9]\\d{0,3}|\\*)?"
#define URI_TEMPLATE                                                                               \
    "([!#$&(-;=?-\\[\\]_a-z~" IRI_CHARS "]|%" HEX HEX "|\\{[+#./;?&]?" VARIABLE "(," VARIABLE      \
    ")*\\})*"

/* RFC 1123 and 5321 */
#define LABEL(middle) "[A-Za-z0-9]([A-Za-z0-9-]" middle "[A-Za-z0-9])?"
#define HOSTNAME LABEL("{0,61}") "(\\." LABEL("{0,61}") ")*"
#define MAIL_ATOM "[\\w!#$%&'*+/=?^`{|}~-]+"
#define EMAIL MAIL_ATOM "(\\." MAIL_ATOM ")*@" LABEL("*") "(\\." LABEL("*") ")*"

/* RFC 6901 */
#define POINTER "(/([^/~]|~[01])*)*"

/* The common forms of regular expression, with groups three deep. */
#define REGEX_ESCAPE "\\\\[dDwWsSnrt^$\\\\.*+?()\\[\\]{}|/-]"
#define REGEX_MEMBER "(a-[a-z]|A-[A-Z]|0-\\d|1-[1-9]|[^\\^\\[\\]\\\\-]|" REGEX_ESCAPE ")"
#define REGEX_ATOM "[^\\^$\\\\*+?()\\[\\]{}|]|" REGEX_ESCAPE "|\\[\\^?-?" REGEX_MEMBER "+-?\\]"
#define REGEX_COUNTS "\\d{1,4},?|[01],[1-9]|2,[2-9]|3,[3-9]|\\d,[1-9]\\d{1,3}"
#define REGEX(more) "((" REGEX_ATOM more ")(([*+?]|\\{(" REGEX_COUNTS ")\\})[?]?)?|[|^$])*"
#define REGEX_GROUP(inner) "|\\((\\?:)?" inner "\\)"

static struct format {
    const char *name, *pattern;
    uint32_t max_length;
    const fb_dfa *dfa;
} formats[] = {
    {.name = "date", DATE},
    {.name = "time", TIME},
    {.name = "date-time", DATE "[Tt]" TIME},
    {.name = "duration", DURATION},
    {.name = "email", EMAIL},
    {.name = "idn-email", EMAIL},
    {.name = "hostname", HOSTNAME, 253},
    {.name = "idn-hostname", HOSTNAME, 253},
    {.name = "ipv4", IPV4},
    {.name = "ipv6", IPV6},
    {.name = "uri", URI("")},
    {.name = "uri-reference", URI_REFERENCE("")},
    {.name = "iri", URI(IRI_CHARS)},
    {.name = "iri-reference", URI_REFERENCE(IRI_CHARS)},
    {.name = "uri-template", URI_TEMPLATE},
    {.name = "uuid", HEX "{8}(-" HEX "{4}){3}-" HEX "{12}"},
    {.name = "regex", REGEX(REGEX_GROUP(REGEX(REGEX_GROUP(REGEX(REGEX_GROUP(REGEX("")))))))},
    {.name = "json-pointer", POINTER},
    {.name = "relative-json-pointer", "(0|[1-9]\\d*)(#|" POINTER ")"},
};

/* Guards the automata and the compiler that holds them. That compiler is their own, so a
 * constraint's budget does not depend on which formats were used before it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static fb_compiler keeper = {.work_left = SIZE_MAX};

static void compile_format(void *argument)
{
    struct format *format = argument;

    format->dfa = fb_dfa_from_pattern(&keeper, fb_text_of(format->pattern), FB_REGEX_WHOLE);
}

fb_format fb_format_find(fb_compiler *c, fb_text name)
{
    for (struct format *format = formats; format < formats + FB_COUNT(formats); format++) {
        fb_status status = FB_OK;

        if (!fb_text_equal(name, fb_text_of(format->name)))
            continue;
        pthread_mutex_lock(&lock);
        if (!format->dfa)
            status = fb_attempt(&keeper, compile_format, format);
        pthread_mutex_unlock(&lock);
        if (status != FB_OK)
            fb_unwind(c, fb_fail(&c->error, status, "no memory for the format"));
        return (fb_format){format->dfa, format->max_length ? format->max_length : FB_UNBOUNDED};
    }
    return (fb_format){0};
}
