#include "support/scratch.h"

#include "formats/config.h"
#include "formats/side_files.h"

static iso_model_config config;

static iso_status try_config(const char *family, const char *settings)
{
    scratch_json("config.json", "{'model_type': '%s', 'num_hidden_layers': 3%s%s}", family,
                 *settings ? ", " : "", settings);
    return iso_config_read(scratch_folder(), &config);
}

#define LLAMA3_SCALING \
    "'factor': 32.0, 'low_freq_factor': 1, 'high_freq_factor': 4, 'original_max_position_embeddings': 8192"

static void rope_has_an_old_and_a_new_spelling(void **state)
{
    (void)state;
    static const char *const spellings[] = {
        "'rope_theta': 500000, 'rope_scaling': {'rope_type': 'llama3', " LLAMA3_SCALING "}",
        "'rope_theta': 500000, 'rope_scaling': {'type': 'llama3', " LLAMA3_SCALING "}",
        "'rope_scaling': null, 'rope_parameters': {'rope_theta': 5e5, 'rope_type': 'llama3', " LLAMA3_SCALING
        "}",
    };
    const iso_rope_config *rope = &config.rope;
    for (size_t i = 0; i < ISO_COUNT(spellings); i++) {
        expect_ok(try_config("llama", spellings[i]));
        assert_true(rope->kind == ISO_ROPE_LLAMA3 && rope->theta == 500000 && rope->factor == 32);
        assert_true(rope->low_freq_factor == 1 && rope->high_freq_factor == 4 &&
                    rope->original_positions == 8192);
    }
    expect_ok(try_config("qwen2", "'rope_scaling': {'type': 'yarn', 'factor': 4, 'mscale': 2}"));
    assert_true(rope->kind == ISO_ROPE_YARN && rope->factor == 4 && rope->original_positions == 32768);
    assert_true(rope->beta_fast == 32 && rope->beta_slow == 1 && rope->truncate && rope->theta == 10000);
    assert_true(rope->attention_factor == 0 && rope->mscale == 1 && rope->mscale_all_dim == 0);
}

static void sizes_are_read_before_they_are_derived(void **state)
{
    (void)state;
    expect_ok(try_config(
        "qwen3",
        "'hidden_size': 1024, 'num_attention_heads': 16, 'num_key_value_heads': 8, 'head_dim': 128"));
    assert_true(config.head_size == 128 && config.kv_heads == 8 && config.qk_norm && !config.qkv_bias);
    expect_ok(try_config("llama", "'hidden_size': 1024, 'num_attention_heads': 16, 'head_dim': null"));
    assert_true(config.head_size == 64 && config.kv_heads == 16 && !config.tied && config.norm_eps == 1e-6);
    expect_ok(try_config("mistral", ""));
    assert_int_equal(config.kv_heads, 8);
    expect_ok(try_config("mistral", "'num_key_value_heads': null"));
    assert_int_equal(config.kv_heads, 32);
}

static void biases_follow_the_family(void **state)
{
    (void)state;
    expect_ok(try_config("qwen2", ""));
    assert_true(config.qkv_bias && !config.out_bias && !config.mlp_bias);
    expect_ok(try_config("llama", "'attention_bias': true, 'mlp_bias': true"));
    assert_true(config.qkv_bias && config.out_bias && config.mlp_bias);
}

static void each_layer_has_its_window(void **state)
{
    (void)state;
    static const struct {
        const char *family, *settings;
        int window[3];
    } cases[] = {
        {"llama", "'sliding_window': 8", {0, 0, 0}},
        {"mistral", "", {4096, 4096, 4096}},
        {"mistral", "'sliding_window': null", {0, 0, 0}},
        {"qwen2", "'sliding_window': 8, 'max_window_layers': 1", {0, 0, 0}},
        {"qwen2", "'sliding_window': 8, 'max_window_layers': 1, 'use_sliding_window': true", {0, 8, 8}},
        {"qwen3",
         "'sliding_window': 8, 'use_sliding_window': true, 'layer_types': ['sliding_attention', "
         "'full_attention', 'full_attention']",
         {8, 0, 0}},
    };
    for (size_t i = 0; i < ISO_COUNT(cases); i++) {
        expect_ok(try_config(cases[i].family, cases[i].settings));
        assert_memory_equal(config.window, cases[i].window, sizeof cases[i].window);
    }
}

