include gpuworker/io/local.mk

noinst_LIBRARIES += gpuworker/libworker.a
gpuworker_libworker_a_SOURCES = \
	gpuworker/layers.c gpuworker/layers.h \
	gpuworker/progress.h \
	gpuworker/runner.c gpuworker/runner.h \
	gpuworker/settings.c gpuworker/settings.h \
	gpuworker/experts/ahead.c gpuworker/experts/ahead.h \
	gpuworker/experts/dispatch.c gpuworker/experts/dispatch.h \
	gpuworker/experts/drill.c gpuworker/experts/drill.h \
	gpuworker/experts/errand.c gpuworker/experts/errand.h \
	gpuworker/experts/expert.c gpuworker/experts/expert.h \
	gpuworker/experts/experts.c gpuworker/experts/experts.h \
	gpuworker/experts/heap.c gpuworker/experts/heap.h \
	gpuworker/experts/layout.c gpuworker/experts/layout.h \
	gpuworker/experts/shelf.c gpuworker/experts/shelf.h \
	gpuworker/experts/split.c gpuworker/experts/split.h \
	gpuworker/experts/stock.c gpuworker/experts/stock.h \
	gpuworker/io/reader.c gpuworker/io/reader.h \
	gpuworker/kv/cache.c gpuworker/kv/cache.h \
	gpuworker/kv/pages.c gpuworker/kv/pages.h \
	gpuworker/kv/prefix.c gpuworker/kv/prefix.h \
	gpuworker/kv/sequence.c gpuworker/kv/sequence.h \
	gpuworker/kv/store.c gpuworker/kv/store.h \
	gpuworker/model/architecture.c gpuworker/model/architecture.h \
	gpuworker/model/keys.c gpuworker/model/keys.h \
	gpuworker/model/model.c gpuworker/model/model.h \
	gpuworker/model/models.c gpuworker/model/models.h \
	gpuworker/model/rope.c gpuworker/model/rope.h \
	gpuworker/model/shape.c gpuworker/model/shape.h \
	gpuworker/model/shards.c gpuworker/model/shards.h \
	gpuworker/model/tensors.c gpuworker/model/tensors.h \
	gpuworker/model/vocabulary.c gpuworker/model/vocabulary.h \
	gpuworker/pass/actor.h \
	gpuworker/pass/batch.c gpuworker/pass/batch.h \
	gpuworker/pass/forward.c gpuworker/pass/forward.h \
	gpuworker/pass/logits.c gpuworker/pass/logits.h \
	gpuworker/pass/pass.c gpuworker/pass/pass.h \
	gpuworker/pass/schedule.c gpuworker/pass/schedule.h \
	gpuworker/pass/share.c gpuworker/pass/share.h \
	gpuworker/pass/vectors.c gpuworker/pass/vectors.h \
	gpuworker/pass/workspace.c gpuworker/pass/workspace.h \
	gpuworker/placement/balance.c gpuworker/placement/balance.h \
	gpuworker/placement/capacity.c gpuworker/placement/capacity.h \
	gpuworker/placement/ceilings.c gpuworker/placement/ceilings.h \
	gpuworker/placement/feed.c gpuworker/placement/feed.h \
	gpuworker/placement/home.c gpuworker/placement/home.h \
	gpuworker/placement/link.c gpuworker/placement/link.h \
	gpuworker/placement/machine.c gpuworker/placement/machine.h \
	gpuworker/placement/move.c gpuworker/placement/move.h \
	gpuworker/placement/planner.c gpuworker/placement/planner.h \
	gpuworker/placement/pool.c gpuworker/placement/pool.h \
	gpuworker/placement/stream.c gpuworker/placement/stream.h \
	gpuworker/placement/weights.c gpuworker/placement/weights.h \
	gpuworker/serve/company.c gpuworker/serve/company.h \
	gpuworker/serve/engine.c gpuworker/serve/engine.h \
	gpuworker/serve/job.c gpuworker/serve/job.h \
	gpuworker/serve/pace.c gpuworker/serve/pace.h \
	gpuworker/serve/scheduler.c gpuworker/serve/scheduler.h \
	gpuworker/serve/server.c gpuworker/serve/server.h \
	gpuworker/serve/tenant.c gpuworker/serve/tenant.h

WORKER_LIBS = gpuworker/libworker.a gpuworker/io/libio.a $(BACKEND_LIBS) shared/libshared.a $(UV_LIBS)

bin_PROGRAMS += ntx-gpuworker
ntx_gpuworker_SOURCES = gpuworker/main.c
ntx_gpuworker_LDADD = $(WORKER_LIBS)
