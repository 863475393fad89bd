"""Keys of PaddleNLP, Hugging Face's Trainer and TRL that maingrad ignores, refuses or translates."""

ALWAYS_FP32 = "master gradients and the delayed loss scale are always on"
FUSED = "kernels are fused and chosen by themselves"
COMMUNICATION = "it tunes communication or memory, never the result"
CHECKPOINTS = "every checkpoint is asynchronous, written once and loads on any layout"
RECOMPUTE = "whole blocks are recomputed, with the same result"
SPLIT_EXPERTS = "tp splits each expert too"

IGNORED = {
    ALWAYS_FP32: "amp_master_grad average_tokens_across_devices",
    FUSED: """use_flash_attention flash_mask use_fused_rms_norm use_fused_rope use_fast_layer_norm
        use_fused_linear use_fused_dropout_add use_fused_linear_cross_entropy use_fused_head_and_loss_fn
        fuse_attention_qkv fuse_attention_ffn enable_linear_fused_grad_add tensor_parallel_output
        use_liger_kernel attn_implementation tf32 half_precision_backend padding_free""",
    COMMUNICATION: """hybrid_parallel_topo_order flatten_param_grads fuse_sequence_parallel_allreduce
        release_grads sharding_parallel_mesh_dimension split_inputs_sequence_dim enable_auto_parallel
        ddp_find_unused_parameters ddp_backend ddp_broadcast_buffers pre_alloc_memory using_flex_token
        moe_subbatch_token_num eval_accumulation_steps torch_empty_cache_steps low_cpu_mem_usage use_cache""",
    RECOMPUTE: """recompute_granularity recompute_use_reentrant refined_recompute no_recompute_layers
        pp_recompute_interval gradient_checkpointing_kwargs""",
    CHECKPOINTS: """unified_checkpoint save_sharded_model load_sharded_model save_on_each_node use_async_save
        force_reshard_pp ordered_save_group_size auto_parallel_resume_form_hybrid_parallel save_safetensors
        save_sharding_stage1_model_include_freeze_params output_signal_dir pdc_download_timeout
        ignore_save_lr_and_optim save_only_model""",
    "samples are cached, packed and prefetched by themselves": """distributed_dataloader lazy_data_processing
        lazy share_folder data_impl skip_warmup dataloader_pin_memory dataloader_persistent_workers
        dataloader_prefetch_factor remove_unused_columns pad_token_id pad_to_multiple_of pad_to_max_length
        greedy_zero_padding""",
    "the first rank logs to output_dir, with time, memory and tokens": """log_on_each_node logging_dir
        logging_first_step skip_memory_metrics skip_profile_timer metrics_output_path count_trained_tokens
        log_level include_num_input_tokens_seen include_tokens_per_second prediction_loss_only""",
    SPLIT_EXPERTS: "expert_tensor_parallel_degree",
    "the model is always exported": "do_export",
    "there is no test pass, which would not change the model": "do_predict",
    "evaluation has the precision of training": "bf16_full_eval fp16_full_eval",
    "an output_dir that holds other work is refused, never overwritten": "overwrite_output_dir",
    "the launcher gives each rank its number": "local_rank",
}

