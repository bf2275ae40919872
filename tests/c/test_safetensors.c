#include "support/scratch.h"

#include <math.h>

#include "base/output.h"
#include "formats/safetensors.h"

static void save_one(const char *file, const char *name, float value)
{
    iso_safetensors_writer *writer;
    expect_ok(iso_safetensors_create(scratch_path(file), &(iso_stored_tensor){name, ISO_STORED_F32, 1, {1}},
                                     1, NULL, &writer));
    expect_ok(iso_safetensors_append(writer, &value, sizeof value));
    expect_ok(iso_safetensors_finish(writer, NULL));
}

static float load_one(const char *name)
{
    iso_safetensors *set;
    const iso_stored_tensor *tensor;
    float value;
    expect_ok(iso_safetensors_open(scratch_folder(), &set));
    expect_ok(iso_safetensors_require(set, name, 1, (int64_t[]){1}, &tensor));
    iso_stored_read(tensor, 0, 1, &value);
    iso_safetensors_close(set);
    return value;
}

static iso_status try_open(const char *path)
{
    iso_safetensors *set;
    const iso_status status = iso_safetensors_open(path, &set);
    iso_safetensors_close(set);
    return status;
}

static float f16_by_definition(int bits)
{
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float finite = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
    return copysignf(exponent < 31 ? finite : fraction ? NAN : INFINITY, bits >> 15 ? -1 : 1);
}

static void what_is_written_reads_back(void **state)
{
    (void)state;
    enum { PATTERNS = 1 << 16 };
    static uint16_t patterns[PATTERNS];
    static float values[PATTERNS];
    for (int i = 0; i < PATTERNS; i++)
        patterns[i] = i;
    const iso_stored_tensor tensors[] = {{"scalar", ISO_STORED_BF16},
                                         {"half", ISO_STORED_F16, 2, {256, 256}},
                                         {"empty", ISO_STORED_F32, 2, {0, 3}}};
    char written[ISO_SHA256_HEX], on_disk[ISO_SHA256_HEX];
    const char *path = scratch_path("a.safetensors");
    iso_safetensors_writer *writer;
    expect_ok(iso_safetensors_create(path, tensors, 3, (const char *[]){"step", "7", NULL}, &writer));
    expect_ok(iso_safetensors_append(writer, &patterns[0xC020], 2));
    expect_ok(iso_safetensors_append(writer, patterns, sizeof patterns));
    expect_ok(iso_safetensors_finish(writer, written));
    expect_ok(iso_sha256_file(path, on_disk));
    assert_string_equal(written, on_disk);

    iso_safetensors *set;
    expect_ok(iso_safetensors_open(path, &set));
    assert_int_equal(iso_safetensors_count(set), 3);
    assert_string_equal(iso_safetensors_metadata(set, "step"), "7");
    iso_stored_read(iso_safetensors_find(set, "scalar"), 0, 1, values);
    assert_true(values[0] == -2.5F);
    const iso_stored_tensor *half = iso_safetensors_at(set, 1);
    iso_stored_release(half, 0, PATTERNS);
    iso_stored_read(half, 0, PATTERNS, values);
    for (int i = 0; i < PATTERNS; i++) {
        const float expected = f16_by_definition(i);
        assert_true(isnan(expected) ? isnan(values[i])
                                    : values[i] == expected && !signbit(values[i]) == !signbit(expected));
    }
    expect_refusal(iso_safetensors_require(set, "half", 2, (int64_t[]){256, 8}, &half),
                   "is [256, 256] but the config needs [256, 8]");
    expect_refusal(iso_safetensors_require(set, "other", 0, NULL, &half), "has no tensor \"other\"");
    iso_safetensors_close(set);
}

