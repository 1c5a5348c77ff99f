#include "grammar/reference.h"

#include "base/numbers.h"
#include "grammar/charset.h"
#include "grammar/scanner.h"

/* Up to the first of the bytes in `stops`. */
static fb_text before(fb_text text, const char *stops)
{
    size_t length = 0;

    while (length < text.length && !(text.data[length] && strchr(stops, text.data[length])))
        length++;
    return (fb_text){text.data, length};
}

static fb_text after(fb_text text, size_t offset)
{
    return (fb_text){text.data + offset, text.length - offset};
}

/* RFC 3986, for addresses without a fragment whose dot segments come first. */
static fb_text resolve(fb_compiler *c, fb_text base, fb_text address)
{
    fb_scanner s = fb_scanner_over(c, address);
    size_t scheme = before(address, ":/?").length;
    const char *slashes = memmem(base.data, base.length, "//", 2);
    size_t host = slashes ? (size_t)(slashes - base.data) + 2 : 0;
    size_t path = slashes ? host + before(after(base, host), "/").length : 0;
    int levels = 1;

    if (address.length == 0)
        return base;
    if (scheme < address.length && address.data[scheme] == ':')
        return address;
    if (fb_scan_word(&s, "//"))
        return fb_text_join(c, (fb_text){base.data, slashes ? host - 2 : 0}, address);
    if (fb_scan_word(&s, "/"))
        return fb_text_join(c, (fb_text){base.data, path}, address);
    while (fb_scan_word(&s, "./") || (fb_scan_word(&s, "../") && ++levels))
        continue;
    while (levels-- > 0 && base.length > path)
        while (--base.length > path && base.data[base.length] != '/')
            continue;
    if (base.length)
        base = fb_text_join(c, base, FB_TEXT("/"));
    return fb_text_join(c, base, (fb_text){s.at, (size_t)(s.end - s.at)});
}

static fb_text string_member(const fb_references *r, const fb_datum *object, const char *key)
{
    const fb_datum *member = fb_datum_get(r->c, object, key);

    return member && member->kind == FB_DATUM_STRING ? member->text : FB_TEXT("");
}

static fb_text id_of(const fb_references *r, const fb_datum *schema)
{
    fb_text id = string_member(r, schema, "$id");

    if (r->ref_hides_siblings && schema->parent && string_member(r, schema, "$ref").length)
        return FB_TEXT("");
    return id.length || !r->bare_ids ? id : string_member(r, schema, "id");
}

static fb_text base_of(const fb_references *r, const fb_datum *datum)
{
    return resolve(r->c, datum->parent ? base_of(r, datum->parent) : FB_TEXT(""),
                   before(id_of(r, datum), "#"));
}

static void remember(fb_references *r, fb_text address, const fb_datum *schema)
{
    fb_memo_entry *entry = fb_memo_at(r->c, &r->by_address, address.data, address.length);

    if (!entry->constant)
        entry->constant = schema;
}

static bool is_one_of(fb_text key, const char *const *names, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (fb_text_equal(key, fb_text_of(names[i])))
            return true;
    return false;
}

/* Notes the address of each schema that has one. `holds_names` marks maps such as `properties`. */
static void index_addresses(fb_references *r, const fb_datum *datum, fb_text base, bool holds_names)
{
    static const char *const anchors[] = {"$anchor", "$dynamicAnchor"};
    static const char *const data[] = {"enum", "const", "default", "examples"};
    static const char *const maps[] = {"properties", "definitions", "$defs"};
    fb_text id = id_of(r, datum), address = before(id, "#");

    base = resolve(r->c, base, address);
    if (address.length || !datum->parent)
        remember(r, base, datum);
    if (id.length > address.length + 1)
        remember(r, fb_text_join(r->c, base, after(id, address.length)), datum);
    FB_EACH_CHILD (child, datum) {
        if (child->kind == FB_DATUM_STRING && is_one_of(child->key, anchors, FB_COUNT(anchors)))
            remember(r, fb_text_join(r->c, fb_text_join(r->c, base, FB_TEXT("#")), child->text),
                     datum);
        if (child->first && (holds_names || !is_one_of(child->key, data, FB_COUNT(data))))
            index_addresses(r, child, base,
                            !holds_names && is_one_of(child->key, maps, FB_COUNT(maps)));
    }
}

