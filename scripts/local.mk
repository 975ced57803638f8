scriptdir = $(pkgdatadir)/scripts
script_SCRIPTS = scripts/restore_nvme.sh scripts/setup_nvme.sh scripts/setup_system.sh \
	scripts/write_model.sh
script_DATA = scripts/pci.sh

# systemd looks under lib/, whatever libdir is.
unitdir = $(prefix)/lib/systemd/system
sysusersdir = $(prefix)/lib/sysusers.d
services = ntx-frontend.service ntx-gpuworker.service ntx-ioserver.service
units = $(services) ntx-nvme@.service

# They are filled in as they are installed, since `make install` may be given another prefix.
install-units:
	$(MKDIR_P) "$(DESTDIR)$(unitdir)" "$(DESTDIR)$(sysusersdir)"
	$(INSTALL_DATA) $(srcdir)/scripts/systemd/sysusers.conf "$(DESTDIR)$(sysusersdir)/ntx.conf"
	for unit in $(units); do \
		$(INSTALL_DATA) $(srcdir)/scripts/systemd/$$unit "$(DESTDIR)$(unitdir)" && \
		sed -i -e 's|[@]bindir@|$(bindir)|' -e 's|[@]docdir@|$(docdir)|' \
			-e 's|[@]scriptdir@|$(scriptdir)|' "$(DESTDIR)$(unitdir)/$$unit" || exit; \
	done
	for unit in $(services); do \
		$(INSTALL_DATA) -D $(srcdir)/scripts/systemd/common.conf \
			"$(DESTDIR)$(unitdir)/$$unit.d/common.conf" || exit; \
	done

uninstall-units:
	rm -f "$(DESTDIR)$(sysusersdir)/ntx.conf"
	for unit in $(units) $(services:=.d/common.conf); do rm -f "$(DESTDIR)$(unitdir)/$$unit"; done

.PHONY: install-units uninstall-units
