"""Other trainers' keys that maingrad ignores, refuses or translates."""

ALWAYS_FP32 = "master gradients and the delayed loss scale are always on"
FUSED = "kernels are fused and chosen by themselves"
COMMUNICATION = "it tunes communication or memory, never the result"
CHECKPOINTS = "every checkpoint is asynchronous, written once and loads on any layout"
RECOMPUTE = "whole blocks are recomputed, with the same result"
SPLIT_EXPERTS = "tp splits each expert too"

IGNORED = {
    ALWAYS_FP32: """amp_master_grad average_tokens_across_devices pp_delay_scale_loss stage1_reduce_avg
        dp_allreduce_avg_in_gradinent_scale sp_allreduce_avg_in_gradinent_scale upcast_layernorm
        upcast_lmhead_output""",
    FUSED: """use_flash_attention flash_mask use_fused_rms_norm use_fused_rope use_fast_layer_norm
        use_fused_linear use_fused_dropout_add use_fused_linear_cross_entropy use_fused_head_and_loss_fn
        fuse_attention_qkv fuse_attention_ffn enable_linear_fused_grad_add tensor_parallel_output
        use_liger_kernel attn_implementation tf32 half_precision_backend padding_free liger_kernel_config
        torch_compile_backend torch_compile_mode flash_attn enable_liger_kernel use_unsloth flash_attention
        sdp_attention xformers_attention flex_attention eager_attention liger_rope liger_rms_norm
        liger_layer_norm liger_glu_activation liger_cross_entropy liger_fused_linear_cross_entropy
        cut_cross_entropy chunked_cross_entropy lora_mlp_kernel lora_qkv_kernel lora_o_kernel attn_impl
        flash_attn_cross_entropy flash_attn_rms_norm flash_attn_fuse_qkv flash_attn_fuse_mlp fa_version
        _attn_implementation fuse_optimizer_states fuse_rms_norm fuse_swiglu mp_fused_linear_param_grad_add
        using_sonic_moe moe_grouped_gemm use_liger""",
    COMMUNICATION: """hybrid_parallel_topo_order flatten_param_grads fuse_sequence_parallel_allreduce
        release_grads sharding_parallel_mesh_dimension split_inputs_sequence_dim enable_auto_parallel
        ddp_find_unused_parameters ddp_backend ddp_broadcast_buffers pre_alloc_memory using_flex_token
        moe_subbatch_token_num eval_accumulation_steps torch_empty_cache_steps low_cpu_mem_usage use_cache
        ddp_static_graph ignore_bias_buffers eval_do_concat_batches eval_use_gather_object batch_eval_metrics
        fsdp_version batch_p2p_comm non_batch_p2p_comm clear_every_step_cache cp_balance_mode cp_comm_type
        dp_comm_overlap forward_backward_overlap_scheduler mp_async_allreduce mp_skip_c_identity timer
        nccl_comm_group_config offload_queue overlap_p2p_comm p2p_cache_shape partial_send_recv split_param
        pp_release_grads pp_sharding_comm_overlap reorder_pipeline_priority sd_release_grads send_recv_overlap
        sd_sharding_comm_overlap sd_shardingv1_comm_overlap sharding_comm_group_call_opt split_backward
        sharding_offload_opt_buffersize_GB sp_async_reduce_scatter split_norm_comm stage1_allgather_overlap
        stage1_broadcast_overlap stage1_overlap stage1_tensor_fusion stage2_overlap tensor_fusion moe_deep_ep
        tp_async_allreduce use_intermediate_api variable_seq_lengths load_via_cpu""",
    RECOMPUTE: """recompute_granularity recompute_use_reentrant refined_recompute no_recompute_layers
        pp_recompute_interval gradient_checkpointing_kwargs activation_checkpointing_kwargs use_reentrant_gc
        recompute_method recompute_num_layers recompute_mtp_granularity recompute_mtp_method
        recompute_mtp_modules""",
    CHECKPOINTS: """unified_checkpoint save_sharded_model load_sharded_model save_on_each_node use_async_save
        force_reshard_pp ordered_save_group_size auto_parallel_resume_form_hybrid_parallel save_safetensors
        save_sharding_stage1_model_include_freeze_params output_signal_dir pdc_download_timeout
        ignore_save_lr_and_optim save_only_model enable_jit_checkpoint save_checkpoint_format optim_shard_num
        restore_callback_states_from_checkpoint load_checkpoint_format enable_zero_cost_checkpoint
        flash_device_save_steps flex_ckpt_comm_method replicate_saved_into_local save_last_step
        save_first_step save_rng_states zcc_pipeline_hooks_capacity_usage zcc_workers_num""",
    "samples are cached, packed and prefetched by themselves": """distributed_dataloader lazy_data_processing
        lazy share_folder data_impl skip_warmup dataloader_pin_memory dataloader_persistent_workers
        dataloader_prefetch_factor remove_unused_columns pad_token_id pad_to_multiple_of pad_to_max_length
        greedy_zero_padding dataloader_multiprocessing_context dataloader_in_order length_column_name
        prefetch_factor preprocessing_batch_size pad_to_sequence_len dataset_prepared_path eval_packing
        eval_sample_packing sample_packing_bin_size sample_packing_group_size greedy_intokens""",
    "the first rank logs to output_dir, with time, memory and tokens": """log_on_each_node logging_dir
        logging_first_step skip_memory_metrics skip_profile_timer metrics_output_path count_trained_tokens
        log_level include_num_input_tokens_seen include_tokens_per_second prediction_loss_only
        log_level_replica logging_nan_inf_filter include_for_metrics eval_table_size eval_max_new_tokens
        wandb_watch wandb_log_model project profile_step_start profile_step_end""",
    "every run writes report.html, with its curves": "plot_loss",
    "a run that diverges is stopped, and its good checkpoints are kept": """loss_watchdog_threshold
        loss_watchdog_patience""",
    "the reference is sharded like the model, and scores each step's answers": """precompute_ref_log_probs
        precompute_ref_batch_size""",
    "they are for SimPO, other divergences and a moving reference, which are off": """simpo_gamma
        f_alpha_divergence_coef ref_model_mixup_alpha ref_model_sync_steps""",
    "they are for generation, and nothing is generated": """ds3_gather_for_generation cache_implementation
        vllm_mode vllm_model_impl vllm_enable_sleep_mode vllm_server_base_url vllm_server_host
        vllm_server_port vllm_server_timeout vllm_group_port vllm_gpu_memory_utilization vllm_max_model_length
        vllm_tensor_parallel_size num_completions_to_print log_unique_prompts""",
    "copies of a weight stay bit-equal": """auto_parallel_sync_shared_params pp_sync_moment pp_sync_param
        tp_sync_moment tp_sync_param""",
    "the model and its tokenizer say what they are": """tokenizer_type use_fast_tokenizer tokenizer_use_fast
        convert_from_hf load_from_hf template_backend is_llama_derived_model is_qwen_derived_model""",
    "the embeddings grow to fit the tokenizer": "resize_vocab resize_token_embeddings_to_32x",
    "the chat template shows which tokens end a turn": "eot_tokens",
    "each epoch is shuffled, unless --shuffle is off": "shuffle_dataset shuffle_merged_datasets",
    "an unknown key is always an error": "strict",
    "they are for quantised training or the Hub, which are not used": """bnb_4bit_quant_type
        use_bnb_nested_quant bnb_4bit_quant_storage quantization_method double_quantization hub_strategy
        hub_private_repo hub_always_push hub_revision hub_token trackio_space_id trackio_bucket_id
        trackio_static_space_id offload_fp8_expert_master_weight""",
    "they are for an average of weights, which is off": "zcc_ema_interval zcc_ema_loss_threshold",
    SPLIT_EXPERTS: "expert_tensor_parallel_degree expert_tensor_model_parallel_size",
    "the model is always exported at the end, with its tokenizer": """do_export save_to_hf save_tokenizer
        save_hf_memory_growth_threshold save_hf_total_limit""",
    "there is no test pass, which would not change the model": "do_predict",
    "evaluation has the precision of training": "bf16_full_eval fp16_full_eval",
    "an output_dir that holds other work is refused, never overwritten": "overwrite_output_dir",
    "the launcher gives each rank its number": "local_rank",
}