static void end_tokens_come_from_both_files(void **state)
{
    (void)state;
    scratch_json("generation_config.json", "{'eos_token_id': [128001, 128009]}");
    expect_ok(try_config("llama", "'vocab_size': 128256, 'eos_token_id': 128001"));
    assert_true(config.eos_count == 2 && config.eos[0] == 128001 && config.eos[1] == 128009);
    scratch_json("generation_config.json", "{'eos_token_id': 7}");
    expect_ok(try_config("llama", "'eos_token_id': [5, 6], 'bos_token_id': null"));
    assert_true(config.eos_count == 3 && config.eos[2] == 7 && config.bos == -1);
    scratch_json("generation_config.json", "{'eos_token_id': '</s>'}");
    expect_refusal(try_config("llama", ""), "generation_config.json: \"eos_token_id\"");
}

static void other_maths_is_refused_by_name(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"'model_type': 'gemma'", "gemma"},
        {"'architectures': ['LlamaForSequenceClassification']", "LlamaForSequenceClassification"},
        {"'auto_map': {'AutoModelForCausalLM': 'own.Model'}", "auto_map"},
        {"'hidden_act': 'gelu'", "gelu"},
        {"'attention_dropout': 0.1", "attention_dropout"},
        {"'quantization_config': {}", "quantization_config"},
        {"'partial_rotary_factor': 0.5", "partial_rotary_factor"},
        {"'rope_parameters': {'partial_rotary_factor': 0.5}", "partial_rotary_factor"},
        {"'rope_interleaved': true", "rope_interleaved"},
        {"'rope_scaling': {'type': 'dynamic', 'factor': 2}", "dynamic"},
        {"'rope_scaling': {'type': 'linear'}", "factor"},
        {"'rope_scaling': 2", "rope_scaling"},
        {"'rope_scaling': {'type': 'linear', 'factor': 2}, 'rope_parameters': {'rope_theta': 5e5}", "hides"},
        {"'rope_parameters': {'full_attention': {}}", "by layer type"},
        {"'rope_theta': Infinity", "rope_theta"},
        {"'head_dim': 7", "head_dim"},
        {"'head_dim': 512", "head_dim"},
        {"'num_attention_heads': 0", "num_attention_heads"},
        {"'num_key_value_heads': 5", "not a multiple"},
        {"'num_hidden_layers': 100000", "num_hidden_layers"},
        {"'hidden_size': '64'", "hidden_size"},
        {"'tie_word_embeddings': 'false'", "tie_word_embeddings"},
        {"'layer_types': ['full_attention']", "all 3 layers"},
        {"'layer_types': ['full_attention', 'linear_attention', 'full_attention']", "linear_attention"},
    };
    expect_refusal(iso_config_read(scratch_folder(), &config), "has no config.json");
    for (size_t i = 0; i < ISO_COUNT(cases); i++)
        expect_refusal(try_config("llama", cases[i][0]), cases[i][1]);
}

static void side_files_describe_the_saved_weights(void **state)
{
    (void)state;
    expect_ok(try_config(
        "llama",
        "'torch_dtype': 'bfloat16', 'tie_word_embeddings': true, 'rms_norm_eps': 0.041666666666666664"));
    scratch_json("tokenizer.json", "{}");
    expect_ok(iso_make_folders(scratch_path("out")));
    scratch_json("out/chat_template.jinja", "of an older model");
    expect_ok(iso_copy_side_files(scratch_folder(), scratch_path("out"), ISO_STORED_F32, false));
    assert_true(iso_is_file(scratch_path("out/tokenizer.json")));
    assert_false(iso_is_file(scratch_path("out/chat_template.jinja")));
    expect_ok(iso_config_read(scratch_path("out"), &config));
    assert_true(!config.tied && config.norm_eps == 1.0 / 24);
    json_t *saved;
    expect_ok(iso_json_load(scratch_path("out/config.json"), &saved));
    assert_string_equal(iso_json_string(saved, "dtype", ""), "float32");
    assert_string_equal(iso_json_string(saved, "torch_dtype", ""), "float32");
    json_decref(saved);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(rope_has_an_old_and_a_new_spelling),
        scratch_test(sizes_are_read_before_they_are_derived),
        scratch_test(biases_follow_the_family),
        scratch_test(each_layer_has_its_window),
        scratch_test(end_tokens_come_from_both_files),
        scratch_test(other_maths_is_refused_by_name),
        scratch_test(side_files_describe_the_saved_weights),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
