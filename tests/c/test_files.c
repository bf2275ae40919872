#include "support/scratch.h"

#include <float.h>
#include <glob.h>

#include "base/output.h"
#include "formats/json.h"

#define SHA256_OF_ABC "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"

static void expect_only_file_holds_abc(const char *path)
{
    char hex[ISO_SHA256_HEX];
    glob_t found;
    expect_ok(iso_sha256_file(path, hex));
    assert_string_equal(hex, SHA256_OF_ABC);
    assert_int_equal(glob(scratch_path("*"), 0, NULL, &found), 0);
    assert_int_equal(found.gl_pathc, 1);
    globfree(&found);
}

static void output_appears_whole_or_not_at_all(void **state)
{
    (void)state;
    char hex[ISO_SHA256_HEX];
    iso_output *output;
    const char *path = scratch_path("file");
    expect_ok(iso_output_open(path, &output));
    expect_ok(iso_output_write(output, "a", 1));
    expect_ok(iso_output_write(output, "bc", 2));
    assert_false(iso_is_file(path));
    expect_ok(iso_output_commit(output, hex));
    assert_string_equal(hex, SHA256_OF_ABC);
    expect_ok(iso_sha256("abc", 3, hex));
    assert_string_equal(hex, SHA256_OF_ABC);

    expect_ok(iso_output_open(path, &output));
    expect_ok(iso_output_write(output, "other", 5));
    iso_output_discard(output);
    expect_refusal(iso_copy_file(scratch_path("absent"), path), "absent: cannot open");
    expect_ok(iso_copy_file(path, path));
    expect_only_file_holds_abc(path);
}

static void paths_fail_with_their_cause(void **state)
{
    (void)state;
    iso_mapping mapping;
    char path[PATH_MAX];
    expect_ok(iso_make_folders(scratch_path("a//b/")));
    expect_refusal(iso_map_file(scratch_path("a/b"), &mapping), "is a folder");
    expect_refusal(iso_write_file(scratch_path("a/b"), "", 0), "cannot write");
    expect_ok(iso_write_file(scratch_path("empty"), "", 0));
    expect_refusal(iso_make_folders(scratch_path("empty/c")), "empty: cannot make the folder");
    expect_refusal(iso_path_format(path, "%*s", PATH_MAX, ""), "is longer than");
}

static void json_is_read_as_python_writes_it(void **state)
{
    (void)state;
    json_t *object;
    expect_ok(iso_json_load(
        scratch_json("a.json", "\xEF\xBB\xBF{'huge': 1000000000000000019884624838656,\r\n"
                               "'last':9223372036854775807, 'next':9223372036854775808, 'low':-Infinity,"
                               "'nan': NaN, 'text': '\\u0000\\' NaN Infinity'}"),
        &object));
    assert_true(json_real_value(json_object_get(object, "huge")) == 1e30);
    assert_true(json_integer_value(json_object_get(object, "last")) == INT64_MAX);
    assert_true(json_real_value(json_object_get(object, "next")) == 0x1p63);
    assert_true(json_real_value(json_object_get(object, "low")) == -DBL_MAX);
    assert_true(json_is_null(json_object_get(object, "nan")));
    assert_memory_equal(iso_json_string(object, "text", ""), "\0\" NaN Infinity", 16);

    json_t *again;
    expect_ok(iso_json_save(scratch_path("b.json"), object));
    expect_ok(iso_json_load(scratch_path("b.json"), &again));
    assert_true(json_equal(object, again));
    json_decref(again);
    json_decref(object);
}

static void json_errors_name_the_line(void **state)
{
    (void)state;
    json_t *value;
    expect_refusal(iso_json_load(scratch_json("a.json", "{'a': NaN,\n\n'b': }"), &value),
                   "a.json:3: not valid JSON");
    expect_refusal(iso_json_load(scratch_json("a.json", "[]"), &value), "must hold a JSON object");
    expect_refusal(iso_json_parse("{", 1, "rows", 212, &value), "rows:212:");
    expect_refusal(iso_json_parse("\xFF\xFE{\0}", 6, "rows", 1, &value), "UTF-16");
    static char deep[1 << 20];
    memset(deep, '[', sizeof deep);
    expect_refusal(iso_json_parse(deep, sizeof deep, "deep", 1, &value), "depth");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(output_appears_whole_or_not_at_all),
        scratch_test(paths_fail_with_their_cause),
        scratch_test(json_is_read_as_python_writes_it),
        scratch_test(json_errors_name_the_line),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
