/* <｜DSML｜ calls>
 * <｜DSML｜ invoke name="find">
 * <｜DSML｜ parameter name="q" string="true">raw text</｜DSML｜ parameter>
 * <｜DSML｜ parameter name="n" string="false">[1, 2]</｜DSML｜ parameter>
 * </｜DSML｜ invoke>
 * </｜DSML｜ calls>
 */
#include "grammar/calls.h"

typedef struct {
    fb_builder *b;
    fb_json_rules *json;
    fb_container_syntax syntax;
    fb_text schema;
    bool strict;
    uint32_t rule;
} tool_job;

typedef struct {
    fb_writer *w;
    fb_formula *value;
    uint32_t raw, json;
} parameter_job;

static void write_parameter(void *argument)
{
    parameter_job *job = argument;
    fb_builder *b = job->w->b;
    fb_cases cases;

    b->c->place = job->value->place;
    cases = fb_cases_of(&job->w->logic, job->value);
    job->raw = fb_add_node(b);
    job->json = fb_add_node(b);
    for (size_t i = 0; i < cases.count; i++) {
        if (cases.items[i].types & FB_TYPE_STRING)
            fb_add_link(b, job->raw, fb_string_rule(job->w, cases.items[i], FB_SPELL_RAW));
        fb_add_link(b, job->json,
                    fb_case_rule(job->w, cases.items[i], FB_TYPE_ANY & ~FB_TYPE_STRING));
    }
}

/* What follows a parameter's name. */
static uint32_t after_name(fb_writer *w, fb_formula *value)
{
    parameter_job job = {.w = w, .value = value};
    fb_builder *b = w->b;
    uint32_t end = fb_emit_bytes(b, FB_TEXT("</" FB_DSML_BYTE " parameter>"), FB_RETURN);

    if (!w->logic.lenient) {
        write_parameter(&job);
    } else if (!fb_attempt_optional(b->c, write_parameter, &job)) {
        job.value = fb_formula_true(&w->logic);
        write_parameter(&job);
    }
    return fb_emit_bytes(
        b, FB_TEXT("\" string=\""),
        fb_emit_either(b, fb_emit_bytes(b, FB_TEXT("true\">"), fb_emit_call(b, job.raw, end)),
                       fb_emit_bytes(b, FB_TEXT("false\">"), fb_emit_call(b, job.json, end))));
}

static void write_parameters(void *argument)
{
    tool_job *job = argument;
    fb_writer w = fb_writer_start(job->b, job->json, !job->strict);
    fb_cases cases =
        fb_cases_of(&w.logic, fb_schema_read(&w.logic, fb_datum_parse(job->b->c, job->schema)));

    /* A model that wrote a later key first must not lose the optional keys before it. */
    w.any_key_order = true;
    job->rule = fb_add_node(job->b);
    for (size_t i = 0; i < cases.count; i++)
        if (cases.items[i].types & FB_TYPE_OBJECT)
            fb_add_link(job->b, job->rule, fb_object_rule(&w, cases.items[i], &job->syntax));
    fb_writer_finish(&w);
}

/* FB_NOWHERE if the tool is not strict and nothing of its schema can be enforced. */
static uint32_t emit_parameters(tool_job *job, fb_text schema, bool strict)
{
    job->schema = schema.length ? schema : FB_TEXT("{}");
    job->strict = strict;
    job->b->c->place = NULL;
    if (strict)
        write_parameters(job);
    else if (!fb_attempt_optional(job->b->c, write_parameters, job))
        return FB_NOWHERE;
    return job->rule;
}

/* Returns the rule for a call of any tool, from its name on. */
static uint32_t emit_invokes(tool_job *job, const fb_constraint *constraint,
                             const fb_tool **current)
{
    fb_builder *b = job->b;
    uint32_t *parameters = FB_NEW(b->c, uint32_t, constraint->tool_count), any = fb_add_node(b);
    uint32_t end = fb_emit_bytes(b, FB_TEXT("</" FB_DSML_BYTE " invoke>\n"), FB_RETURN);
    uint32_t unchecked = emit_parameters(job, (fb_text){0}, true);
    const bool *live;

    for (size_t i = 0; i < constraint->tool_count; i++) {
        const fb_tool *tool = *current = &constraint->tools[i];

        parameters[i] = emit_parameters(job, tool->parameters, tool->strict);
    }
    /* Tools that are not strict may have used up the budget, and must not fail the request. What is
     * left to do is in proportion to what has been done. */
    b->c->work_left = FB_MAX_COMPILE_WORK;
    b->c->place = NULL;
    live = fb_builder_live_nodes(b);
    for (size_t i = 0; i < constraint->tool_count; i++) {
        const fb_tool *tool = *current = &constraint->tools[i];
        uint32_t node;

        if (fb_utf8_valid_length(tool->name) < tool->name.length ||
            !fb_dfa_matches(b->c, job->syntax.keys, tool->name))
            fb_refuse(b->c, "its name must be UTF-8 text without quotes or control characters");
        if (tool->strict && !live[parameters[i]])
            fb_refuse(b->c, "no object can match its parameters");
        node = fb_emit_call(b, live[parameters[i]] ? parameters[i] : unchecked, end);
        fb_add_link(b, any, fb_emit_bytes(b, tool->name, fb_emit_bytes(b, FB_TEXT("\">\n"), node)));
    }
    *current = NULL;
    return any;
}

fb_calls_rules fb_calls_emit(fb_builder *b, fb_json_rules *json, const fb_constraint *constraint,
                             const fb_tool **current)
{
    uint32_t line_end = fb_emit_bytes(b, FB_TEXT("\n"), FB_RETURN);
    uint32_t after_invoke = fb_add_node(b), opening;
    tool_job job = {
        b, json,
        .syntax = {.empty = fb_emit_either(b, line_end, FB_RETURN),
                   .open = FB_RETURN,
                   .separator = line_end,
                   .close = line_end,
                   .keys = fb_dfa_from_pattern(b->c, FB_TEXT("[^\"\\x00-\\x1F]+"), FB_REGEX_WHOLE),
                   .spelling = FB_SPELL_RAW,
                   .before_key = FB_TEXT("<" FB_DSML_BYTE " parameter name=\""),
                   .value = after_name}};
    uint32_t names = emit_invokes(&job, constraint, current);
    fb_calls_rules rules;

    rules.after_header = fb_emit_bytes(b, FB_TEXT("<" FB_DSML_BYTE " invoke name=\""),
                                       fb_emit_call(b, names, after_invoke));
    fb_add_link(b, after_invoke, fb_emit_bytes(b, FB_TEXT("</" FB_DSML_BYTE " calls>"), FB_RETURN));
    if (!constraint->single_call)
        fb_add_link(b, after_invoke, rules.after_header);
    rules.after_marker = fb_emit_bytes(b, FB_TEXT(" calls>\n"), rules.after_header);
    rules.whole = opening = fb_emit_bytes(b, FB_TEXT("<" FB_DSML_BYTE), rules.after_marker);
    for (int i = 0; i < 2; i++)
        rules.whole = fb_emit_either(b, fb_emit_bytes(b, FB_TEXT("\n"), rules.whole), opening);
    return rules;
}
