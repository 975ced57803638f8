scriptdir = $(pkgdatadir)/scripts
script_SCRIPTS = scripts/restore_nvme.sh scripts/setup_nvme.sh scripts/setup_system.sh \
	scripts/write_model.sh
script_DATA = scripts/pci.sh
