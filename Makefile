# Each target installs and builds what it needs, and says so.

.DEFAULT_GOAL := demo
.PHONY: archive test-story deb install uninstall installer demo test test-full test-rest test-code test-pods test-machines lint test-rust test-images test-vm test-k8s test-remote test-postgres test-install test-variants critest soak soak-starts soak-story bench fuzz tcb

deb:
	packaging/deb

archive:
	packaging/archive

install:
	packaging/install

uninstall:
	packaging/install --undo

installer:
	packaging/kubernetes/image

demo:
	tests/rig scripts/demo

# A VM keeps one core busy, so the rest runs beside the VMs.
test:
	@scripts/prerequisites shellcheck python3-venv openssl
	tests/rig true
	$(MAKE) --jobs=2 --keep-going --no-print-directory test-rest test-machines

test-full:
	TCX_FULL=1 $(MAKE) test
	$(MAKE) --jobs=2 --keep-going --no-print-directory test-install test-variants test-story

test-variants:
	TCX_RIG_NO_BUILD=1 tests/variants

test-story:
	tests/story

test-install: demo
	tests/install deb
	tests/install kubernetes
	tests/install git
	tests/upgrade

test-rest:
	$(MAKE) --jobs=1 --keep-going test-code test-images test-pods

test-code:
	nice $(MAKE) --jobs=1 --keep-going test-rust lint

test-pods:
	TCX_RIG_NO_BUILD=1 $(MAKE) --jobs=1 --keep-going test-k8s test-remote $(if $(filter 1,$(TCX_FULL)),test-postgres critest)

test-machines:
	TCX_RIG_NO_BUILD=1 $(MAKE) --jobs=1 test-vm

lint:
	@scripts/prerequisites shellcheck python3-venv
	scripts/lint

test-rust:
	@scripts/prerequisites openssl
	tools=$$(scripts/tools-path) && PATH=$$tools:$$PATH cargo test --workspace --locked --no-fail-fast

test-images:
	tests/boot
	tests/images/measurements
	tests/images/no-simulator

test-vm:
	tests/rig tests/vm/run

test-k8s:
	tests/rig --k8s tests/k8s/run

test-remote:
	tests/rig --remote tests/remote/run
	$(if $(filter 1,$(TCX_FULL)),tests/rig --remote tests/vm/run compare)

test-postgres:
	tests/postgres

critest:
	tests/critest

soak:
	$(MAKE) --jobs=1 --keep-going --no-print-directory soak-starts soak-story

soak-starts:
	tests/rig tests/soak

soak-story:
	STORY_MODEL_MB=10000 tests/story

bench:
	tests/bench $(ONLY)

fuzz:
	@scripts/prerequisites g++
	scripts/fuzz $(FUZZ_SECONDS)

tcb:
	@scripts/prerequisites
	@scripts/tcb