_OFF = "false 0 -1 no none"
# For each unsupported feature: the keys that ask for it, and the values that leave it off.
UNSUPPORTED = {
    "experts have no capacity limit. Leave it out": (
        "expert_max_capacity expert_min_capacity",
        "1 4.29497e+09",
    ),
    "the model's own router is always used. Turn it off": ("using_fake_gate", _OFF),
    "it would replace the run by a benchmark. Turn it off, or use --max_steps 5 --from_scratch": (
        "autotuner_benchmark benchmark",
        _OFF,
    ),
    "precision is chosen by module, not by operator. Use --keep_fp32": (
        "amp_custom_black_list amp_custom_white_list",
        "",
    ),
    "evaluation gives loss and perplexity, and does not generate. Turn it off": (
        "eval_with_do_generation predict_with_generate",
        _OFF,
    ),
    "evaluation takes every sample, every eval_steps. Leave it out": (
        "max_evaluate_steps minimum_eval_times eval_delay eval_on_start",
        _OFF,
    ),
    "a resumed run goes on with the saved optimizer and place in the data. To start anew from a "
    "checkpoint's weights, use `maingrad export` and --model": (
        "ignore_data_skip ignore_load_lr_and_optim skip_data_intervals",
        _OFF,
    ),
    "checkpoints are never quantised. Leave it out": ("ckpt_quant_stage", "o0"),
    "quantised training is not supported. Turn it off": (
        "load_in_4bit load_in_8bit weight_quantize_algo use_fp8",
        _OFF,
    ),
    "of the adapters, flags give only plain LoRA. Pass another PEFT model to maingrad.Trainer": (
        "prefix_tuning vera lokr reft rslora use_rslora use_dora pissa lora_path use_quick_lora",
        _OFF,
    ),
    "the loss is plain cross-entropy. Pass another loss_fn to maingrad.Trainer": (
        "label_smoothing_factor label_names past_index",
        _OFF,
    ),
    "embeddings get no noise. Turn it off": ("neftune neftune_noise_alpha", _OFF),
    "samples are shuffled by --seed, whatever their length. Leave it out": (
        "group_by_length data_seed",
        "false",
    ),
    "dropout is the model's own. Set it in its config.json": (
        "hidden_dropout_prob attention_probs_dropout_prob",
        "",
    ),
    "use --min_learning_rate, --power, --num_cycles or --decay_steps": ("lr_scheduler_kwargs", ""),
    "FSDP's settings are --zero 3 (full_shard), --zero 2 (shard_grad_op), --zero_group and --offload": (
        "fsdp fsdp_config",
        _OFF,
    ),
    "nothing is fetched from or sent to a store. Copy the folder yourself": (
        "push_to_hub pdc_download_ckpt",
        _OFF,
    ),
    "wandb reads its key and proxy from the environment": ("wandb_api_key wandb_http_proxy", ""),
}

TOKEN_LISTS = """data_parallel_config tensor_parallel_config pipeline_parallel_config sharding_parallel_config
    sequence_parallel_config unified_checkpoint_config"""

IGNORED_TOKENS = {
    ALWAYS_FP32: """enable_delay_scale_loss enable_allreduce_avg_in_gradinent_scale disable_stage1_reduce_avg
        gradient_sync_after_accumulate""",
    FUSED: """enable_mp_fused_linear_param_grad_add replace_with_c_embedding
        replace_with_parallel_cross_entropy enable_fuse_optimizer_states""",
    "communication is bucketed and overlaps compute by default": """enable_dp_comm_overlap enable_overlap
        enable_sharding_comm_overlap enable_overlap_p2p_comm enable_send_recv_overlap enable_stage1_overlap
        enable_stage2_overlap enable_stage1_broadcast_overlap enable_stage1_allgather_overlap split_param
        enable_mp_async_allreduce enable_sp_async_reduce_scatter enable_stage1_tensor_fusion
        enable_tensor_fusion""",
    COMMUNICATION: """disable_p2p_cache_shape disable_partial_send_recv disable_batch_p2p_comm
        enable_release_grads enable_clear_every_step_cache enable_mp_skip_c_identity enable_timer""",
    "--pp_schedule chooses the schedule, which never changes the result": """best_unbalanced_scheduler
        use_dualpipev enable_split_backward""",
    "copies of a weight stay bit-equal": "sync_param sync_grad sync_moment",
    CHECKPOINTS: """skip_save_model_weight master_weight_compatible remove_master_weight async_save
        enable_all_options ignore_merge_optimizer""",
}

TRANSLATED = """bf16 fp16 fp16_opt_level scale_loss sharding sharding_degree sharding_parallel_degree
    sharding_comm_buffer_size_MB ddp_bucket_cap_mb tensor_parallel_degree pipeline_parallel_degree
    virtual_pp_degree sep_parallel_degree context_parallel_degree offload_optim tensorwise_offload_optimizer
    gradient_checkpointing to_static torch_compile no_cuda use_cpu continue_training lora use_peft lr_end
    input_dir split data_cache dataset_name_or_path zero_padding src_length do_train do_eval
    evaluation_strategy eval_strategy save_strategy logging_strategy activation_offloading
    use_expert_parallel expert_parallel_degree"""

KEYS = frozenset(
    " ".join(
        [TRANSLATED, TOKEN_LISTS, *IGNORED.values(), *(keys for keys, _ in UNSUPPORTED.values())]
    ).split()
)

# A file with one of these is PaddleNLP's, so absent keys get PaddleNLP's defaults.
PADDLE_ONLY = frozenset(
    f"""{TOKEN_LISTS} sharding sharding_degree sharding_parallel_degree tensor_parallel_degree scale_loss
    pipeline_parallel_degree sep_parallel_degree context_parallel_degree virtual_pp_degree amp_master_grad
    unified_checkpoint continue_training input_dir dataset_name_or_path use_flash_attention""".split()
)