static const fb_datum *find_address(fb_references *r, fb_text address)
{
    if (!r->indexed)
        index_addresses(r, r->root, FB_TEXT(""), false);
    r->indexed = true;
    return fb_memo_at(r->c, &r->by_address, address.data, address.length)->constant;
}

/* Undoes the escapes of a URI, then those of a JSON pointer. */
static fb_text decode_step(fb_compiler *c, fb_text step)
{
    fb_scanner s = fb_scanner_over(c, step);
    char *key = FB_NEW(c, char, step.length);
    size_t length = 0;

    while (s.at < s.end) {
        uint32_t byte = (uint8_t)*s.at++, escaped;

        if (byte == '%' && fb_take_hex(&s.at, s.end, 2, &escaped))
            byte = escaped;
        if (byte == '~' && fb_scan_word(&s, "1"))
            byte = '/';
        else if (byte == '~')
            fb_scan_word(&s, "0");
        key[length++] = (char)byte;
    }
    return (fb_text){key, length};
}

static const fb_datum *find_item(fb_compiler *c, const fb_datum *array, fb_text digits)
{
    fb_scanner s = fb_scanner_over(c, digits);
    const fb_datum *item = array->first;
    size_t index = 0;

    if (digits.length == 0 || digits.length > 9 ||
        fb_scan_while(&s, FB_DIGITS).length < digits.length)
        return NULL;
    for (size_t i = 0; i < digits.length; i++)
        index = 10 * index + (size_t)(digits.data[i] - '0');
    fb_spend(c, array->count);
    while (item && index--)
        item = item->next;
    return item;
}

static const fb_datum *follow_pointer(fb_compiler *c, const fb_datum *datum, fb_text pointer)
{
    while (datum && pointer.length) {
        fb_text step = before(after(pointer, 1), "/"), key = decode_step(c, step);

        datum =
            datum->kind == FB_DATUM_ARRAY ? find_item(c, datum, key) : fb_datum_find(c, datum, key);
        pointer = after(pointer, 1 + step.length);
    }
    return datum;
}

static const fb_datum *find_target(fb_references *r, const fb_datum *ref)
{
    fb_text relative = before(ref->text, "#"), fragment = after(ref->text, relative.length);
    fb_text pointer = after(fragment, fragment.length > 0);
    const fb_datum *resource = ref->parent, *target;

    if (pointer.length && pointer.data[0] != '/') {
        fb_text address = resolve(r->c, base_of(r, ref->parent), relative);

        return find_address(r, fb_text_join(r->c, address, fragment));
    }
    if (relative.length) {
        resource = find_address(r, resolve(r->c, base_of(r, ref->parent), relative));
        return follow_pointer(r->c, resource, pointer);
    }
    while (resource->parent && before(id_of(r, resource), "#").length == 0)
        resource = resource->parent;
    target = follow_pointer(r->c, resource, pointer);
    /* Many schemas use ids as mere labels, and point from the root regardless. */
    return target ? target : follow_pointer(r->c, r->root, pointer);
}

const fb_datum *fb_reference_follow(fb_references *r, const fb_datum *ref)
{
    const fb_datum *target;

    if (ref->kind != FB_DATUM_STRING)
        fb_refuse(r->c, "expected a string as $ref");
    target = find_target(r, ref);
    if (!target)
        fb_refuse(r->c, "\"%.*s\" is not in this schema, and nothing is fetched",
                  FB_QUOTE(ref->text));
    return target;
}