NOT_ON = _OFF = "false 0 -1 no none"
# For each difference in detail: the keys that meet it, and the values that do not.
DIFFERENT = {
    "nothing is sent to the Hub. Upload output_dir with `hf upload`": ("push_to_hub hub_model_id", _OFF),
    "wandb takes them from WANDB_ENTITY, WANDB_MODE and WANDB_RUN_ID": (
        "wandb_entity wandb_mode wandb_run_id",
        "",
    ),
    "the Hub's token comes from `hf auth login` or HF_TOKEN": ("token hf_hub_token hf_use_auth_token", _OFF),
    "samples are shuffled by --seed, whatever their length": (
        "group_by_length data_seed train_sampling_strategy",
        "false random",
    ),
    "samples are packed best-fit, and only text is split": ("packing_strategy", "bfd"),
    "metrics go to metrics.jsonl, and to --report_to": ("use_swanlab use_mlflow use_comet", _OFF),
    "there is no evaluation before the first step": ("eval_on_start", _OFF),
    "`maingrad export` makes a model of any checkpoint": ("save_hf_steps", _OFF),
    "Accelerate is not used": ("accelerator_config", ""),
    "a text file is one document, with its line breaks": ("keep_linebreaks", "true"),
}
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
        "max_evaluate_steps minimum_eval_times eval_delay",
        _OFF,
    ),
    "a resumed run goes on with the saved optimizer and place in the data. To start anew from a "
    "checkpoint's weights, use `maingrad export` and --model": (
        """ignore_data_skip ignore_load_lr_and_optim skip_data_intervals resume_from_huggingface_ckpt
        load_sharded_model_remap_parameter_name aoa_config""",
        _OFF,
    ),
    "checkpoints are never quantised. Leave it out": ("ckpt_quant_stage", "o0"),
    "quantised training is not supported. Turn it off": (
        "load_in_4bit load_in_8bit weight_quantize_algo use_fp8 quantization_bit gptq fp8",
        _OFF,
    ),
    "of the adapters, flags give only plain LoRA. Pass another PEFT model to maingrad.Trainer": (
        """prefix_tuning vera lokr reft rslora use_rslora use_dora pissa lora_path use_quick_lora pissa_init
        lora_target_parameters peft_use_dora peft_use_rslora loraplus_lr_ratio lora_model_dir relora_steps
        adapter_name_or_path lora_fan_in_fan_out""",
        _OFF,
    ),
    "the loss is plain cross-entropy. Pass another loss_fn to maingrad.Trainer": (
        "label_smoothing_factor label_names past_index use_dft_loss dsa_indexer_loss_coeff",
        _OFF,
    ),
    "embeddings get no noise. Turn it off": ("neftune neftune_noise_alpha", _OFF),
    "dropout is a field of the model's config. Use --config_overrides": (
        "hidden_dropout_prob attention_probs_dropout_prob",
        "",
    ),
    "the reference is frozen, unquantised and whole. Leave it out, or name it with --ref_model": (
        "sync_ref_model reference_free ref_model_adapters ref_model_quantization_bit",
        _OFF,
    ),
    "the losses are those of --loss_type. For this one, use TRL's trainer with maingrad.attach": (
        "f_divergence_type use_weighting",
        f"{_OFF} reverse_kl",
    ),
    "loss_type discopop has a tau of 0.05. Leave it out": ("discopop_tau", "0.05"),
    "losses are added by --loss_type and --loss_weights, as in --loss_type sigmoid sft": (
        "pref_ftx pref_bco_weight rpo_alpha",
        _OFF,
    ),
    "for noisy pairs, use --loss_type robust --label_smoothing": ("dpo_label_smoothing", _OFF),
    "a prompt and its answer have one limit, --max_length": ("max_prompt_length max_completion_length", ""),
    "distillation is on the data's answers, and nothing is sampled. Leave it out": (
        """use_vllm lmbda seq_kd top_k min_p generation_kwargs vllm_structured_outputs_regex log_completions
        max_tool_calling_iterations""",
        _OFF,
    ),
    "nothing is sampled. Leave it out": ("top_p repetition_penalty", "1"),
    "the teacher runs as the model does. Use --teacher_model_revision": ("teacher_model_init_kwargs", ""),
    "the template gets no variables. Set them in a --chat_template": ("chat_template_kwargs", ""),
    "flags train a causal language model, with --objective sft, dpo, kto or distill": (
        "stage rl lora_task_type",
        "sft pt causal_lm",
    ),
    "all of a chat's answers are trained on. Switch one off in its message, with `weight: 0`": (
        "mask_history",
        _OFF,
    ),
    "text is tokenised here. Name the records in --data": ("tokenized_path", ""),
    "the optimizers are AdamW and Muon, with FP32 state. Pass another to maingrad.Trainer": (
        "optim_args optim_target_modules use_lowprecision_moment use_galore use_apollo use_badam",
        _OFF,
    ),
    "every weight is trained, or LoRA's. Pass a model with frozen weights to maingrad.Trainer": (
        "freeze_training unfrozen_parameters",
        _OFF,
    ),
    "no further token is predicted. Turn it off": (
        "num_nextn_predict_layers mtp_num_layers mtp_distillation_loss train_mtp_only",
        _OFF,
    ),
    "no average of weights is kept. Turn it off": (
        "zcc_save_ema_coef online_merge_ema sharded_model_from_ema",
        _OFF,
    ),
    "gradients are not rescaled, as every layout gives the same ones. Leave it out": (
        "hybrid_parallel_expert_grad_scale",
        "1",
    ),
    "the batch is never changed for you. `maingrad plan` finds one that fits": ("auto_find_batch_size", _OFF),
    "deterministic kernels come with the same bits on any number of replicas. Use --reproducible": (
        "full_determinism deterministic_mode",
        _OFF,
    ),
    "use --profile, or `maingrad verify`": ("debug", _OFF),
    "no system prompt is added. Put it in the records, or in a --chat_template": (
        "default_system default_system_message",
        "",
    ),
    "attention is the model's own. Change its config with --config_overrides": (
        "rope_scaling shift_attn",
        _OFF,
    ),
    "a multimodal model's towers stay frozen": ("freeze_vision_tower freeze_multi_modal_projector", "true"),
    "name the data sets in --data, and their shares of the samples in --data_weights": ("dataset_mixer", ""),
    "use --tp, --cp and --zero": ("parallelism_config", ""),
    "nothing is fetched from a store. Copy the folder yourself": ("pdc_download_ckpt", _OFF),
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

