# Bootstraps Debian in the directory $1 and writes it as a tar to standard
# output. $2 is the suite and $3 the packages. This is the first process of new
# mount and PID namespaces, so no mount or process can outlive it.
set -eu
umask 022
exec 3>&1 >&2

# apt downloads as an unprivileged user, who cannot enter the private cache.
mount --bind "$1" /var/tmp
cd /var/tmp

mmdebstrap --verbose --mode=root --format=directory --variant=minbase --include="$3" \
	--aptopt=/var/tmp/host.conf \
	--dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/man/*' \
	"$2" /var/tmp/rootfs - <host.list 3>&-

# These hold the host's proxy and credentials.
rm -f rootfs/etc/apt/apt.conf.d/*mmdebstrap rootfs/etc/dpkg/dpkg.cfg.d/*mmdebstrap \
	rootfs/etc/apt/sources.list rootfs/etc/apt/sources.list.d/*
if [ -s guest.sources ]; then
	cp guest.sources rootfs/etc/apt/sources.list.d/debian.sources
	[ ! -s guest.conf ] || cp guest.conf rootfs/etc/apt/apt.conf.d/50mirror
else
	# Debian's public mirror, as apt itself names it.
	cp rootfs/usr/share/doc/apt/examples/debian.sources rootfs/etc/apt/sources.list.d/
fi

chroot rootfs /bin/sh -c "$(cat setup.sh)"
tar --create --directory=rootfs --format=posix --sort=name --numeric-owner --one-file-system \
	--xattrs --xattrs-include=security.capability . >&3
