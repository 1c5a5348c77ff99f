/* Streams one answer: generate MODEL MESSAGE */
#include <finback.h>
#include <stdio.h>
#include <stdlib.h>

static fb_status ask(fb_engine *engine, const char *text, fb_error *err)
{
    fb_message message = {.role = FB_ROLE_USER, .content = fb_text_of(text)};
    fb_conversation conversation = {
        .messages = &message, .message_count = 1, .thinking = FB_THINKING_OFF};
    fb_request request = fb_request_defaults();
    fb_tokens prompt = {0};
    fb_status status =
        fb_render(fb_engine_codec(engine), &conversation, &prompt, &request.format, err);

    request.prompt = prompt.ids;
    request.prompt_count = prompt.count;
    request.max_tokens = 200;
    request.temperature = 0;
    if (status == FB_OK)
        status = fb_submit(engine, &request, NULL, err);
    free(prompt.ids);
    return status;
}

static fb_status print_answer(fb_engine *engine, fb_error *err)
{
    while (fb_wait(engine, 0)) {
        const fb_output *outputs;
        size_t count;
        fb_status status = fb_step(engine, &outputs, &count, err);

        if (status != FB_OK)
            return status;
        for (const fb_output *output = outputs; output < outputs + count; output++) {
            for (size_t i = 0; i < output->delta_count; i++)
                fwrite(output->deltas[i].text.data, 1, output->deltas[i].text.length, stdout);
            if (output->finish == FB_FINISH_ERROR) {
                snprintf(err->message, sizeof err->message, "%s", output->message);
                return output->status;
            }
        }
        fflush(stdout);
    }
    putchar('\n');
    return FB_OK;
}

int main(int argc, char **argv)
{
    fb_engine *engine;
    fb_status status;
    fb_error err;

    if (argc != 3) {
        fprintf(stderr, "Usage: %s MODEL MESSAGE\n", argv[0]);
        return 2;
    }
    status = fb_engine_open(&(fb_options){.model = argv[1]}, &engine, &err);
    if (status == FB_OK)
        status = ask(engine, argv[2], &err);
    if (status == FB_OK)
        status = print_answer(engine, &err);
    if (status != FB_OK)
        fprintf(stderr, "%s\n", err.message);
    fb_engine_close(engine);
    return status != FB_OK;
}
