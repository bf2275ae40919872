/* The kernel files are compiled once for each instruction set. This keeps the copies' names apart. */
#ifndef ISO_CPU_NAMES_H
#define ISO_CPU_NAMES_H

#if defined(__AVX512VNNI__)
#define ISA(name) name##_vnni
#elif defined(__AVX512F__)
#define ISA(name) name##_avx512
#else
#define ISA(name) name##_avx2
#endif

#define iso_update ISA(iso_update)
#define iso_attention ISA(iso_attention)
#define iso_attention_grad ISA(iso_attention_grad)
#define iso_attention_grad_scratch ISA(iso_attention_grad_scratch)
#define iso_attention_scratch ISA(iso_attention_scratch)
#define iso_cache_store ISA(iso_cache_store)
#define iso_clear_around ISA(iso_clear_around)
#define iso_column_sums ISA(iso_column_sums)
#define iso_dot ISA(iso_dot)
#define iso_emit ISA(iso_emit)
#define iso_export ISA(iso_export)
#define iso_finish ISA(iso_finish)
#define iso_finish_swiglu_grad ISA(iso_finish_swiglu_grad)
#define iso_for_areas ISA(iso_for_areas)
#define iso_for_rows ISA(iso_for_rows)
#define iso_gather ISA(iso_gather)
#define iso_gather_grad ISA(iso_gather_grad)
#define iso_join_blocks ISA(iso_join_blocks)
#define iso_kernels ISA(iso_kernels)
#define iso_log_prob ISA(iso_log_prob)
#define iso_log_prob_grad ISA(iso_log_prob_grad)
#define iso_log_prob_scratch ISA(iso_log_prob_scratch)
#define iso_map ISA(iso_map)
#define iso_mix_operand ISA(iso_mix_operand)
#define iso_multiply_words ISA(iso_multiply_words)
#define iso_pack_columns ISA(iso_pack_columns)
#define iso_pack_head_rows ISA(iso_pack_head_rows)
#define iso_pack_heads ISA(iso_pack_heads)
#define iso_pack_rows ISA(iso_pack_rows)
#define iso_pack_weight ISA(iso_pack_weight)
#define iso_product ISA(iso_product)
#define iso_product_dw ISA(iso_product_dw)
#define iso_read_area ISA(iso_read_area)
#define iso_read_block ISA(iso_read_block)
#define iso_read_head ISA(iso_read_head)
#define iso_read_head_run ISA(iso_read_head_run)
#define iso_repack ISA(iso_repack)
#define iso_rms_norm ISA(iso_rms_norm)
#define iso_rms_norm_grad ISA(iso_rms_norm_grad)
#define iso_rms_norm_grad_scratch ISA(iso_rms_norm_grad_scratch)
#define iso_rope ISA(iso_rope)
#define iso_sample ISA(iso_sample)
#define iso_squares ISA(iso_squares)
#define iso_swiglu ISA(iso_swiglu)
#define iso_swiglu_grad ISA(iso_swiglu_grad)
#define iso_swiglu_tile ISA(iso_swiglu_tile)
#define iso_transpose ISA(iso_transpose)
#define iso_wanted ISA(iso_wanted)
#define iso_write_area ISA(iso_write_area)
#define iso_write_block ISA(iso_write_block)

#endif
