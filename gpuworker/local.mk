include gpuworker/io/local.mk

noinst_LIBRARIES += gpuworker/libworker.a
gpuworker_libworker_a_SOURCES = \
	gpuworker/arch/deepseek2.c \
	gpuworker/arch/deepseek4.c \
	gpuworker/arch/families.h \
	gpuworker/arch/gemma4.c \
	gpuworker/arch/glm4moe.c \
	gpuworker/arch/glm5_next.c \
	gpuworker/arch/glm_dsa.c \
	gpuworker/arch/gpt_oss.c \
	gpuworker/arch/granite.c \
	gpuworker/arch/inkling2.c \
	gpuworker/arch/llama.c \
	gpuworker/arch/load.c gpuworker/arch/load.h \
	gpuworker/arch/minimax_m2.c \
	gpuworker/arch/mistral3.c \
	gpuworker/arch/models.c gpuworker/arch/models.h \
	gpuworker/arch/published_drafts.c gpuworker/arch/published_drafts.h \
	gpuworker/arch/qwen.c \
	gpuworker/arch/qwen35.c \
	gpuworker/arch/qwen4exp.c \
	gpuworker/archive/archive.c gpuworker/archive/archive.h \
	gpuworker/archive/folder.c \
	gpuworker/archive/medium.c gpuworker/archive/medium.h \
	gpuworker/archive/memfd.c \
	gpuworker/archive/task_queue.c gpuworker/archive/task_queue.h \
	gpuworker/blocks/assistant.c gpuworker/blocks/assistant.h \
	gpuworker/blocks/attention.c gpuworker/blocks/attention.h \
	gpuworker/blocks/compressed.c gpuworker/blocks/compressed.h \
	gpuworker/blocks/convolution.c gpuworker/blocks/convolution.h \
	gpuworker/blocks/delta_net.c gpuworker/blocks/delta_net.h \
	gpuworker/blocks/depth.c gpuworker/blocks/depth.h \
	gpuworker/blocks/ffn.c gpuworker/blocks/ffn.h \
	gpuworker/blocks/head.c gpuworker/blocks/head.h \
	gpuworker/blocks/hyper.c gpuworker/blocks/hyper.h \
	gpuworker/blocks/indexer.c gpuworker/blocks/indexer.h \
	gpuworker/blocks/latent.c gpuworker/blocks/latent.h \
	gpuworker/blocks/lightning.c gpuworker/blocks/lightning.h \
	gpuworker/blocks/mhc.c gpuworker/blocks/mhc.h \
	gpuworker/blocks/moe.c gpuworker/blocks/moe.h \
	gpuworker/blocks/mtp.c gpuworker/blocks/mtp.h \
	gpuworker/blocks/ngram.c gpuworker/blocks/ngram.h \
	gpuworker/blocks/relative.c gpuworker/blocks/relative.h \
	gpuworker/io/fingerprint.c gpuworker/io/fingerprint.h \
	gpuworker/io/reader.c gpuworker/io/reader.h \
	gpuworker/model/block.h \
	gpuworker/model/builder.c gpuworker/model/builder.h \
	gpuworker/model/keys.c gpuworker/model/keys.h \
	gpuworker/model/model.c gpuworker/model/model.h \
	gpuworker/model/ngram_table.c gpuworker/model/ngram_table.h \
	gpuworker/model/program.c gpuworker/model/program.h \
	gpuworker/model/rope.c gpuworker/model/rope.h \
	gpuworker/model/shards.c gpuworker/model/shards.h \
	gpuworker/model/state_layout.h \
	gpuworker/model/vocabulary.c gpuworker/model/vocabulary.h \
	gpuworker/pass/batch.c gpuworker/pass/batch.h \
	gpuworker/pass/cpu_job.c gpuworker/pass/cpu_job.h \
	gpuworker/pass/cpu_service.c gpuworker/pass/cpu_service.h \
	gpuworker/pass/cpu_share.c gpuworker/pass/cpu_share.h \
	gpuworker/pass/device_dispatch.c gpuworker/pass/device_dispatch.h \
	gpuworker/pass/dispatch.c gpuworker/pass/dispatch.h \
	gpuworker/pass/forward.c gpuworker/pass/forward.h \
	gpuworker/pass/host_dispatch.c gpuworker/pass/host_dispatch.h \
	gpuworker/pass/logits.c gpuworker/pass/logits.h \
	gpuworker/pass/mixture_step.h \
	gpuworker/pass/ngram_rows.c gpuworker/pass/ngram_rows.h \
	gpuworker/pass/pass.c gpuworker/pass/pass.h \
	gpuworker/pass/path_choice.c gpuworker/pass/path_choice.h \
	gpuworker/pass/schedule.c gpuworker/pass/schedule.h \
	gpuworker/pass/split.c gpuworker/pass/split.h \
	gpuworker/pass/synthetic_routing.c gpuworker/pass/synthetic_routing.h \
	gpuworker/pass/vectors.c gpuworker/pass/vectors.h \
	gpuworker/pass/workspace.c gpuworker/pass/workspace.h \
	gpuworker/plan/capacity.c gpuworker/plan/capacity.h \
	gpuworker/plan/expert_layout.c gpuworker/plan/expert_layout.h \
	gpuworker/plan/machine.c gpuworker/plan/machine.h \
	gpuworker/plan/miss_curve.c gpuworker/plan/miss_curve.h \
	gpuworker/plan/planner.c gpuworker/plan/planner.h \
	gpuworker/plan/prompt_cost.c gpuworker/plan/prompt_cost.h \
	gpuworker/serve/batching.c gpuworker/serve/batching.h \
	gpuworker/serve/calibrate.c gpuworker/serve/calibrate.h \
	gpuworker/serve/demand.c gpuworker/serve/demand.h \
	gpuworker/serve/describe.c gpuworker/serve/describe.h \
	gpuworker/serve/disk_tier.c gpuworker/serve/disk_tier.h \
	gpuworker/serve/draft_choice.c gpuworker/serve/draft_choice.h \
	gpuworker/serve/engine.c gpuworker/serve/engine.h \
	gpuworker/serve/eviction.c gpuworker/serve/eviction.h \
	gpuworker/serve/job.c gpuworker/serve/job.h \
	gpuworker/serve/kv_budget.c gpuworker/serve/kv_budget.h \
	gpuworker/serve/layers.c gpuworker/serve/layers.h \
	gpuworker/serve/pace.c gpuworker/serve/pace.h \
	gpuworker/serve/placement.c gpuworker/serve/placement.h \
	gpuworker/serve/runner.c gpuworker/serve/runner.h \
	gpuworker/serve/scheduler.c gpuworker/serve/scheduler.h \
	gpuworker/serve/server.c gpuworker/serve/server.h \
	gpuworker/serve/settings.c gpuworker/serve/settings.h \
	gpuworker/serve/state_identity.c gpuworker/serve/state_identity.h \
	gpuworker/state/cache.c gpuworker/state/cache.h \
	gpuworker/state/cursor.c gpuworker/state/cursor.h \
	gpuworker/state/marks.c gpuworker/state/marks.h \
	gpuworker/state/pages.c gpuworker/state/pages.h \
	gpuworker/state/pool.h \
	gpuworker/state/prefix_tree.c gpuworker/state/prefix_tree.h \
	gpuworker/state/records.c gpuworker/state/records.h \
	gpuworker/state/restorer.c gpuworker/state/restorer.h \
	gpuworker/state/room.c gpuworker/state/room.h \
	gpuworker/state/saver.c gpuworker/state/saver.h \
	gpuworker/state/sequence.c gpuworker/state/sequence.h \
	gpuworker/state/store.c gpuworker/state/store.h \
	gpuworker/weights/cache_resize.c gpuworker/weights/cache_resize.h \
	gpuworker/weights/ceilings.c gpuworker/weights/ceilings.h \
	gpuworker/weights/dense.c gpuworker/weights/dense.h \
	gpuworker/weights/device_table.c gpuworker/weights/device_table.h \
	gpuworker/weights/expert.c gpuworker/weights/expert.h \
	gpuworker/weights/expert_cache.c gpuworker/weights/expert_cache.h \
	gpuworker/weights/feed.c gpuworker/weights/feed.h \
	gpuworker/weights/forecast.c gpuworker/weights/forecast.h \
	gpuworker/weights/heap.c gpuworker/weights/heap.h \
	gpuworker/weights/move.c gpuworker/weights/move.h \
	gpuworker/weights/prefetch.c gpuworker/weights/prefetch.h \
	gpuworker/weights/progress.h \
	gpuworker/weights/residency.h \
	gpuworker/weights/slot_pool.c gpuworker/weights/slot_pool.h \
	gpuworker/weights/staging.c gpuworker/weights/staging.h \
	gpuworker/weights/transfer.c gpuworker/weights/transfer.h \
	gpuworker/weights/use_counts.c gpuworker/weights/use_counts.h \
	gpuworker/weights/vram.c gpuworker/weights/vram.h \
	gpuworker/weights/weights.c gpuworker/weights/weights.h

WORKER_LIBS = gpuworker/libworker.a gpuworker/io/libio.a $(BACKEND_LIBS) shared/libshared.a $(UV_LIBS) \
	$(NETTLE_LIBS)

bin_PROGRAMS += ntx-gpuworker
ntx_gpuworker_SOURCES = gpuworker/main.c
ntx_gpuworker_LDADD = $(WORKER_LIBS)