MUON = """muon_exclude_patterns muon_extra_scale_factor muon_ffn_split muon_momentum muon_ns_coeff_type
    muon_ns_coeffs muon_ns_steps muon_qkv_update_mode muon_version"""

# Each option of ours, and the keys that set it.
TRANSLATED = {
    "precision": "bf16 fp16 pure_bf16 dtype torch_dtype",
    "amp_level": "fp16_opt_level",
    "initial_loss_scale": "scale_loss",
    "zero": "sharding fsdp fsdp_config",
    "zero_group": "sharding_degree sharding_parallel_degree sharding_parallel_size",
    "bucket_mb": "sharding_comm_buffer_size_MB ddp_bucket_cap_mb",
    "tp": "tensor_parallel_degree tensor_model_parallel_size tensor_parallel_size",
    "pp": "pipeline_parallel_degree pipeline_model_parallel_size",
    "cp": """sep_parallel_degree context_parallel_degree sep_parallel_size context_parallel_size
        sequence_parallel_degree""",
    "ep": "expert_parallel_degree expert_model_parallel_size use_expert_parallel",
    "pp_chunks": "virtual_pp_degree virtual_pipeline_model_parallel_size",
    "offload": "offload_optim tensorwise_offload_optimizer",
    "recompute": "gradient_checkpointing activation_checkpointing disable_gradient_checkpointing",
    "offload_activations": "activation_offloading",
    "compile": "to_static torch_compile",
    "device": "no_cuda use_cpu",
    "model_name_or_path": "base_model config_name base_model_config model_type model_init_kwargs",
    "tokenizer_name_or_path": "tokenizer_config",
    "model_revision": "revision_of_model",
    "config_overrides": "overrides_of_model_config",
    "from_scratch": "continue_training train_from_scratch",
    "add_special_tokens": "special_tokens",
    "add_tokens": "tokens",
    "lora_rank": "lora use_peft adapter finetuning_type fine_tuning",
    "lora_target_modules": "lora_target lora_target_linear",
    "lora_modules_to_save": "additional_target",
    "beta": "pref_beta rl_beta",
    "loss_type": "pref_loss",
    "desirable_weight": "kto_chosen_weight kto_desirable_weight",
    "undesirable_weight": "kto_rejected_weight kto_undesirable_weight",
    "optim": "optimizer",
    "lr_scheduler_type": "lr_scheduler",
    "min_learning_rate": "lr_end min_lr cosine_min_lr_ratio lr_scheduler_kwargs",
    "num_train_epochs": "num_epochs",
    "max_steps": "do_train",
    "per_device_train_batch_size": "micro_batch_size",
    "per_device_eval_batch_size": "eval_batch_size",
    "router_bias_update_rate": "moe_router_bias_update_rate",
    "data": """input_dir dataset_name_or_path dataset dataset_dir datasets train_dataset_path
        dataset_kwargs dataset_mixture data_path train_data_path""",
    "data_weights": "train_dataset_prob mix_strategy interleave_probs",
    "streaming": "dataset_streaming",
    "shuffle_buffer": "buffer_size",
    "record_format": "train_dataset_type eval_dataset_type",
    "dataset_split": "dataset_train_split",
    "eval_data": """do_eval eval_dataset test_datasets dataset_test_split eval_dataset_path eval_dataset_prob
        valid_data_path""",
    "eval_fraction": "split val_size val_set_size test_split_size validation_split_percentage",
    "max_records": "max_samples",
    "max_length": "src_length cutoff_len sequence_len max_seq_len",
    "truncation_mode": "excess_length_strategy",
    "packing": "zero_padding sample_packing neat_packing",
    "shuffle": "dataloader_shuffle random_shuffle disable_shuffling",
    "chat_template": "template enable_thinking",
    "assistant_only_loss": "train_on_prompt train_on_inputs",
    "dataset_num_proc": "dataset_processes",
    "data_cache_dir": "data_cache",
    "eval_steps": "evaluation_strategy eval_strategy evals_per_epoch",
    "save_steps": "save_strategy saves_per_epoch",
    "logging_steps": "logging_strategy",
    "report_to": "wandb_project use_tensorboard",
    "run_name": "wandb_name",
    "resume_from_checkpoint": "auto_resume_from_checkpoints",
}

_TABLES = (*IGNORED.values(), *(keys for keys, _ in (*DIFFERENT.values(), *UNSUPPORTED.values())))
KEYS = frozenset(" ".join([*TRANSLATED.values(), TOKEN_LISTS, MUON, "plugins", *_TABLES]).split())
