/* The table behind the flags of `isobit train`, recipe files, run.json, --resume and `isobit diff`.
 *
 * A record that lacks a field is read with its default. So a new field's default must give the bits from
 * before the field existed. */
#include "run/recipe.h"

#include <float.h>
#include <limits.h>

#include "base/array.h"

#define AT(member) offsetof(iso_recipe, member)
#define FLAG(member) ISO_FIELD_FLAG, AT(member), 0, 0
#define INT(member, min, max) ISO_FIELD_INT, AT(member), min, max
#define SEED(member) ISO_FIELD_SEED, AT(member), 0, 0
#define REAL(member, min, max) ISO_FIELD_REAL, AT(member), min, max
#define CHOICE(member) ISO_FIELD_CHOICE, AT(member), 0, 0
#define TEXT(member) ISO_FIELD_TEXT, AT(member), 0, 0
#define OBJECT(member) ISO_FIELD_OBJECT, AT(member), 0, 0

enum { MOST_DOCUMENTS = 1 << 20, MOST_TOKENS = 1 << 20 };

/* clang-format off */
const iso_field iso_fields[] = {
    {TEXT(model_name), {"model", ISO_ROLE_INPUT, "MODEL", NULL,
        "a folder, or a hub name such as HuggingFaceTB/SmolLM2-135M", {"model-name-or-path"}}},
    {TEXT(adapter_name), {"adapter", ISO_ROLE_INPUT, "ADAPTER", NULL,
        "a LoRA adapter to go on training: a folder or a hub name"}},
    {TEXT(data.path), {"data", ISO_ROLE_INPUT, "PATH", NULL,
        "a file, or a folder with train and valid files", {"dataset-name"}}},
    {TEXT(eval_data), {"eval-data", ISO_ROLE_INPUT, "PATH", NULL,
        "held-out data, in place of the folder's valid files"}, "eval-split"},
    {TEXT(data.chat.template_file), {"chat-template", ISO_ROLE_INPUT, "FILE", NULL,
        "a Jinja file to use in place of the model's template", {"chat-template-path"}}},

    {INT(steps, ISO_UNSET, INT_MAX), {"steps", ISO_ROLE_RECIPE, "N", NULL,
        "updates to make, over as many epochs as that takes", {"max-steps"}}, "epochs"},
    {REAL(epochs, 1e-9, INT_MAX), {"epochs", ISO_ROLE_SHORTHAND, "X", NULL,
        "passes over the data (default 1)", {"num-train-epochs"}}, "steps"},
    {INT(trainer.batch_size, 1, MOST_DOCUMENTS), {"batch-size", ISO_ROLE_RECIPE, "N", "8",
        "examples in an update", {"per-device-train-batch-size"}}},
    {INT(accumulation, 1, MOST_DOCUMENTS), {"gradient-accumulation-steps", ISO_ROLE_SHORTHAND, "N", "1",
        "multiplies the batch size"}},
    {INT(trainer.seq_len, 2, MOST_TOKENS), {"seq-len", ISO_ROLE_RECIPE, "N", NULL,
        "the most tokens in an example (default 1024, or the model's limit if lower)",
        {"max-length", "max-seq-length"}}},
    {SEED(trainer.seed), {"seed", ISO_ROLE_RECIPE, "N", "0", "the seed of every random choice"}},
    {FLAG(model.init), {"init", ISO_ROLE_RECIPE, NULL, NULL, "start from seeded random weights"}},
    {FLAG(no_shuffle), {"no-shuffle", ISO_ROLE_RECIPE, NULL, NULL, "take the examples in the file's order"}},

    {REAL(learning_rate, 0, FLT_MAX), {"lr", ISO_ROLE_RECIPE, "X", NULL,
        "the peak learning rate (default: by the model's size)", {"learning-rate"}}},
    {CHOICE(schedule), {"schedule", ISO_ROLE_RECIPE, "linear|cosine|constant", "linear",
        "how the rate falls after the warm-up", {"lr-scheduler-type"}}},
    {REAL(warmup_steps, 0, INT_MAX), {"warmup-steps", ISO_ROLE_RECIPE, "N", NULL,
        "updates over which the rate rises from 0 (default 0)"}, "warmup-ratio"},
    {REAL(warmup_ratio, 0, 1), {"warmup-ratio", ISO_ROLE_SHORTHAND, "X", NULL,
        "the warm-up as a share of all updates"}, "warmup-steps"},
    {REAL(trainer.weight_decay, 0, FLT_MAX), {"weight-decay", ISO_ROLE_RECIPE, "X", "0",
        "AdamW's decay, which spares norms and biases"}},
    {REAL(trainer.max_grad_norm, 0, FLT_MAX), {"max-grad-norm", ISO_ROLE_RECIPE, "X", "1",
        "clip the gradient to this norm; 0 for no clipping"}},
    {REAL(trainer.beta1, 0, 0.999999), {"adam-beta1", ISO_ROLE_RECIPE, "X", "0.9",
        "the decay of the first moment"}},
    {REAL(trainer.beta2, 0, 0.999999), {"adam-beta2", ISO_ROLE_RECIPE, "X", "0.999",
        "the decay of the second moment"}},
    {REAL(trainer.epsilon, 1e-30, 1), {"adam-epsilon", ISO_ROLE_RECIPE, "X", "1e-8",
        "added to the root of the second moment"}},
    {CHOICE(trainer.moments), {"moments", ISO_ROLE_RECIPE, "f32|bf16-m|bf16", "f32",
        "hold neither moment, the first or both in bf16"}},
    {CHOICE(model.math), {"math", ISO_ROLE_RECIPE, "x16|f32|x8", "x16", "the arithmetic"}},
    {INT(trainer.groups, 1, 4096), {"groups", ISO_ROLE_RECIPE, "N", "8",
        "the most partial sums in a step's gradient"}},
    {CHOICE(save_dtype), {"save-dtype", ISO_ROLE_RECIPE, "f32|bf16", "f32", "the type of the final weights"}},

    {INT(model.lora.rank, 1, ISO_MAX_LORA_RANK), {"lora-rank", ISO_ROLE_RECIPE, "N", NULL,
        "train a new LoRA adapter of this rank, and leave the model as it is", {"lora-r"}}},
    {REAL(model.lora.alpha, 1e-9, 1e9), {"lora-alpha", ISO_ROLE_RECIPE, "X", NULL,
        "the adapter's scale is alpha / rank (default: twice the rank)"}},
    {FLAG(model.lora.rslora), {"use-rslora", ISO_ROLE_RECIPE, NULL, NULL,
        "make that scale alpha / sqrt(rank)", {"rslora"}}},
    {TEXT(model.lora.targets), {"lora-target-modules", ISO_ROLE_RECIPE, "NAMES", NULL,
        "what to adapt, such as q_proj,v_proj,lm_head (default all-linear)", {"target-modules"}}},
    {TEXT(model.lora.modules_to_save), {"lora-modules-to-save", ISO_ROLE_RECIPE, "NAMES", NULL,
        "what to train whole beside the adapter, such as embed_tokens,lm_head", {"modules-to-save"}}},
    {REAL(lora_dropout, 0, 1), {"lora-dropout", ISO_ROLE_RECIPE, "0", NULL,
        "only 0 is implemented; it overrides the dropout that an --adapter asks for"}},

    {TEXT(data.objective), {"objective", ISO_ROLE_RECIPE, "sft|dpo", NULL,
        "what to train for (default: dpo if the rows have chosen and rejected columns)"}},
    {REAL(beta, 1e-9, 1e9), {"beta", ISO_ROLE_RECIPE, "X", NULL,
        "how closely DPO keeps to the starting model (default 0.1)", {"dpo-beta"}}},
    {TEXT(loss_type), {"loss-type", ISO_ROLE_RECIPE, "sigmoid|hinge|ipo", NULL,
        "DPO's loss (default sigmoid)"}},

    {REAL(eval_split, 0, INT_MAX), {"eval-split", ISO_ROLE_RECIPE, "X", NULL,
        "hold out this many examples, or this share if below 1", {"test-size"}}, "eval-data"},
    {INT(eval_every, 0, INT_MAX), {"eval-every", ISO_ROLE_RECIPE, "N", NULL,
        "updates between held-out losses; 0 for the end alone (default: up to ten in a run)", {"eval-steps"}}},

    {TEXT(data.format), {"data-format", ISO_ROLE_RECIPE, "FORMAT", NULL,
        "text, jsonl, json, csv or tsv (default: by the file's name)"}},
    {TEXT(data.text_column), {"text-column", ISO_ROLE_RECIPE, "NAME", NULL,
        "the column that holds each document", {"dataset-text-field"}}},
    {TEXT(data.prompt_column), {"prompt-column", ISO_ROLE_RECIPE, "NAME", NULL, "the column of prompts"}},
    {TEXT(data.completion_column), {"completion-column", ISO_ROLE_RECIPE, "NAME", NULL, "the column of answers"}},
    {TEXT(data.prompt_style), {"prompt-style", ISO_ROLE_RECIPE, "plain|chat", NULL,
        "join a prompt and its answer as they are (the default), or through the chat template"}},
    {TEXT(data.loss_on), {"loss-on", ISO_ROLE_RECIPE, "answers|last-answer|all", "answers",
        "the tokens that carry loss"}},
    {FLAG(data.parse_special), {"parse-special", ISO_ROLE_RECIPE, NULL, NULL,
        "read spellings of special tokens in the data as those tokens"}},
    {OBJECT(data.chat.arguments), {"chat-template-kwargs", ISO_ROLE_RECIPE, "JSON", NULL,
        "template variables, such as '{\"enable_thinking\": false}'"}},
    {TEXT(data.chat.date), {"date", ISO_ROLE_RECIPE, "YYYY-MM-DD", NULL,
        "the date that the template sees (default: the model's saved one, or 2024-07-26)"}},

    {INT(trainer.micro_batch, 0, MOST_DOCUMENTS), {"micro-batch", ISO_ROLE_MEMORY, "N", "0",
        "the most bins of seq-len tokens in one pass; 0 suits the device"}},
    {FLAG(trainer.recompute), {"recompute", ISO_ROLE_MEMORY, NULL, NULL,
        "recompute activations to save memory", {"gradient-checkpointing"}}},

    {TEXT(out), {"out", ISO_ROLE_FOLDER, "FOLDER", NULL,
        "where the model, the log and the record go", {"output-dir"}}},
    {FLAG(resume), {"resume", ISO_ROLE_FOLDER, NULL, NULL,
        "go on from the folder's last checkpoint, if it has one"}, "overwrite"},
    {FLAG(overwrite), {"overwrite", ISO_ROLE_FOLDER, NULL, NULL,
        "replace the run that is in the folder", {"overwrite-output-dir"}}, "resume"},
    {INT(save_every, 0, INT_MAX), {"save-every", ISO_ROLE_FOLDER, "N", "0",
        "save a checkpoint every N updates, and at each best held-out loss", {"save-steps"}}},
    {REAL(save_minutes, 0, 1e9), {"save-minutes", ISO_ROLE_FOLDER, "X", "30",
        "also save one after this long without; 0 for never"}},
    {INT(keep_checkpoints, 1, INT_MAX), {"keep-checkpoints", ISO_ROLE_FOLDER, "N", "3",
        "how many of the latest to keep, beside the best", {"save-total-limit"}}},
};
/* clang-format on */

const size_t iso_field_count = ISO_COUNT(iso_fields);

const iso_setting_info *iso_setting_at(size_t index)
{
    return index < iso_field_count ? &iso_fields[index].info : NULL;
}
