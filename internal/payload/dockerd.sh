#!/bin/sh
# Runs Docker's daemon in a gVisor sandbox, which lacks what its defaults need:
# runc can limit devices only under cgroup v1 there, overlay2 cannot delete a
# lower layer's file, and there is no NAT. Containers need --network host.
exec unshare --mount sh -ec '
	mount -t tmpfs cgroups /sys/fs/cgroup
	mkdir /sys/fs/cgroup/devices
	mount -t cgroup -o devices cgroup /sys/fs/cgroup/devices
	exec dockerd --storage-driver=vfs --iptables=false --ip6tables=false --bridge=none "$@"
' dockerd "$@"