static void an_unfinished_file_leaves_the_old_one(void **state)
{
    (void)state;
    iso_safetensors_writer *writer;
    const iso_stored_tensor twice[] = {{"a", ISO_STORED_F32}, {"a", ISO_STORED_F32}};
    save_one(ISO_WEIGHTS_FILE, "a", 1);
    expect_refusal(iso_safetensors_create(scratch_path(ISO_WEIGHTS_FILE), twice, 2, NULL, &writer), "twice");
    expect_ok(iso_safetensors_create(scratch_path(ISO_WEIGHTS_FILE), twice, 1, NULL, &writer));
    expect_refusal(iso_safetensors_finish(writer, NULL), "4 bytes were declared but 0");
    assert_true(load_one("a") == 1);
}

static void every_truncation_is_refused(void **state)
{
    (void)state;
    iso_mapping whole;
    save_one("whole", "a", 1);
    expect_ok(iso_map_file(scratch_path("whole"), &whole));
    for (size_t size = 0; size < whole.size; size++) {
        expect_ok(iso_write_file(scratch_path("cut"), whole.data, size));
        expect_refusal(try_open(scratch_path("cut")), "truncated");
    }
    iso_unmap_file(&whole);
}

static void damaged_headers_are_refused(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"'F32','shape':[1],'data_offsets':[2,6]", "overlaps"},
        {"'F16','shape':[1],'data_offsets':[6,8]", "gap"},
        {"'F16','shape':[1],'data_offsets':[4,6]", "bytes after"},
        {"'F32','shape':[2],'data_offsets':[4,8]", "do not match"},
        {"'F32','shape':[1],'data_offsets':[-4,0]", "do not match"},
        {"'F32','shape':[1]", "do not match"},
        {"'F32','shape':[-1],'data_offsets':[4,8]", "impossible shape"},
        {"'F32','shape':[4611686018427387905],'data_offsets':[4,8]", "impossible shape"},
        {"'F32','shape':[4294967296,4294967296],'data_offsets':[4,4]", "impossible shape"},
        {"'F32','shape':[1,1,1,1,1,1,1,1,1],'data_offsets':[4,8]", "impossible shape"},
        {"'Q4','shape':[1],'data_offsets':[4,8]", "unknown type \"Q4\""},
    };
    for (size_t i = 0; i < ISO_COUNT(cases); i++)
        expect_refusal(try_open(scratch_json("bad",
                                             "%c%c%c%c%c%c%c%c{'a':{'dtype':'F32','shape':[],'data_offsets':["
                                             "0,4]},'b':{'dtype':%-132s}}12345678",
                                             200, 0, 0, 0, 0, 0, 0, 0, cases[i][0])),
                       cases[i][1]);
    expect_refusal(try_open(scratch_json("bad", "version https://git-lfs.github.com/spec/v1")),
                   "git lfs pull");
    expect_refusal(try_open(scratch_json("bad", "<!DOCTYPE html>")), "not a safetensors file");
}

static iso_status try_index(const char *map)
{
    scratch_json(ISO_WEIGHTS_INDEX, "{'weight_map': {%s}}", map);
    return try_open(scratch_folder());
}

static void shards_must_agree_with_their_index(void **state)
{
    (void)state;
    expect_refusal(try_open(scratch_folder()), "has no model.safetensors");
    save_one("one", "a", 1);
    save_one("two", "b", 2);
    save_one("again", "a", 3);
    expect_refusal(try_index("'a': 'one', 'b': 'three'"), "the shard three, which is missing");
    expect_refusal(try_index("'a': 'two', 'b': 'one'"), "says that \"a\" is in two");
    expect_refusal(try_index("'a': 'one', 'b': 'again'"), "is in both");
    expect_refusal(try_index("'a': '../one'"), "with no folder");
    expect_refusal(try_index(""), "names no shard");
    expect_ok(try_index("'b': 'two', 'a': 'one'"));
    assert_true(load_one("a") == 1 && load_one("b") == 2);
    save_one(ISO_WEIGHTS_FILE, "a", 4);
    assert_true(load_one("a") == 4);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(what_is_written_reads_back),         scratch_test(an_unfinished_file_leaves_the_old_one),
        scratch_test(every_truncation_is_refused),        scratch_test(damaged_headers_are_refused),
        scratch_test(shards_must_agree_with_their_index),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
